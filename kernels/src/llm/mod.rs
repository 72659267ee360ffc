//! Runs pretrained floating-point models.
//!
//! A family builds a [`Program`] once: a list of operations on rows, one row for each token. An [`Engine`] cuts each
//! ragged batch into forward passes, and a back end (`cpu` or `cuda`) runs the list once for each pass. All that
//! differs between passes (ids, positions, KV caches, sampling parameters) is data that the operations read.
//!
//! Activations and sums are `f32` throughout. Only matrices and KV caches may be narrower.

mod buffers;
#[cfg(test)]
mod conformance;
mod cpu;
mod cuda;
mod dtype;
mod engine;
mod exponential;
mod matrix;
mod op;
mod pass;
mod plan;
mod program;
mod request;
mod ring;
mod sampler;
mod traffic;

pub use dtype::Dtype;
pub use engine::Engine;
pub use matrix::{Matrix, RandomValues, Values};
pub use op::{DeltaRule, Function, KvCache, MatrixId, Rope, Value};
pub use plan::Capacity;
pub use program::{MAX_DELTA_KEY, MAX_HEAD, MAX_WIDTH, Program};
pub use request::{Feed, Output, SamplingParams, Want};
pub use sampler::logprob;
pub use traffic::Traffic;

use self::plan::Plan;
use crate::error::Result;
use crate::runtime::{Device, Hardware};

impl Device {
    /// Puts a floating-point model on the device, to decode with.
    pub fn engine(&self, program: Program, capacity: Capacity) -> Result<Engine> {
        let plan = Plan::new(program, capacity)?;
        match &self.0 {
            Hardware::Cpu(cpu) => cpu.engine(plan),
            Hardware::Gpu(gpu) => gpu.engine(plan),
        }
    }
}
