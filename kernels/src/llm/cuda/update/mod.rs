//! The base values, the deltas and the directions of the tuned matrices, and the one kernel that updates them all.

use std::collections::HashMap;
use std::sync::Arc;

use brood_es::Applied;
use cudarc::driver::{CudaSlice, CudaStream};

use super::THREADS;
use super::arguments::{DtypeCode, InputNoise};
use super::linear::packing::{Interleave, PackedArgument, PackedWeights};
use super::memory::{upload, zeros};
use crate::error::Result;
use crate::llm::plan::Plan;
use crate::llm::{DeltaStep, MatrixId, Member, TunedInput, Update};
use crate::runtime::cuda::{Build, Kernel, Ptr, Scratch, device_types, download, launch, source};

/// The side of a block's tile of a matrix.
const TILE: usize = 128;
const STAGE_PAIRS: usize = 64;
const TOTALS: usize = 64;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Voter {
    stream: u64,
    fitness: i64,
}

/// `TunedMatrix` in `update.cu`.
#[repr(C)]
struct MatrixArgument {
    base: Ptr<u8>,
    deltas: Ptr<i16>,
    packed: PackedArgument,
    step: DeltaStep,
    a_key: u64,
    b: InputNoise,
    base_dtype: DtypeCode,
    dtype: DtypeCode,
    rows: u32,
    columns: u32,
    offset: u32,
    stride: u32,
    first_block: u32,
    unit: f32,
}

/// `Applied` in `update.cu`.
#[repr(C)]
struct Total([u64; 3]);

device_types!(Voter, MatrixArgument = "TunedMatrix", Total = "Applied");

pub(super) struct UpdateKernel(Kernel<(Ptr<Total>, Ptr<MatrixArgument>, u32, Ptr<Voter>, u32)>);

impl UpdateKernel {
    pub(super) fn declare(build: &mut Build) -> Self {
        let module = build.module(source!("update.cu"), &[("THREADS", THREADS), ("TILE", TILE), ("TOTALS", TOTALS)]);
        Self(module.kernel("update_weights", THREADS, 2 * TILE * (STAGE_PAIRS + 16)))
    }
}

/// The state of one tuned matrix, and where its running weights are.
pub(super) struct TunedWeights {
    pub(super) base: CudaSlice<u8>,
    pub(super) deltas: CudaSlice<i16>,
    pub(super) packed: Arc<PackedWeights>,
    pub(super) interleave: Interleave,
}

pub(super) struct Updater {
    /// By the index of the matrix.
    weights: HashMap<usize, TunedWeights>,
    /// Of all tuned inputs.
    directions: CudaSlice<i8>,
    matrices: Scratch<MatrixArgument>,
    voters: Scratch<Voter>,
    totals: CudaSlice<u64>,
    stream: Arc<CudaStream>,
}

impl Updater {
    pub(super) fn new(stream: &Arc<CudaStream>, plan: &Plan, weights: HashMap<usize, TunedWeights>) -> Result<Self> {
        Ok(Self {
            weights,
            directions: zeros(stream, plan.directions_len())?,
            matrices: Scratch::default(),
            voters: Scratch::default(),
            totals: zeros(stream, 3 * TOTALS)?,
            stream: stream.clone(),
        })
    }

    pub(super) fn set_directions(&mut self, directions: &[i8]) -> Result<()> {
        self.directions = upload(&self.stream, directions)?;
        Ok(())
    }

    pub(super) fn input_noise(&self, input: &TunedInput) -> InputNoise {
        InputNoise { key: input.key, direction: Ptr::to(&self.directions).offset(input.padded().start) }
    }

    pub(super) fn deltas(&self, matrix: MatrixId) -> Result<Vec<i16>> {
        download(&self.stream, &self.weights[&matrix.0].deltas)
    }

    pub(super) fn update(&mut self, plan: &Plan, kernel: &UpdateKernel, update: &Update) -> Result<Applied> {
        let mut matrices = Vec::new();
        let mut blocks = 0;
        for tuned in plan.tuned_matrices() {
            let (matrix, own) = (&tuned.matrix, &self.weights[&tuned.id.0]);
            matrices.push(MatrixArgument {
                base: Ptr::to(&own.base),
                deltas: Ptr::to(&own.deltas),
                packed: own.packed.argument(),
                step: tuned.step(update),
                a_key: tuned.a_key,
                b: self.input_noise(&tuned.input),
                base_dtype: matrix.values.dtype().into(),
                dtype: own.packed.dtype.into(),
                rows: matrix.rows as u32,
                columns: matrix.columns as u32,
                offset: own.interleave.offset as u32,
                stride: own.interleave.stride as u32,
                first_block: blocks as u32,
                unit: tuned.unit(),
            });
            blocks += matrix.rows.div_ceil(TILE) * matrix.columns.div_ceil(TILE);
        }
        let voter =
            |&(pair, fitness): &(u32, i8)| Voter { stream: Member::stream(update.seed, pair), fitness: fitness.into() };
        let mut voters: Vec<_> = update.voters.iter().map(voter).collect();
        voters.resize(voters.len().max(1).next_multiple_of(STAGE_PAIRS), Voter::default());

        let stream = &self.stream;
        stream.memset_zeros(&mut self.totals)?;
        let [matrix_count, voter_count] = [matrices.len(), voters.len()].map(|count| count as u32);
        let matrices = Ptr::to(self.matrices.upload(stream, &matrices)?);
        let voters = Ptr::to(self.voters.upload(stream, &voters)?);
        let totals = Ptr::to(&self.totals).cast();
        // SAFETY: each matrix's buffers have its size, and the voters fill whole stages.
        unsafe { launch!(stream, kernel.0, [blocks, 1], totals, matrices, matrix_count, voters, voter_count) }?;
        let mut applied = Applied::default();
        for &[up, down, digest] in download(stream, &self.totals)?.as_chunks().0 {
            applied += Applied { up, down, digest };
        }
        Ok(applied)
    }
}
