//! Runs windows of text through the model: one launch for the embedding, two for each layer, and one for the head.

use std::sync::Arc;

use brood_egg::loss::{EXP2, LOG2};
use brood_egg::{Matrix, Shape, Shard, Vector};
use cudarc::driver::{CudaModule, CudaSlice, CudaStream};

use super::launch::{Kernel, Scratch, address, device_repr, download, launch};
use super::plan::{self, BLOCK_PAIRS, Limits, Plan};
use crate::error::Result;

/// `Batch` of `batch.cuh`.
#[repr(C)]
struct Batch {
    stream: u64,
    weights: u64,
    text: u64,
    starts: u64,
    seed: u64,
    text_len: u32,
    first_pair: u32,
    seq_len: u32,
}

/// A kernel's `Matrix`, `Vector` or `GateTensors`: places among the weights and in the noise, and noise scales.
#[repr(C)]
struct Places<const N: usize>([u32; N]);

device_repr!(Batch, Places<3>, Places<4>, Places<11>);

fn matrix(matrix: Matrix, shard: &Shard) -> Places<4> {
    Places([matrix.at as u32, matrix.a as u32, matrix.b as u32, shard.noise[matrix.role].0])
}

fn vector(vector: Vector, shard: &Shard) -> Places<3> {
    Places([vector.at as u32, vector.e as u32, shard.noise[vector.role].0])
}

fn gate(input: Matrix, state: Matrix, biases: Vector, shard: &Shard) -> Places<11> {
    let (input, state, biases) = (matrix(input, shard).0, matrix(state, shard).0, vector(biases, shard).0);
    let mut words = input.into_iter().chain(state).chain(biases);
    Places(std::array::from_fn(|_| words.next().unwrap_or(0)))
}

/// A window for each pair of a shard.
pub(super) struct Windows<'a> {
    /// Holds the text in its first `text_len` bytes, of which there must be some.
    pub(super) text: &'a CudaSlice<u8>,
    pub(super) text_len: usize,
    /// Where each starts. Bytes that it would predict past the text's end cost nothing.
    pub(super) starts: Vec<u32>,
}

pub(super) struct Forward {
    stream: Arc<CudaStream>,
    shape: Shape,
    limits: Limits,
    /// The most bytes that the residual stream may take.
    room: usize,
    embed: Kernel,
    gru: Kernel,
    mlp: Kernel,
    head: Kernel,
    tables: CudaSlice<u32>,
    residual: Scratch<u8>,
    starts: Scratch<u32>,
    losses: Scratch<u32>,
}

impl Forward {
    /// `modules` are the plan's programs, in the order of its cuts.
    pub(super) fn new(
        stream: &Arc<CudaStream>,
        shape: Shape,
        limits: Limits,
        room: usize,
        plan: &Plan,
        modules: &[Arc<CudaModule>; 4],
    ) -> Result<Self> {
        let kernel =
            |index: usize, name| Kernel::new(&modules[index], name, 4 * BLOCK_PAIRS, plan.cuts()[index].shared_bytes);
        Ok(Self {
            stream: stream.clone(),
            shape,
            limits,
            room,
            embed: kernel(0, "embed")?,
            gru: kernel(1, "gru")?,
            mlp: kernel(2, "mlp")?,
            head: kernel(3, "head")?,
            tables: stream.clone_htod(&[&EXP2[..], &LOG2[..]].concat())?,
            residual: Scratch::default(),
            starts: Scratch::default(),
            losses: Scratch::default(),
        })
    }

    /// The most pairs to give [`Self::losses`] at once.
    pub(super) fn part_pairs(&self, seq_len: usize) -> usize {
        plan::part_pairs(self.pair_bytes(seq_len), self.room, &self.limits)
    }

    fn pair_bytes(&self, seq_len: usize) -> usize {
        2 * seq_len * self.shape.hidden()
    }

    /// The + and the − member's loss for each pair of the shard.
    pub(super) fn losses(
        &mut self,
        weights: &CudaSlice<i8>,
        shard: &Shard,
        mut windows: Windows<'_>,
    ) -> Result<Vec<[u32; 2]>> {
        let (stream, shape) = (&self.stream, self.shape);
        let blocks = shard.pairs.len().div_ceil(BLOCK_PAIRS);
        let padded = blocks * BLOCK_PAIRS;
        windows.starts.resize(padded, 0);
        let residual_bytes = padded * self.pair_bytes(shard.seq_len);
        let batch = &Batch {
            stream: address(self.residual.reserve(stream, residual_bytes)?),
            weights: address(weights),
            text: address(windows.text),
            starts: address(self.starts.upload(stream, &windows.starts)?),
            seed: shard.seed.0,
            text_len: windows.text_len as u32,
            first_pair: shard.pairs.start,
            seq_len: shard.seq_len as u32,
        };
        let mut losses = self.losses.reserve(stream, 2 * padded)?.slice_mut(..2 * padded);
        stream.memset_zeros(&mut losses)?;

        // A kernel with no state shares out the times too, until each multiprocessor has as many blocks as it holds.
        let spread = |held: usize| [blocks, (held * self.limits.multiprocessors / blocks).clamp(1, shard.seq_len)];
        // SAFETY: the arguments are the kernels' own, and every buffer was just sized for the padded pairs.
        unsafe {
            launch!(stream, self.embed, spread(3), batch, &matrix(shape.embedding(), shard))?;
            for layer in (0..shape.layers()).map(|index| shape.layer(index)) {
                let (f, h) = (gate(layer.wf, layer.uf, layer.bf, shard), gate(layer.wh, layer.uh, layer.bh, shard));
                launch!(stream, self.gru, [blocks, 1], batch, &vector(layer.gru_norm, shard), &f, &h)?;
                let (up, down) = (matrix(layer.up, shard), matrix(layer.down, shard));
                launch!(stream, self.mlp, spread(1), batch, &vector(layer.mlp_norm, shard), &up, &down)?;
            }
            let (gains, head) = (vector(shape.head_norm(), shard), matrix(shape.head(), shard));
            launch!(stream, self.head, spread(1), batch, &gains, &head, &self.tables, &mut losses)?;
        }
        Ok(download(stream, &losses)?.as_chunks().0[..shard.pairs.len()].to_vec())
    }
}
