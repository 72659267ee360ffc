//! The recipe and the plain EGG model that define brood's results.
//!
//! Everything here that reaches the weights is integer arithmetic, written to be read. The fast back ends are tested
//! against it, bit for bit. This crate is internal to brood: its API may change in any release.

mod fitness;
mod fixed;
pub mod loss;
pub mod member;
pub mod noise;
mod pairs;
mod prior;
mod recipe;
mod request;
mod role;
mod settings;
mod shape;
mod state;
mod update;

pub use fitness::{Fitness, Shaper, Sizes};
pub use fixed::Q16;
pub use noise::StepSeed;
pub use pairs::{Evaluation, PairRange, Shard};
pub use prior::Prior;
pub use recipe::Recipe;
pub use request::{Change, Context, Origin, Preset, Request};
pub use role::{ByRole, Role};
pub use settings::{Rule, Settings, SettingsError};
pub use shape::{Layer, Matrix, Shape, Tensor, VOCABULARY, Vector};
pub use state::{Model, State, StateError, digest_weight, round_master};
pub use update::{Applied, Move, Update, add_votes, votes_checksum};
