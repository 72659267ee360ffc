//! Decoding with floating-point models.
//!
//! A family builds a [`Program`] once: a list of operations on rows, one row for each token. An [`Engine`] cuts each
//! ragged batch into passes, and a back end (`cpu::decode` or `cuda::decode`) runs the list once for each pass. All
//! that differs between passes (ids, positions, slots, draws) is data that the operations read.
//!
//! Activations and sums are `f32` throughout. Only matrices and attention caches may be narrower.

mod dtype;
mod engine;
pub(crate) mod exponential;
mod matrix;
pub(crate) mod op;
pub(crate) mod pass;
pub(crate) mod plan;
mod program;
mod request;
pub(crate) mod ring;
mod sample;
mod traffic;
#[cfg(test)]
pub(crate) mod twin;

pub use dtype::Dtype;
pub use engine::Engine;
pub use matrix::{Matrix, RandomValues, Values};
pub use op::{Cache, Delta, Function, MatrixId, Rope, Value};
pub use plan::Capacity;
pub use program::{MAX_DELTA_KEY, MAX_HEAD, MAX_WIDTH, Program};
pub use request::{Draw, Feed, Output, Want};
pub use sample::logprob;
pub use traffic::Traffic;
