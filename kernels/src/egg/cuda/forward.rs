//! Runs windows of text through the model: one launch for the embedding, two for each layer, and one for the head.

use std::sync::Arc;

use brood_egg::loss::{EXP2, LOG2};
use brood_egg::{Matrix, Shape, Shard, Vector};
use cudarc::driver::{CudaSlice, CudaStream};

use super::tiling::{self, GRANULE_PAIRS, Tiling, Tilings};
use crate::error::Result;
use crate::runtime::cuda::{Arguments, Build, Kernel, Limits, Ptr, Scratch, device_types, download, launch};

/// `Batch` of `batch.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Batch {
    residual: Ptr<u8>,
    weights: Ptr<i8>,
    text: Ptr<u8>,
    starts: Ptr<u32>,
    seed: u64,
    text_len: u32,
    first_pair: u32,
    pairs: u32,
    seq_len: u32,
}

/// Where a matrix lies among the weights, where its two noise vectors lie in a pair's noise, and their scale in Q16.
#[repr(C)]
struct MatrixOffsets {
    at: u32,
    a: u32,
    b: u32,
    scale: u32,
}

/// The same for a gain or a bias.
#[repr(C)]
struct VectorOffsets {
    at: u32,
    e: u32,
    scale: u32,
}

/// `GateTensors` of `gru.cu`.
#[repr(C)]
struct GateTensors {
    input: MatrixOffsets,
    state: MatrixOffsets,
    biases: VectorOffsets,
}

/// `Tables` of `head.cu`: `EXP2`, and then `LOG2`.
#[repr(C)]
struct Tables([u32; EXP2.len() + LOG2.len()]);

device_types!(Batch, MatrixOffsets = "Matrix", VectorOffsets = "Vector", GateTensors, Tables);

fn matrix(matrix: Matrix, shard: &Shard) -> MatrixOffsets {
    MatrixOffsets { at: matrix.at as u32, a: matrix.a as u32, b: matrix.b as u32, scale: shard.noise[matrix.role].0 }
}

fn vector(vector: Vector, shard: &Shard) -> VectorOffsets {
    VectorOffsets { at: vector.at as u32, e: vector.e as u32, scale: shard.noise[vector.role].0 }
}

fn gate_tensors(input: Matrix, state: Matrix, biases: Vector, shard: &Shard) -> GateTensors {
    GateTensors { input: matrix(input, shard), state: matrix(state, shard), biases: vector(biases, shard) }
}

pub(super) struct ForwardKernels {
    tilings: Tilings,
    embed: Kernel<(Batch, MatrixOffsets)>,
    gru: Kernel<(Batch, VectorOffsets, GateTensors, GateTensors)>,
    mlp: Kernel<(Batch, VectorOffsets, MatrixOffsets, MatrixOffsets)>,
    head: Kernel<(Batch, VectorOffsets, MatrixOffsets, Ptr<Tables>, Ptr<u32>)>,
}

impl ForwardKernels {
    pub(super) fn declare(build: &mut Build, tilings: &Tilings) -> Self {
        fn kernel<A: Arguments>(build: &mut Build, tiling: &Tiling, name: &'static str) -> Kernel<A> {
            build.module(tiling.source, &tiling.constants()).kernel(name, tiling.threads(), tiling.shared_bytes)
        }
        Self {
            tilings: *tilings,
            embed: kernel(build, &tilings.embed, "embed"),
            gru: kernel(build, &tilings.gru, "gru"),
            mlp: kernel(build, &tilings.mlp, "mlp"),
            head: kernel(build, &tilings.head, "head"),
        }
    }
}

/// A window for each member of a shard.
pub(super) struct TextWindows<'a> {
    /// Holds the text in its first `text_len` bytes, of which there must be some.
    pub(super) text: &'a CudaSlice<u8>,
    pub(super) text_len: usize,
    /// Where each window starts, the + member's first. Positions past the text's end add nothing to a loss, and
    /// a member without a start has none.
    pub(super) starts: Vec<u32>,
}

