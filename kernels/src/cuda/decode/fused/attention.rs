//! The attention kernels for one size of head, and how a pass's work is split among their blocks.

use super::launcher::{Launcher, start};
use super::steps::{Attention, Heads};
use super::{Loader, THREADS, WARPS, arguments, source};
use crate::cuda::compile::Program;
use crate::cuda::launch::{Kernel, address};
use crate::cuda::plan::Limits;
use crate::decode::Dtype;
use crate::error::Result;

const MOST_DIM: usize = 512;
const STAGES: usize = 2;
/// The most bytes in a tile of keys, unless it is already as short as it can be.
const TILE_BYTES: usize = 16 << 10;
/// The queries of a block in a step.
const STEP_QUERIES: usize = 8;
const MOST_SPLITS: usize = 64;
/// A block walks this many tiles sooner than a second kernel joins splits, or twice as many in a large batch.
const UNSPLIT_TILES: usize = 2;

/// The blocks of `softmax.cuh` for one size of head.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    dim: usize,
    cache: Dtype,
    keys: usize,
    run_queries: usize,
}

impl Geometry {
    /// The largest that fits, if the kernels take such heads at all.
    pub(super) fn new(dim: usize, cache: Dtype, limits: &Limits) -> Option<Self> {
        let all =
            [(64, 64), (32, 64), (16, 32), (16, 16)].map(|(keys, run_queries)| Self { dim, cache, keys, run_queries });
        let fits = |this: &Self| {
            (this.keys == 16 || this.keys * dim * cache.bytes() <= TILE_BYTES)
                && this.shared_bytes(this.run_queries) <= limits.shared_bytes
        };
        all.into_iter().find(fits).filter(|_| dim.is_multiple_of(16) && dim <= MOST_DIM)
    }

    /// The stages, the queries, the scores, the weights and the shrinks.
    fn shared_bytes(&self, queries: usize) -> usize {
        let (line, score_rows) = (self.dim * self.cache.bytes() + 16, queries.max(8 * WARPS * 16 / self.keys));
        let weights = queries * (self.keys * self.cache.bytes() + 16);
        (STAGES * 2 * self.keys + queries) * line + score_rows * (self.keys + 4) * 4 + weights + queries * 4
    }

    pub(super) fn program(&self) -> Program {
        let mut constants = vec![("DIM", self.dim), ("DTYPE", self.cache as usize), ("KEYS", self.keys)];
        constants.extend([("RUN_QUERIES", self.run_queries), ("THREADS", THREADS)]);
        constants.extend([("STAGES", STAGES), ("MOST_SPLITS", MOST_SPLITS)]);
        Program { source: source!("tiled_attention.cu"), constants }
    }

    /// The splits of `tokens`, when each takes `blocks` blocks. All blocks then fit on the GPU at once.
    fn splits(&self, tokens: usize, blocks: usize, limits: &Limits) -> usize {
        let (tiles, all) = (tokens.div_ceil(self.keys), limits.multiprocessors);
        if tiles <= UNSPLIT_TILES * if 4 * blocks > all { 2 } else { 1 } {
            return 1;
        }
        let on_each = (limits.shared_bytes / self.shared_bytes(STEP_QUERIES)).min(2);
        tiles.min(on_each * all / blocks).clamp(1, MOST_SPLITS)
    }
}

/// The most numbers in the splits' answers.
pub(super) fn scratch_len(attention: &Attention, limits: &Limits) -> usize {
    2 * limits.multiprocessors * STEP_QUERIES * (attention.cache.head_dim + 4)
}

pub(super) struct AttentionKernels {
    geometry: Geometry,
    step: Kernel,
    runs: Kernel,
    store: Kernel,
    join: Kernel,
    angles: Kernel,
}

impl AttentionKernels {
    pub(super) fn new(loader: &mut Loader, geometry: Geometry) -> Result<Self> {
        let module = loader.next();
        Ok(Self {
            geometry,
            step: module.kernel("attend_step", THREADS, geometry.shared_bytes(STEP_QUERIES))?,
            runs: module.kernel("attend_runs", THREADS, geometry.shared_bytes(geometry.run_queries))?,
            store: module.kernel("store_heads", THREADS, 0)?,
            join: module.kernel("join_splits", THREADS, 0)?,
            angles: module.kernel("tabulate_angles", THREADS, 0)?,
        })
    }
}

impl Launcher<'_> {
    pub(super) fn tabulate_angles(&self) -> Result<()> {
        for (cache, angles) in &self.fused.angles {
            let (plan, kernel) = (&self.backend.plan, &self.fused.kernels.attentions[&cache.head_dim].angles);
            let (rope, turns) = (&plan.program.ropes[cache.rope], address(&self.backend.ropes[cache.rope]));
            let (angles, tables, ring, pairs) =
                (address(angles), self.backend.tables(), plan.ring(cache), rope.turns.len() as u32);
            // SAFETY: as in `launch_all`.
            unsafe { start!(self, kernel, [self.shape.rows, 1], angles, tables, ring, turns, pairs, rope.gain) }?;
        }
        Ok(())
    }

    pub(super) fn attention(&self, attention: &Attention) -> Result<()> {
        let (Attention { cache, out, .. }, shape, tables) = (*attention, self.shape, self.backend.tables());
        let (kernels, group) = (&self.fused.kernels.attentions[&cache.head_dim], out.width / cache.width());
        // SAFETY: as in `launch_all`.
        unsafe {
            if !shape.is_step() {
                let argument = self.attention_argument(attention, 1);
                if attention.stored.is_some() {
                    let teams = THREADS / 16;
                    start!(self, kernels.store, [(2 * cache.heads).div_ceil(teams), shape.rows], argument, tables)?;
                }
                let blocks = (shape.longest_run * group).div_ceil(kernels.geometry.run_queries) * cache.heads;
                return start!(self, kernels.runs, [blocks, shape.runs], argument, tables);
            }
            let (blocks, tokens) =
                (group.div_ceil(STEP_QUERIES) * cache.heads, shape.reach.min(cache.window.unwrap_or(usize::MAX)));
            let splits = kernels.geometry.splits(tokens, blocks * shape.rows, &self.fused.limits);
            let argument = self.attention_argument(attention, splits);
            start!(self, kernels.step, [blocks * splits, shape.rows], argument, tables)?;
            if splits > 1 {
                start!(self, kernels.join, [out.width.div_ceil(16 * WARPS), shape.rows], argument)?;
            }
        }
        Ok(())
    }

    fn attention_argument(&self, attention: &Attention, splits: usize) -> arguments::Attention {
        let (Attention { cache, scale, queries, stored, gates, out }, plan) = (*attention, &self.backend.plan);
        let angles = self.fused.angles.iter().find(|(own, _)| own.rope == cache.rope);
        let [keys, values] = stored.map_or([None; 2], |both| both.map(Some));
        let heads = [Some(queries), keys, values, gates.map(|(columns, _)| Heads { columns, norm: None })];
        arguments::Attention {
            ring: plan.ring(&cache),
            angles: address(&angles.expect("every rope has angles").1),
            partials: self.scratch(0),
            heads: heads.map(|heads| heads.map(|heads| self.heads(heads)).unwrap_or_default()),
            out: self.sink(out, self.shape.rows),
            activation: gates.map(|(_, function)| function.into()).unwrap_or_default(),
            pairs: plan.program.ropes[cache.rope].turns.len() as u32,
            memory: cache.memory as u32,
            key_heads: cache.heads as u32,
            group: (out.width / cache.width()) as u32,
            splits: splits as u32,
            scale,
        }
    }
}
