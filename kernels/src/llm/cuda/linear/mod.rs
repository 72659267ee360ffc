//! A linear layer with the add-and-norm before it: a GEMV for one row, and a GEMM for more.

mod gemm;
pub(super) mod gemv;
pub(super) mod packing;

use self::gemm::{Tiling, tilings};
use self::packing::{LinearWeights, PackedArgument, UNIT_FRAGMENTS};
use super::THREADS;
use super::arguments::{Activation, InputRows, Norm, OutputRows};
use super::fusion::{AddNorm, Linear};
use super::kernels::Needs;
use super::launcher::Launcher;
use crate::error::Result;
use crate::llm::Dtype;
use crate::llm::pass::LogitsRow;
use crate::runtime::cuda::{Build, Kernel, Limits, Ptr, device_types, launch, source};

/// `Gemm` in `epilogue.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Gemm {
    weights: PackedArgument,
    bias: Ptr<f32>,
    operand: Ptr<u8>,
    factors: InputRows,
    out: OutputRows,
    activation: Activation,
    is_gated: u32,
    rows: u32,
    k_splits: u32,
}

/// `AddNorm` in `add_norm.cuh`.
#[derive(Default)]
#[repr(C)]
struct AddNormArgument {
    x: InputRows,
    residual: Ptr<f32>,
    new_residual: Ptr<f32>,
    logits_rows: Ptr<LogitsRow>,
    branch_norm: Norm,
    output_norm: Norm,
    scale: f32,
    k_splits: u32,
    rows: u32,
}

device_types!(Gemm, AddNormArgument = "AddNorm");

fn weight_constants(stored: Dtype) -> [(&'static str, usize); 2] {
    [("DTYPE", stored as usize), ("UNIT_FRAGMENTS", UNIT_FRAGMENTS)]
}

/// What `add_norm.cuh` needs for rows of up to `width` numbers. The widest leave no registers for a second block.
fn add_norm_constants(width: usize) -> Vec<(&'static str, usize)> {
    let vectors = width.div_ceil(4 * THREADS).max(1);
    vec![("THREADS", THREADS), ("VECTORS", vectors), ("BLOCKS", if vectors <= 5 { 2 } else { 1 })]
}

pub(super) struct AddNormKernels {
    whole: Kernel<(AddNormArgument, OutputRows)>,
    /// It also adds up the partial sums of split-K.
    split_k: Kernel<(AddNormArgument, OutputRows)>,
}

impl AddNormKernels {
    pub(super) fn declare(build: &mut Build, width: usize) -> Self {
        let module = build.module(source!("add_norm.cu"), &add_norm_constants(width));
        Self {
            whole: module.kernel("add_norm_rows", THREADS, 0),
            split_k: module.kernel("add_norm_split_k", THREADS, 0),
        }
    }
}

/// The kernels for the matrices of one format.
pub(super) struct LinearKernels {
    gemv: gemv::GemvKernel,
    /// From the largest tile to the smallest.
    gemms: Vec<(Tiling, Kernel<(Gemm,)>)>,
}

impl LinearKernels {
    pub(super) fn declare(build: &mut Build, stored: Dtype, needs: &Needs, limits: &Limits) -> Self {
        Self {
            gemv: gemv::declare(build, stored, needs.norm_width, limits),
            gemms: tilings(stored, limits).map(|tiling| (tiling, tiling.declare(build, stored))).collect(),
        }
    }
}

impl Launcher<'_> {
    /// The add-and-norm's rows come as `input_splits` partial sums. It returns how many of those it leaves itself.
    pub(super) fn linear(&self, linear: &Linear, weights: &LinearWeights, input_splits: usize) -> Result<usize> {
        let rows = self.rows(linear.in_head);
        let packed = &weights.packed;
        let kernels = &self.kernels.linear[&packed.dtype];
        let operand = self.output(linear.operand, rows);
        let add_norm = linear.add_norm.map(|add_norm| self.add_norm_argument(add_norm, input_splits));
        let gemm = Gemm {
            weights: packed.argument(),
            bias: weights.bias.as_ref().map(Ptr::to).unwrap_or_default(),
            operand: operand.start,
            factors: linear.factors.map(|factors| self.columns(factors)).unwrap_or_default(),
            out: self.output(linear.out, rows),
            activation: linear.activation.into(),
            is_gated: linear.is_gated.into(),
            rows: rows as u32,
            k_splits: 1,
        };
        if gemv::takes(rows, operand.row_bytes as usize, self.limits) {
            let gemv::Launch { grid, max_tiles, stages } = gemv::plan(packed, operand.row_bytes as usize, self.limits);
            // SAFETY: see `Launcher`.
            unsafe { launch!(self, kernels.gemv, grid, gemm, add_norm.unwrap_or_default(), max_tiles, stages) }?;
            return Ok(1);
        }
        if let Some(add_norm) = add_norm {
            let kernel = if input_splits > 1 { &self.kernels.add_norm.split_k } else { &self.kernels.add_norm.whole };
            // SAFETY: see `Launcher`.
            unsafe { launch!(self, kernel, [rows, 1], add_norm, operand) }?;
        }
        // A GEMV's add-and-norm adds up no partial sums, so one row is never split.
        let max_splits = if linear.may_split_k && rows > 1 { self.plan.rows / rows } else { 1 };
        let splits = |tiling: &Tiling| tiling.k_splits(rows, max_splits, packed, self.limits);
        let largest = kernels.gemms.iter().find(|(tiling, _)| tiling.suits(rows, splits(tiling), packed, self.limits));
        let (tiling, kernel) = largest.unwrap_or(&kernels.gemms[kernels.gemms.len() - 1]);
        let k_splits = splits(tiling);
        // SAFETY: see `Launcher`. The rows of all the splits fit in the buffer.
        unsafe {
            launch!(self, kernel, tiling.grid(rows, k_splits, packed), Gemm { k_splits: k_splits as u32, ..gemm })
        }?;
        Ok(k_splits)
    }

    fn add_norm_argument(&self, add_norm: AddNorm, k_splits: usize) -> AddNormArgument {
        AddNormArgument {
            x: self.input(add_norm.x),
            residual: add_norm.residual.map(|value| self.address(value)).unwrap_or_default(),
            new_residual: add_norm.new_residual.map(|value| self.address(value)).unwrap_or_default(),
            logits_rows: if add_norm.gathers { self.tables.logits_rows } else { Ptr::default() },
            branch_norm: self.norm(add_norm.branch_norm),
            output_norm: self.norm(add_norm.output_norm),
            scale: add_norm.scale,
            k_splits: k_splits as u32,
            rows: self.shape.rows as u32,
        }
    }
}
