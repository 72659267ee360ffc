//! Puts matrices on the GPU in the order that the tensor cores take them. `packs.cuh` describes it.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream};

use super::super::{FOR_MODEL, allocate, upload, zeros};
use super::steps::{Product, Step};
use super::{WARPS, arguments};
use crate::cpu::Team;
use crate::cuda::launch::{Kernel, address, launch};
use crate::decode::plan::Plan;
use crate::decode::{Dtype, Matrix, MatrixId};
use crate::error::Result;

pub(super) const TILE_OUTPUTS: usize = 16;
pub(super) const SLAB_BYTES: usize = 32;
pub(super) const FRAGMENT_BYTES: usize = TILE_OUTPUTS * SLAB_BYTES;
/// A tile's inputs are padded with zeros to a multiple of this many fragments.
pub(super) const UNIT_FRAGMENTS: usize = 4;
/// Weights go to the GPU through this much host memory.
const STAGING_BYTES: usize = 16 << 20;

/// A matrix's format in its pack. The tensor cores would round rows to a 16-bit matrix's format, so a model that is to
/// run in `f32` has such matrices widened.
pub(super) fn stored_dtype(plan: &Plan, matrix: MatrixId) -> Dtype {
    match plan.program.matrices[matrix.0].dtype {
        Dtype::F16 | Dtype::Bf16 if plan.capacity.cache == Dtype::F32 => Dtype::F32,
        dtype => dtype,
    }
}

/// What that adds to a model's size.
pub(super) fn widening_bytes(plan: &Plan) -> usize {
    let is_widened = |(index, matrix): &(usize, &Matrix)| stored_dtype(plan, MatrixId(*index)) != matrix.dtype;
    plan.program.matrices.iter().enumerate().filter(is_widened).map(|(_, matrix)| matrix.bytes()).sum()
}

/// The format of the rows that a pack multiplies. That of int8 has the range of `f32`, so no model overflows it.
pub(super) fn operand_dtype(stored: Dtype) -> Dtype {
    if stored == Dtype::Int8 { Dtype::Bf16 } else { stored }
}

pub(super) fn padded_inputs(inputs: usize, stored: Dtype) -> usize {
    inputs.next_multiple_of(UNIT_FRAGMENTS * SLAB_BYTES / stored.bytes())
}

