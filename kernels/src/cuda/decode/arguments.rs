//! The structures that the decoding kernels take. An address is a `u64`, and 0 is null.

use super::super::launch::device_repr;
use crate::decode::Function;
use crate::decode::pass::{Pick, Row, Run};
use crate::decode::ring::Ring;

/// `Pass` in `pass.cuh`.
#[repr(C)]
pub(super) struct Pass {
    pub(super) rows: u64,
    pub(super) runs: u64,
    pub(super) picks: u64,
    pub(super) memories: u64,
    pub(super) memories_per_slot: u64,
}

/// `Cache` in `attention.cu`.
#[repr(C)]
pub(super) struct Cache {
    pub(super) ring: Ring,
    pub(super) turns: u64,
    pub(super) pairs: u32,
    pub(super) gain: f32,
    pub(super) memory: u32,
    pub(super) heads: u32,
    pub(super) head_dim: u32,
}

/// `Delta` in `recurrent.cu`.
#[repr(C)]
pub(super) struct Delta {
    /// Queries, keys, values, times and strengths.
    pub(super) inputs: [u64; 5],
    pub(super) rates: u64,
    pub(super) heads: u32,
    pub(super) key_heads: u32,
    pub(super) key_dim: u32,
}

device_repr!(Pass, Cache, Delta, Row, Run, Pick);

/// A `Function` of `rowwise.cu`, and its parameter.
pub(super) fn function(function: Function) -> (u32, f32) {
    match function {
        Function::Silu => (0, 0.0),
        Function::Gelu => (1, 0.0),
        Function::GeluTanh => (2, 0.0),
        Function::Sigmoid => (3, 0.0),
        Function::Clamp(limit) => (4, limit),
        Function::SoftCap(cap) => (5, cap),
        Function::Scale(factor) => (6, factor),
    }
}