pub(super) struct Forward {
    stream: Arc<CudaStream>,
    shape: Shape,
    limits: Limits,
    /// The most bytes that the residual stream may take.
    budget_bytes: usize,
    kernels: ForwardKernels,
    tables: CudaSlice<u32>,
    residual: Scratch<u8>,
    starts: Scratch<u32>,
    losses: Scratch<u32>,
}

impl Forward {
    pub(super) fn new(
        stream: &Arc<CudaStream>,
        shape: Shape,
        limits: Limits,
        budget_bytes: usize,
        kernels: ForwardKernels,
    ) -> Result<Self> {
        Ok(Self {
            stream: stream.clone(),
            shape,
            limits,
            budget_bytes,
            kernels,
            tables: stream.clone_htod(&[&EXP2[..], &LOG2[..]].concat())?,
            residual: Scratch::default(),
            starts: Scratch::default(),
            losses: Scratch::default(),
        })
    }

    /// The most pairs to give [`Self::losses`] at once.
    pub(super) fn micro_batch_pairs(&self, seq_len: usize) -> usize {
        tiling::micro_batch_pairs(self.pair_bytes(seq_len), self.budget_bytes, &self.limits)
    }

    fn pair_bytes(&self, seq_len: usize) -> usize {
        2 * seq_len * self.shape.hidden()
    }

    /// The + and the − member's loss for each pair of the shard.
    pub(super) fn losses(
        &mut self,
        weights: &CudaSlice<i8>,
        shard: &Shard,
        mut windows: TextWindows<'_>,
    ) -> Result<Vec<[u32; 2]>> {
        let stream = &self.stream;
        let shape = self.shape;
        let padded = shard.pairs.len().next_multiple_of(GRANULE_PAIRS);
        windows.starts.resize(2 * padded, windows.text_len as u32);
        let residual_bytes = padded * self.pair_bytes(shard.seq_len);
        let batch = Batch {
            residual: Ptr::to(self.residual.reserve(stream, residual_bytes)?),
            weights: Ptr::to(weights),
            text: Ptr::to(windows.text),
            starts: Ptr::to(self.starts.upload(stream, &windows.starts)?),
            seed: shard.seed.0,
            text_len: windows.text_len as u32,
            first_pair: shard.pairs.start,
            pairs: padded as u32,
            seq_len: shard.seq_len as u32,
        };
        let losses = self.losses.reserve(stream, 2 * padded)?;
        let totals = Ptr::to(losses);
        let mut losses = losses.slice_mut(..2 * padded);
        stream.memset_zeros(&mut losses)?;

        let ForwardKernels { tilings, embed, gru, mlp, head } = &self.kernels;
        let wave = self.limits.multiprocessors;
        // Three blocks of the embedding fit on a multiprocessor.
        let embed_grid = tilings.embed.spread_grid(padded, shard.seq_len, 3 * wave);
        let gru_grid = [tilings.gru.blocks(padded, wave), 1];
        let mlp_grid = tilings.mlp.spread_grid(padded, shard.seq_len, wave);
        let head_grid = tilings.head.spread_grid(padded, shard.seq_len, wave);
        // SAFETY: every buffer was just sized for the padded pairs.
        unsafe {
            launch!(stream, embed, embed_grid, batch, matrix(shape.embedding(), shard))?;
            for index in 0..shape.layers() {
                let layer = shape.layer(index);
                let gate = gate_tensors(layer.wf, layer.uf, layer.bf, shard);
                let candidate = gate_tensors(layer.wh, layer.uh, layer.bh, shard);
                launch!(stream, gru, gru_grid, batch, vector(layer.gru_norm, shard), gate, candidate)?;
                let up = matrix(layer.up, shard);
                let down = matrix(layer.down, shard);
                launch!(stream, mlp, mlp_grid, batch, vector(layer.mlp_norm, shard), up, down)?;
            }
            let gains = vector(shape.head_norm(), shard);
            let matrix = matrix(shape.head(), shard);
            launch!(stream, head, head_grid, batch, gains, matrix, Ptr::to(&self.tables).cast(), totals)?;
        }
        Ok(download(stream, &losses)?.as_chunks().0[..shard.pairs.len()].to_vec())
    }
}
