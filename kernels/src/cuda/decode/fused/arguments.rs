//! The structures that the fused kernels take, each as its namesake in `device/decode/fused`. An address is a `u64`,
//! and 0 is null.

use crate::cuda::launch::device_repr;
use crate::decode::Function;
use crate::decode::ring::Ring;

#[derive(Default)]
#[repr(C)]
pub(super) struct Source {
    pub(super) start: u64,
    pub(super) stride: u32,
    pub(super) width: u32,
}

#[repr(C)]
pub(super) struct Sink {
    pub(super) start: u64,
    pub(super) row_bytes: u32,
    pub(super) width: u32,
    pub(super) dtype: u32,
    pub(super) is_tiled: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Norm {
    pub(super) gain: u64,
    pub(super) epsilon: f32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Activation(u32, f32);

impl From<Function> for Activation {
    fn from(function: Function) -> Self {
        let (code, parameter) = super::super::arguments::function(function);
        Self(code, parameter)
    }
}

#[repr(C)]
pub(super) struct Pack {
    pub(super) weights: u64,
    pub(super) scales: u64,
    pub(super) tiles: u32,
    pub(super) fragments: u32,
}

#[repr(C)]
pub(super) struct PackedRows {
    pub(super) start: u64,
    pub(super) dtype: u32,
    pub(super) first: u32,
    pub(super) count: u32,
    pub(super) inputs: u32,
    pub(super) offset: u32,
    pub(super) stride: u32,
}

#[repr(C)]
pub(super) struct Product {
    pub(super) pack: Pack,
    pub(super) bias: u64,
    pub(super) operand: u64,
    pub(super) factors: Source,
    pub(super) out: Sink,
    pub(super) activation: Activation,
    pub(super) is_gated: u32,
    pub(super) rows: u32,
    pub(super) parts: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Blend {
    pub(super) x: Source,
    pub(super) residual: u64,
    pub(super) kept: u64,
    pub(super) picks: u64,
    pub(super) inner: Norm,
    pub(super) outer: Norm,
    pub(super) scale: f32,
    pub(super) parts: u32,
    pub(super) rows: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Heads {
    pub(super) rows: Source,
    pub(super) norm: Norm,
    pub(super) step: u32,
}

#[repr(C)]
pub(super) struct Attention {
    pub(super) ring: Ring,
    pub(super) angles: u64,
    pub(super) partials: u64,
    /// Queries, keys, values and gates.
    pub(super) heads: [Heads; 4],
    pub(super) out: Sink,
    pub(super) activation: Activation,
    pub(super) pairs: u32,
    pub(super) memory: u32,
    pub(super) key_heads: u32,
    pub(super) group: u32,
    pub(super) splits: u32,
    pub(super) scale: f32,
}

#[repr(C)]
pub(super) struct DeltaNet {
    /// Mixed, times, strengths and gates.
    pub(super) inputs: [Source; 4],
    pub(super) taps: u64,
    pub(super) rates: u64,
    pub(super) heads: u64,
    pub(super) answers: u64,
    pub(super) norms: [Norm; 3],
    pub(super) out: Sink,
    pub(super) activations: [Activation; 2],
    pub(super) memories: [u32; 2],
    pub(super) key_heads: u32,
    pub(super) group: u32,
}

#[repr(C)]
pub(super) struct Survey {
    pub(super) logits: u64,
    pub(super) tops: u64,
    pub(super) totals: u64,
    pub(super) masses: u64,
    pub(super) kept_logits: u64,
    pub(super) kept_ids: u64,
    pub(super) count: u32,
    pub(super) groups: u32,
}

device_repr!(Pack, PackedRows);
