//! Puts matrices on the GPU in the order that the tensor cores take them. `packing.cuh` describes it.

use std::collections::HashMap;
use std::sync::Arc;

use brood_es::noise::GOLDEN;
use cudarc::driver::{CudaSlice, CudaStream};

use crate::error::Result;
use crate::llm::cuda::arguments::{DtypeCode, PassTables};
use crate::llm::cuda::fusion::{FusedOp, Linear};
use crate::llm::cuda::launcher::Launcher;
use crate::llm::cuda::memory::{allocate, upload, zeros};
use crate::llm::cuda::update::TunedWeights;
use crate::llm::cuda::{THREADS, WARPS};
use crate::llm::plan::Plan;
use crate::llm::{Dtype, Matrix, MatrixId, TunedInput, Value};
use crate::runtime::cpu::ThreadPool;
use crate::runtime::cuda::{Build, Kernel, Ptr, device_types, launch, source};

pub(crate) const TILE_OUTPUTS: usize = 16;
pub(crate) const K_STEP_BYTES: usize = 32;
pub(crate) const FRAGMENT_BYTES: usize = TILE_OUTPUTS * K_STEP_BYTES;
/// A tile's inputs are padded with zeros to a multiple of this many fragments.
pub(crate) const UNIT_FRAGMENTS: usize = 4;
/// Weights go to the GPU through this much host memory.
const STAGING_BYTES: usize = 16 << 20;

/// `PackedWeights` in `packing.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct PackedArgument {
    weights: Ptr<u8>,
    scales: Ptr<f32>,
    tiles: u32,
    fragments: u32,
}

/// `PackedRows` in `packing.cu`.
#[repr(C)]
struct PackedRows {
    start: Ptr<u8>,
    dtype: DtypeCode,
    first: u32,
    count: u32,
    inputs: u32,
    offset: u32,
    stride: u32,
}

/// `NoiseGroup` in `perturbation.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct NoiseGroup {
    key: u64,
    scale: f32,
}

device_types!(PackedArgument = "PackedWeights", PackedRows, NoiseGroup);

pub(crate) struct PackingKernels {
    pack: Kernel<(PackedArgument, DtypeCode, PackedRows)>,
    embed: Kernel<(Ptr<f32>, u32, PassTables, PackedArgument, DtypeCode, f32)>,
}

impl PackingKernels {
    pub(crate) fn declare(build: &mut Build) -> Self {
        let module = build.module(source!("packing.cu"), &[("THREADS", THREADS)]);
        Self { pack: module.kernel("pack_rows", THREADS, 0), embed: module.kernel("embed_packed", THREADS, 0) }
    }
}

/// A matrix's format once it is packed. The tensor cores would round rows to a 16-bit matrix's format, so a model that
/// is to run in `f32` has such matrices widened.
pub(crate) fn stored_dtype(plan: &Plan, matrix: MatrixId) -> Dtype {
    match plan.program.matrices[matrix.0].dtype {
        Dtype::F16 | Dtype::Bf16 if plan.capacity.kv_dtype == Dtype::F32 => Dtype::F32,
        dtype => dtype,
    }
}

/// What that adds to a model's size.
pub(crate) fn widening_bytes(plan: &Plan) -> usize {
    let is_widened = |(index, matrix): &(usize, &Matrix)| stored_dtype(plan, MatrixId(*index)) != matrix.dtype;
    plan.program.matrices.iter().enumerate().filter(is_widened).map(|(_, matrix)| matrix.bytes()).sum()
}

/// The format of the rows that a pack multiplies. That of int8 has the range of `f32`, so no model overflows it.
pub(crate) fn operand_dtype(stored: Dtype) -> Dtype {
    if stored == Dtype::Int8 { Dtype::Bf16 } else { stored }
}

pub(crate) fn padded_inputs(inputs: usize, stored: Dtype) -> usize {
    inputs.next_multiple_of(UNIT_FRAGMENTS * K_STEP_BYTES / stored.bytes())
}

