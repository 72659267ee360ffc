//! Evolution strategies in integers, for any model: noise, antithetic pairs, fitness, schedules and digests.
//!
//! A [`Profile`] describes a task in these terms, and is all that a coordinator knows of what it trains.
//!
//! This crate is internal to brood: its API may change in any release.

mod advantages;
mod digest;
mod fitness;
pub mod fixed;
pub mod noise;
mod objective;
mod pairs;
mod profile;
mod schedule;
mod settings;

pub use advantages::{Advantages, CheckedAdvantages};
pub use digest::{Applied, digest, digest_weight, votes_checksum};
pub use fitness::{COHORT_PAIRS, Fitness, Shaping};
pub use fixed::Q16;
pub use noise::StepSeed;
pub use objective::{Direction, Objective, Total};
pub use pairs::PairRange;
pub use profile::{Costs, HeldOut, JsonObject, Profile, json_object};
pub use schedule::Schedule;
pub use settings::{Change, MAX_POPULATION, SettingsError, check_population, within};
