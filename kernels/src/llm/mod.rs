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
mod kv;
mod matrix;
mod op;
mod pass;
mod plan;
mod program;
mod request;
mod sampler;
mod traffic;
mod tuning;

pub use dtype::Dtype;
pub use engine::{Engine, PoolUsage};
pub use kv::Prefix;
pub use matrix::{Matrix, RandomValues, Values};
pub use op::{DeltaRule, Function, KvCache, MatrixId, Rope, Value};
pub use plan::{Capacity, MAX_SLOTS, PoolSize};
pub use program::{MAX_DELTA_KEY, MAX_HEAD, MAX_WIDTH, Program};
pub use request::{Feed, Output, SamplingParams, Want};
pub use sampler::{kl_divergence, logprob};
pub use traffic::Traffic;
pub use tuning::{DeltaStep, MAX_DIRECTION, MAX_PAIRS, Member, TunedInput, TunedMatrix, Update, tuned_weight};

use crate::error::Result;
use crate::runtime::cpu::memory;
use crate::runtime::{Device, Hardware};

impl Device {
    /// Refuses a model whose weights alone are too large, as [`Self::engine`] would, but without reading them.
    pub fn check_weights_fit(&self, program: &Program) -> Result<()> {
        match &self.0 {
            Hardware::Cpu(_) => program.check_fit(0, memory::limit_bytes(), cpu::NAME),
            Hardware::Gpu(gpu) => program.check_fit(0, gpu.free_bytes()?, &gpu.name()),
        }
    }

    /// Puts a floating-point model on the device, to decode with.
    pub fn engine(&self, program: Program, capacity: Capacity) -> Result<Engine> {
        match &self.0 {
            Hardware::Cpu(cpu) => cpu.engine(program, capacity),
            Hardware::Gpu(gpu) => gpu.engine(program, capacity),
        }
    }
}