/// Where matrices with these outputs start when they lie side by side, and then where the last ends.
pub(crate) fn projection_starts(outputs: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = outputs.scan(0, |end, outputs| {
        *end += outputs.next_multiple_of(8);
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

/// The matrices of a pack. A table that is also the head has the same layout for both, and so one pack.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Layout {
    matrices: Vec<usize>,
    is_gated: bool,
}

impl Layout {
    fn of(op: &FusedOp) -> Option<Self> {
        match op {
            FusedOp::Embed { table, .. } => Some(Self { matrices: vec![table.0], is_gated: false }),
            FusedOp::Linear(Linear { projections, is_gated, .. }) => Some(Self {
                matrices: projections.iter().map(|projection| projection.matrix.0).collect(),
                is_gated: *is_gated,
            }),
            _ => None,
        }
    }

    /// Where each matrix's outputs go, and the outputs of the whole pack.
    fn interleave(&self, plan: &Plan) -> (Vec<Interleave>, usize) {
        let rows = self.matrices.iter().map(|&matrix| plan.program.matrices[matrix].rows);
        if self.is_gated {
            let outputs = 2 * rows.max().unwrap_or(0).next_multiple_of(8);
            return ([0, 8].map(|offset| Interleave { offset, stride: TILE_OUTPUTS }).into(), outputs);
        }
        let starts = projection_starts(rows);
        let outputs = starts[self.matrices.len()].next_multiple_of(TILE_OUTPUTS);
        (starts.into_iter().map(|offset| Interleave { offset, stride: 8 }).collect(), outputs)
    }
}

/// Of every `stride` outputs of a pack, 8 are one matrix's, from `offset` on.
#[derive(Clone, Copy)]
pub(crate) struct Interleave {
    pub(crate) offset: usize,
    pub(crate) stride: usize,
}

impl Interleave {
    /// Copies a number for each of the matrix's outputs, from output `first` on, to its place among the pack's.
    fn copy(self, first: usize, own: &[f32], all: &mut [f32]) {
        (first..).zip(own).for_each(|(row, &number)| all[self.offset + row / 8 * self.stride + row % 8] = number);
    }
}

pub(crate) struct PackedWeights {
    weights: CudaSlice<u8>,
    scales: Option<CudaSlice<f32>>,
    pub(crate) dtype: Dtype,
    pub(crate) tiles: usize,
    /// Of one tile.
    pub(crate) fragments: usize,
}

impl PackedWeights {
    pub(crate) fn start(&self) -> Ptr<u8> {
        Ptr::to(&self.weights)
    }

    pub(crate) fn argument(&self) -> PackedArgument {
        let weights = Ptr::to(&self.weights);
        let scales = self.scales.as_ref().map(Ptr::to).unwrap_or_default();
        PackedArgument { weights, scales, tiles: self.tiles as u32, fragments: self.fragments as u32 }
    }
}

/// What an operation multiplies by, or looks up in.
pub(crate) struct LinearWeights {
    pub(crate) packed: Arc<PackedWeights>,
    pub(crate) bias: Option<CudaSlice<f32>>,
    /// If any of its matrices is tuned: the groups of its outputs, and the input that they share.
    pub(crate) noise: Option<(CudaSlice<NoiseGroup>, TunedInput)>,
}

pub(crate) struct Packer<'a> {
    plan: &'a Plan,
    stream: &'a Arc<CudaStream>,
    threads: &'a ThreadPool,
    kernels: &'a PackingKernels,
    staging: (Vec<u8>, CudaSlice<u8>),
    done: HashMap<Layout, Arc<PackedWeights>>,
    /// By the index of the matrix.
    tuned: HashMap<usize, TunedWeights>,
}

impl<'a> Packer<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        stream: &'a Arc<CudaStream>,
        threads: &'a ThreadPool,
        kernels: &'a PackingKernels,
    ) -> Result<Self> {
        let bytes =
            plan.program.matrices.iter().map(Matrix::bytes).max().unwrap_or(0).next_multiple_of(4).min(STAGING_BYTES);
        let staging = (vec![0; bytes], allocate(stream, bytes)?);
        Ok(Self { plan, stream, threads, kernels, staging, done: HashMap::new(), tuned: HashMap::new() })
    }

    pub(crate) fn into_tuned(self) -> HashMap<usize, TunedWeights> {
        self.tuned
    }

    pub(crate) fn weights(&mut self, op: &FusedOp) -> Result<Option<LinearWeights>> {
        let Some(layout) = Layout::of(op) else { return Ok(None) };
        if !self.done.contains_key(&layout) {
            let pack = self.pack(&layout)?;
            self.done.insert(layout.clone(), Arc::new(pack));
        }
        let bias = match op {
            FusedOp::Linear(Linear { projections, .. })
                if projections.iter().any(|projection| projection.bias.is_some()) =>
            {
                let (interleaves, outputs) = layout.interleave(self.plan);
                let mut all = vec![0.0; outputs];
                for (interleave, bias) in
                    interleaves.iter().zip(projections).filter_map(|(at, own)| Some((at, own.bias?)))
                {
                    interleave.copy(0, &self.plan.program.vectors[bias.0], &mut all);
                }
                Some(upload(self.stream, &all)?)
            }
            _ => None,
        };
        let noise = self.prepare_tuning(&layout)?;
        Ok(Some(LinearWeights { packed: self.done[&layout].clone(), bias, noise }))
    }

    /// Gives each tuned matrix of a layout its base and its deltas, and returns [`LinearWeights::noise`].
    fn prepare_tuning(&mut self, layout: &Layout) -> Result<Option<(CudaSlice<NoiseGroup>, TunedInput)>> {
        let (interleaves, outputs) = layout.interleave(self.plan);
        let mut groups = vec![NoiseGroup::default(); outputs / 8];
        let mut input = None;
        for (&index, interleave) in layout.matrices.iter().zip(interleaves) {
            let Some(tuned) = &self.plan.tuned[index] else { continue };
            for word in 0..tuned.matrix.rows.div_ceil(8) {
                let key = tuned.a_key.wrapping_add((word as u64).wrapping_mul(GOLDEN));
                groups[(interleave.offset + word * interleave.stride) / 8] = NoiseGroup { key, scale: tuned.scale };
            }
            input = Some(tuned.input);
            let base = self.upload_base(&tuned.matrix)?;
            let deltas = zeros(self.stream, tuned.matrix.rows * tuned.matrix.columns)?;
            self.tuned.insert(index, TunedWeights { base, deltas, packed: self.done[layout].clone(), interleave });
        }
        input.map(|input| Ok((upload(self.stream, &groups)?, input))).transpose()
    }

    /// A matrix as it is stored.
    fn upload_base(&mut self, matrix: &Matrix) -> Result<CudaSlice<u8>> {
        let stored = Matrix { dtype: matrix.values.dtype(), ..matrix.clone() };
        let mut base = allocate(self.stream, stored.bytes())?;
        let host = &mut self.staging.0;
        for start in (0..stored.bytes()).step_by(host.len()) {
            let len = host.len().min(stored.bytes() - start);
            stored.fill(self.threads, start, &mut host[..len])?;
            self.stream.memcpy_htod(&host[..len], &mut base.slice_mut(start..start + len))?;
        }
        Ok(base)
    }

    fn pack(&mut self, layout: &Layout) -> Result<PackedWeights> {
        let matrices = &self.plan.program.matrices;
        let (interleaves, outputs) = layout.interleave(self.plan);
        let dtype = stored_dtype(self.plan, MatrixId(layout.matrices[0]));
        let row_bytes = padded_inputs(matrices[layout.matrices[0]].columns, dtype) * dtype.bytes();
        let weights = zeros(self.stream, outputs * row_bytes)?;
        let tiles = outputs / TILE_OUTPUTS;
        let pack = PackedWeights { weights, scales: None, dtype, tiles, fragments: row_bytes / K_STEP_BYTES };
        let mut scales = vec![0.0; outputs];
        for (&matrix, interleave) in layout.matrices.iter().zip(interleaves) {
            self.fill(&pack, &matrices[matrix], interleave, &mut scales)?;
        }
        Ok(PackedWeights { scales: (dtype == Dtype::Int8).then(|| upload(self.stream, &scales)).transpose()?, ..pack })
    }

    fn fill(
        &mut self,
        pack: &PackedWeights,
        matrix: &Matrix,
        interleave: Interleave,
        scales: &mut [f32],
    ) -> Result<()> {
        let row_bytes = matrix.bytes() / matrix.rows;
        let (host, device) = &mut self.staging;
        let at_a_time = host.len() / row_bytes;
        for first in (0..matrix.rows).step_by(at_a_time) {
            let count = at_a_time.min(matrix.rows - first);
            let bytes = &mut host[..count * row_bytes];
            if matrix.dtype == Dtype::Int8 {
                let mut own = vec![0.0; count];
                matrix.quantise(self.threads, first, bytes, &mut own)?;
                interleave.copy(first, &own, scales);
            } else {
                matrix.fill(self.threads, first * row_bytes, bytes)?;
            }
            self.stream.memcpy_htod(&*bytes, device)?;
            let rows = PackedRows {
                start: Ptr::to(device),
                dtype: matrix.dtype.into(),
                first: first as u32,
                count: count as u32,
                inputs: matrix.columns as u32,
                offset: interleave.offset as u32,
                stride: interleave.stride as u32,
            };
            let grid = [count.div_ceil(WARPS), 1];
            // SAFETY: the pack has room for every output and input.
            unsafe { launch!(self.stream, self.kernels.pack, grid, pack.argument(), pack.dtype.into(), rows) }?;
        }
        Ok(())
    }
}

impl Launcher<'_> {
    pub(crate) fn embed(&self, table: &LinearWeights, scale: f32, out: Value) -> Result<()> {
        let grid = [out.width.div_ceil(THREADS), self.shape.rows];
        let (table, dtype) = (table.packed.argument(), table.packed.dtype.into());
        let (out, width) = (self.address(out), out.width as u32);
        // SAFETY: see `Launcher`.
        unsafe { launch!(self, self.kernels.packing.embed, grid, out, width, self.tables, table, dtype, scale) }
    }
}