/// Where matrices with these outputs start when they lie side by side, and then where the last ends.
pub(super) fn member_starts(outputs: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = outputs.scan(0, |end, outputs| {
        *end += outputs.next_multiple_of(4);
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
    fn of(step: &Step) -> Option<Self> {
        match step {
            Step::Embed { table, .. } => Some(Self { matrices: vec![table.0], is_gated: false }),
            Step::Product(Product { members, is_gated, .. }) => {
                Some(Self { matrices: members.iter().map(|member| member.matrix.0).collect(), is_gated: *is_gated })
            }
            _ => None,
        }
    }

    /// Where each matrix's outputs go, and the outputs of the whole pack.
    fn spread(&self, plan: &Plan) -> (Vec<Spread>, usize) {
        let rows = self.matrices.iter().map(|&matrix| plan.program.matrices[matrix].rows);
        if self.is_gated {
            let outputs = 2 * rows.max().unwrap_or(0).next_multiple_of(8);
            return ([0, 8].map(|offset| Spread { offset, stride: TILE_OUTPUTS }).into(), outputs);
        }
        let starts = member_starts(rows);
        let outputs = starts[self.matrices.len()].next_multiple_of(TILE_OUTPUTS);
        (starts.into_iter().map(|offset| Spread { offset, stride: 8 }).collect(), outputs)
    }
}

/// Of every `stride` outputs of a pack, 8 are one matrix's, from `offset` on.
#[derive(Clone, Copy)]
struct Spread {
    offset: usize,
    stride: usize,
}

impl Spread {
    /// Copies a number for each of the matrix's outputs, from output `first` on, to its place among the pack's.
    fn copy(self, first: usize, own: &[f32], all: &mut [f32]) {
        (first..).zip(own).for_each(|(row, &number)| all[self.offset + row / 8 * self.stride + row % 8] = number);
    }
}

pub(super) struct Pack {
    weights: CudaSlice<u8>,
    scales: Option<CudaSlice<f32>>,
    pub(super) dtype: Dtype,
    pub(super) tiles: usize,
    /// Of one tile.
    pub(super) fragments: usize,
}

impl Pack {
    pub(super) fn argument(&self) -> arguments::Pack {
        let (weights, scales) = (address(&self.weights), self.scales.as_ref().map_or(0, address));
        arguments::Pack { weights, scales, tiles: self.tiles as u32, fragments: self.fragments as u32 }
    }
}

/// What a step multiplies by, or looks up in.
pub(super) struct Weights {
    pub(super) pack: Arc<Pack>,
    pub(super) bias: Option<CudaSlice<f32>>,
}

pub(super) struct Packer<'a> {
    plan: &'a Plan,
    stream: &'a Arc<CudaStream>,
    team: &'a Team,
    kernel: &'a Kernel,
    staging: (Vec<u8>, CudaSlice<u8>),
    packs: HashMap<Layout, Arc<Pack>>,
}

impl<'a> Packer<'a> {
    pub(super) fn new(plan: &'a Plan, stream: &'a Arc<CudaStream>, team: &'a Team, kernel: &'a Kernel) -> Result<Self> {
        let bytes = plan.program.matrices.iter().map(Matrix::bytes).max().unwrap_or(0).min(STAGING_BYTES);
        let staging = (vec![0; bytes], allocate(stream, bytes, FOR_MODEL)?);
        Ok(Self { plan, stream, team, kernel, staging, packs: HashMap::new() })
    }

    pub(super) fn weights(&mut self, step: &Step) -> Result<Option<Weights>> {
        let Some(layout) = Layout::of(step) else { return Ok(None) };
        if !self.packs.contains_key(&layout) {
            let pack = self.pack(&layout)?;
            self.packs.insert(layout.clone(), Arc::new(pack));
        }
        let bias = match step {
            Step::Product(Product { members, .. }) if members.iter().any(|member| member.bias.is_some()) => {
                let (spreads, outputs) = layout.spread(self.plan);
                let mut all = vec![0.0; outputs];
                for (spread, bias) in spreads.iter().zip(members).filter_map(|(at, own)| Some((at, own.bias?))) {
                    spread.copy(0, &self.plan.program.vectors[bias.0], &mut all);
                }
                Some(upload(self.stream, &all)?)
            }
            _ => None,
        };
        Ok(Some(Weights { pack: self.packs[&layout].clone(), bias }))
    }

    fn pack(&mut self, layout: &Layout) -> Result<Pack> {
        let (matrices, (spreads, outputs)) = (&self.plan.program.matrices, layout.spread(self.plan));
        let dtype = stored_dtype(self.plan, MatrixId(layout.matrices[0]));
        let row_bytes = padded_inputs(matrices[layout.matrices[0]].columns, dtype) * dtype.bytes();
        let (weights, tiles) = (zeros(self.stream, outputs * row_bytes, FOR_MODEL)?, outputs / TILE_OUTPUTS);
        let pack = Pack { weights, scales: None, dtype, tiles, fragments: row_bytes / SLAB_BYTES };
        let mut scales = vec![0.0; outputs];
        for (&matrix, spread) in layout.matrices.iter().zip(spreads) {
            self.fill(&pack, &matrices[matrix], spread, &mut scales)?;
        }
        Ok(Pack { scales: (dtype == Dtype::Int8).then(|| upload(self.stream, &scales)).transpose()?, ..pack })
    }

    fn fill(&mut self, pack: &Pack, matrix: &Matrix, spread: Spread, scales: &mut [f32]) -> Result<()> {
        let (row_bytes, (host, device)) = (matrix.bytes() / matrix.rows, &mut self.staging);
        let at_a_time = host.len() / row_bytes;
        for first in (0..matrix.rows).step_by(at_a_time) {
            let count = at_a_time.min(matrix.rows - first);
            let bytes = &mut host[..count * row_bytes];
            if matrix.dtype == Dtype::Int8 {
                let mut own = vec![0.0; count];
                matrix.quantise(self.team, first, bytes, &mut own)?;
                spread.copy(first, &own, scales);
            } else {
                matrix.fill(self.team, first * row_bytes, bytes)?;
            }
            self.stream.memcpy_htod(&*bytes, device)?;
            let rows = arguments::PackedRows {
                start: address(device),
                dtype: matrix.dtype as u32,
                first: first as u32,
                count: count as u32,
                inputs: matrix.columns as u32,
                offset: spread.offset as u32,
                stride: spread.stride as u32,
            };
            let (grid, argument, dtype) = ([count.div_ceil(WARPS), 1], pack.argument(), pack.dtype as u32);
            // SAFETY: the arguments are the kernel's, and the pack has room for every output and input.
            unsafe { launch!(self.stream, self.kernel, grid, &argument, &dtype, &rows) }?;
        }
        Ok(())
    }
}
