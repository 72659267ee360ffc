//! The attention kernels for one size of head, and how a pass's work is split among their blocks.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream};

use super::arguments::{Activation, InputRows, Norm, OutputRows, PassTables};
use super::fusion::{Attention, FusedOp, Heads};
use super::kernels::Needs;
use super::launcher::Launcher;
use super::memory::{allocate, upload};
use super::{THREADS, WARPS};
use crate::error::Result;
use crate::llm::plan::Plan;
use crate::llm::ring::Ring;
use crate::llm::{Dtype, KvCache, Rope};
use crate::runtime::cuda::{Build, Kernel, Limits, Ptr, device_types, launch, source};

const MAX_DIM: usize = 512;
const STAGES: usize = 2;
/// The most bytes in a tile of keys, unless it is already as short as it can be.
const TILE_BYTES: usize = 16 << 10;
/// The queries of a block in a step.
const DECODE_QUERIES: usize = 8;
const MAX_SPLITS: usize = 64;
/// A block walks this many tiles sooner than a second kernel joins splits, or twice as many in a large batch.
const UNSPLIT_TILES: usize = 2;

/// The blocks of `softmax.cuh` for one size of head.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    dim: usize,
    cache: Dtype,
    keys: usize,
    prefill_queries: usize,
}

impl Geometry {
    /// The largest that fits, if the kernels take such heads at all.
    pub(super) fn new(dim: usize, cache: Dtype, limits: &Limits) -> Option<Self> {
        let all = [(64, 64), (32, 64), (16, 32), (16, 16)].map(|(keys, prefill_queries)| Self {
            dim,
            cache,
            keys,
            prefill_queries,
        });
        let fits = |this: &Self| {
            (this.keys == 16 || this.keys * dim * cache.bytes() <= TILE_BYTES)
                && this.shared_bytes(this.prefill_queries) <= limits.shared_bytes
        };
        all.into_iter().find(fits).filter(|_| dim.is_multiple_of(16) && dim <= MAX_DIM)
    }

    /// The stages, the queries, the scores, the weights and the shrinks.
    fn shared_bytes(&self, queries: usize) -> usize {
        let (line, score_rows) = (self.dim * self.cache.bytes() + 16, queries.max(8 * WARPS * 16 / self.keys));
        let weights = queries * (self.keys * self.cache.bytes() + 16);
        (STAGES * 2 * self.keys + queries) * line + score_rows * (self.keys + 4) * 4 + weights + queries * 4
    }

    /// The splits of `tokens`, when each takes `blocks` blocks. All blocks then fit on the GPU at once.
    fn splits(&self, tokens: usize, blocks: usize, limits: &Limits) -> usize {
        let (tiles, all) = (tokens.div_ceil(self.keys), limits.multiprocessors);
        if tiles <= UNSPLIT_TILES * if 4 * blocks > all { 2 } else { 1 } {
            return 1;
        }
        let on_each = (limits.shared_bytes / self.shared_bytes(DECODE_QUERIES)).min(2);
        tiles.min(on_each * all / blocks).clamp(1, MAX_SPLITS)
    }
}

/// The most numbers in the splits' answers.
pub(super) fn scratch_len(attention: &Attention, limits: &Limits) -> usize {
    2 * limits.multiprocessors * DECODE_QUERIES * (attention.cache.head_dim + 4)
}

pub(super) fn has_kernel(plan: &Plan, cache: &KvCache, limits: &Limits) -> bool {
    Geometry::new(cache.head_dim, plan.capacity.kv_dtype, limits).is_some()
        && plan.program.ropes[cache.rope].frequencies.len().is_multiple_of(4)
}

/// One RoPE on the device.
pub(super) struct RopeTable {
    frequencies: CudaSlice<u64>,
    /// The cosines and sines of the rows of this pass, which every layer shares.
    angles: CudaSlice<[f32; 2]>,
}

impl RopeTable {
    pub(super) fn new(stream: &Arc<CudaStream>, rope: &Rope, rows: usize) -> Result<Self> {
        let angles = allocate(stream, rows * 2 * rope.frequencies.len())?;
        Ok(Self { frequencies: upload(stream, &rope.frequencies)?, angles })
    }

    pub(super) fn frequencies(&self) -> Ptr<u64> {
        Ptr::to(&self.frequencies)
    }
}

/// `Heads` in `heads.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct HeadsArgument {
    rows: InputRows,
    norm: Norm,
    step: u32,
}

/// `Attention` in `heads.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Argument {
    ring: Ring,
    angles: Ptr<[f32; 2]>,
    partials: Ptr<f32>,
    queries: HeadsArgument,
    keys: HeadsArgument,
    values: HeadsArgument,
    gates: HeadsArgument,
    out: OutputRows,
    activation: Activation,
    pairs: u32,
    memory: u32,
    kv_heads: u32,
    group: u32,
    splits: u32,
    scale: f32,
}

device_types!(Argument = "Attention");

/// The angles, the pass, the ring, the frequencies, their number, and the gain.
type RopeTableArguments = (Ptr<[f32; 2]>, PassTables, Ring, Ptr<u64>, u32, f32);

