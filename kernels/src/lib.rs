//! Devices, and the fast CPU and CUDA code that gives the bits of the scalar model in `brood-es`.
//!
//! This crate is internal to brood: its API may change in any release.

mod error;
mod scalar;
mod trainer;

pub use error::{Error, Result};
pub use scalar::ScalarTrainer;
pub use trainer::{Text, Trainer, Votes};
