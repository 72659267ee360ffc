//! Trains EGG. Every back end gives the bits of the scalar one.

#[cfg(test)]
mod conformance;
mod cpu;
mod cuda;
mod scalar;
mod trainer;

use brood_egg::State;

pub use self::scalar::ScalarTrainer;
pub use self::trainer::{Text, Trainer};
use crate::error::Result;
use crate::runtime::{Device, Hardware};

impl Device {
    /// The pairs of EGG that fill the device once. Smaller shards leave part of it idle.
    pub fn granule(&self) -> u32 {
        match &self.0 {
            Hardware::Cpu(cpu) => cpu.granule(),
            Hardware::Gpu(gpu) => gpu.granule(),
        }
    }

    /// Puts a state on the device. A GPU first compiles kernels for its shape, unless they are cached.
    pub fn trainer(&self, state: &State) -> Result<Box<dyn Trainer>> {
        match &self.0 {
            Hardware::Cpu(cpu) => cpu.trainer(state),
            Hardware::Gpu(gpu) => gpu.trainer(state),
        }
    }

    /// Measures the most int8 operations that the device does in a second, at two to a multiply-add.
    pub fn int8_limit(&self) -> Result<f64> {
        match &self.0 {
            Hardware::Cpu(cpu) => Ok(cpu.int8_limit()),
            Hardware::Gpu(gpu) => gpu.int8_limit(),
        }
    }
}