pub(super) struct AttentionKernels {
    geometry: Geometry,
    decode: Kernel<(Argument, PassTables)>,
    prefill: Kernel<(Argument, PassTables)>,
    store_kv: Kernel<(Argument, PassTables)>,
    combine: Kernel<(Argument,)>,
    rope_table: Kernel<RopeTableArguments>,
}

impl AttentionKernels {
    pub(super) fn declare(build: &mut Build, dim: usize, needs: &Needs, limits: &Limits) -> Self {
        let geometry = Geometry::new(dim, needs.kv_dtype, limits).expect("only such heads are fused");
        let mut constants = vec![("DIM", dim), ("DTYPE", needs.kv_dtype as usize), ("KEYS", geometry.keys)];
        constants.extend([("PREFILL_QUERIES", geometry.prefill_queries), ("THREADS", THREADS)]);
        constants.extend([("STAGES", STAGES), ("MAX_SPLITS", MAX_SPLITS)]);
        let module = build.module(source!("split_kv.cu"), &constants);
        Self {
            geometry,
            decode: module.kernel("attend_decode", THREADS, geometry.shared_bytes(DECODE_QUERIES)),
            prefill: module.kernel("attend_prefill", THREADS, geometry.shared_bytes(geometry.prefill_queries)),
            store_kv: module.kernel("store_kv", THREADS, 0),
            combine: module.kernel("combine_splits", THREADS, 0),
            rope_table: module.kernel("rope_table", THREADS, 0),
        }
    }
}

impl Launcher<'_> {
    pub(super) fn fill_rope_tables(&self) -> Result<()> {
        for (index, (rope, table)) in self.plan.program.ropes.iter().zip(&self.backend.ropes).enumerate() {
            let first_user = self.backend.ops.iter().find_map(|op| match op {
                FusedOp::Attention(attention) if attention.cache.rope == index => Some(attention.cache),
                _ => None,
            });
            let Some(cache) = first_user else { continue };
            let kernel = &self.kernels.attention[&cache.head_dim].rope_table;
            let (angles, ring) = (Ptr::to(&table.angles), self.plan.ring(&cache));
            let (frequencies, pairs) = (table.frequencies(), rope.frequencies.len() as u32);
            // SAFETY: see `Launcher`.
            unsafe {
                launch!(self, kernel, [self.shape.rows, 1], angles, self.tables, ring, frequencies, pairs, rope.gain)
            }?;
        }
        Ok(())
    }

    pub(super) fn attention(&self, attention: &Attention) -> Result<()> {
        let Attention { cache, out, .. } = *attention;
        let (shape, tables) = (self.shape, self.tables);
        let kernels = &self.kernels.attention[&cache.head_dim];
        let group = out.width / cache.width();
        // SAFETY: see `Launcher`.
        unsafe {
            if !shape.is_decode() {
                let argument = self.attention_argument(attention, 1);
                if attention.stored.is_some() {
                    let grid = [(2 * cache.heads).div_ceil(THREADS / 16), shape.rows];
                    launch!(self, kernels.store_kv, grid, argument, tables)?;
                }
                let blocks = (shape.longest_chunk * group).div_ceil(kernels.geometry.prefill_queries) * cache.heads;
                return launch!(self, kernels.prefill, [blocks, shape.chunks], argument, tables);
            }
            let blocks = group.div_ceil(DECODE_QUERIES) * cache.heads;
            let tokens = shape.max_kv_len.min(cache.window.unwrap_or(usize::MAX));
            let splits = kernels.geometry.splits(tokens, blocks * shape.rows, self.limits);
            let argument = self.attention_argument(attention, splits);
            launch!(self, kernels.decode, [blocks * splits, shape.rows], argument, tables)?;
            if splits > 1 {
                launch!(self, kernels.combine, [out.width.div_ceil(16 * WARPS), shape.rows], argument)?;
            }
        }
        Ok(())
    }

    fn attention_argument(&self, attention: &Attention, splits: usize) -> Argument {
        let Attention { cache, scale, queries, stored, gates, out } = *attention;
        let [keys, values] = stored.map(|both| both.map(|heads| self.heads(heads))).unwrap_or_default();
        Argument {
            ring: self.plan.ring(&cache),
            angles: Ptr::to(&self.backend.ropes[cache.rope].angles),
            partials: self.scratch(0),
            queries: self.heads(queries),
            keys,
            values,
            gates: gates.map(|(columns, _)| self.heads(Heads { columns, norm: None })).unwrap_or_default(),
            out: self.output(out, self.shape.rows),
            activation: gates.map(|(_, function)| function.into()).unwrap_or_default(),
            pairs: self.plan.program.ropes[cache.rope].frequencies.len() as u32,
            memory: cache.memory as u32,
            kv_heads: cache.heads as u32,
            group: (out.width / cache.width()) as u32,
            splits: splits as u32,
            scale,
        }
    }

    fn heads(&self, Heads { columns, norm }: Heads) -> HeadsArgument {
        HeadsArgument { rows: self.columns(columns), norm: self.norm(norm), step: columns.step as u32 }
    }
}
