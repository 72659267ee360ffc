//! Evolution strategies in integers, for any model: noise, antithetic pairs, fitness, schedules and digests.
//!
//! This crate is internal to brood: its API may change in any release.

mod digest;
mod fitness;
pub mod fixed;
pub mod noise;
mod pairs;
mod schedule;
mod settings;

pub use digest::{Applied, digest, digest_weight, votes_checksum};
pub use fitness::{Fitness, Shaper, Shaping, Sizes};
pub use fixed::Q16;
pub use noise::StepSeed;
pub use pairs::PairRange;
pub use schedule::Schedule;
pub use settings::{Change, MAX_POPULATION, SettingsError, check_population, within};
