//! Devices, and the fast CPU and CUDA code of brood.
//!
//! - `runtime` opens devices, and has their threads, NVRTC, kernel launches and the all-reduce.
//! - `egg` trains EGG, to the bits of the scalar model in `brood-egg`.
//! - [`llm`] runs pretrained floating-point models.
//!
//! The last two each have a `cpu` and a `cuda` back end, and a `.cu` file lies beside the Rust that launches it.
//! This crate is internal to brood: its API may change in any release.

mod egg;
mod error;
pub mod llm;
mod runtime;

pub use egg::{ScalarTrainer, Text, Trainer};
pub use error::{Error, OptionName, Result};
pub use runtime::{Device, DeviceChoice, DeviceOptions, GpuVotes, Group, ProfilerRange, Votes};
