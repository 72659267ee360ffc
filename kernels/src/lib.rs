//! Devices, and the fast CPU and CUDA code that gives the bits of the scalar model in `brood-es`.
//!
//! This crate is internal to brood: its API may change in any release.

mod cpu;
mod cuda;
pub mod decode;
mod device;
mod error;
mod group;
mod scalar;
mod trainer;
#[cfg(test)]
mod twin;

pub use cuda::GpuVotes;
pub use device::{Device, DeviceChoice, DeviceOptions};
pub use error::{Error, Result};
pub use group::Group;
pub use scalar::ScalarTrainer;
pub use trainer::{Text, Trainer, Votes};
