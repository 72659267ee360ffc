//! EGG's shape, recipes and presets, and the scalar model that defines its answer.
//!
//! Everything here that reaches the weights is integer arithmetic, written to be read. The fast back ends are tested
//! against it, bit for bit. This crate is internal to brood: its API may change in any release.

mod auto;
pub mod loss;
pub mod member;
mod ngrams;
pub mod noise;
mod prior;
mod profile;
mod recipe;
mod request;
mod role;
mod sample;
mod settings;
mod shape;
mod shard;
mod state;
mod update;

pub use auto::{Budget, Fleet};
pub use ngrams::NgramLosses;
pub use prior::Prior;
pub use profile::TASK;
pub use recipe::Recipe;
pub use request::{Context, Origin, Preset, Request};
pub use role::{ByRole, Role};
pub use settings::{Rule, Settings};
pub use shape::{Layer, Matrix, Shape, Tensor, VOCABULARY, Vector};
pub use shard::{Evaluation, Shard, Windows};
pub use state::{Model, State, StateError, round_master};
pub use update::{Move, Update, add_votes};
