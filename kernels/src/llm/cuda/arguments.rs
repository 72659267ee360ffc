//! The structs that several kernels take, each as its namesake in the headers of this folder.

use crate::llm::kv::{Placement, Ring};
use crate::llm::pass::{Chunk, LogitsRow, Row, RowNoise, Sampled};
use crate::llm::{Dtype, Function};
use crate::runtime::cuda::{Ptr, device_types};

/// The tables of a pass, on the device.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct PassTables {
    pub(super) rows: Ptr<Row>,
    pub(super) chunks: Ptr<Chunk>,
    pub(super) logits_rows: Ptr<LogitsRow>,
    pub(super) block_tables: Ptr<u64>,
    pub(super) noise: Ptr<RowNoise>,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct InputRows {
    pub(super) start: Ptr<f32>,
    pub(super) stride: u32,
    pub(super) width: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct OutputRows {
    pub(super) start: Ptr<u8>,
    pub(super) row_bytes: u32,
    pub(super) width: u32,
    pub(super) dtype: DtypeCode,
    pub(super) is_tiled: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Norm {
    pub(super) gain: Ptr<f32>,
    pub(super) epsilon: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct InputNoise {
    pub(super) key: u64,
    pub(super) direction: Ptr<i8>,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct DtypeCode(u32);

impl From<Dtype> for DtypeCode {
    fn from(dtype: Dtype) -> Self {
        Self(dtype as u32)
    }
}

/// A `Function` of `functions.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct FunctionCode(pub(super) u32);

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Activation {
    pub(super) function: FunctionCode,
    pub(super) parameter: f32,
}

impl From<Function> for Activation {
    fn from(function: Function) -> Self {
        let (code, parameter) = match function {
            Function::Silu => (0, 0.0),
            Function::Gelu => (1, 0.0),
            Function::GeluTanh => (2, 0.0),
            Function::Sigmoid => (3, 0.0),
            Function::Clamp(limit) => (4, limit),
            Function::SoftCap(cap) => (5, cap),
            Function::Scale(factor) => (6, factor),
        };
        Self { function: FunctionCode(code), parameter }
    }
}

device_types!(PassTables = "Pass", OutputRows, InputNoise, DtypeCode = "Dtype", FunctionCode = "Function");
device_types!(Row, Chunk, LogitsRow, RowNoise, Sampled, Ring, Placement);
