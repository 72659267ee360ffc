//! The blocks of `flash.cu` for one size of head, and their launch.

use super::{Argument, head_constants};
use crate::error::Result;
use crate::llm::Dtype;
use crate::llm::cuda::arguments::PassTables;
use crate::llm::cuda::launcher::Launcher;
use crate::llm::kv::Ring;
use crate::runtime::cuda::{Build, Kernel, Limits, Ptr, launch, source};

const STAGES: usize = 2;
const WARP_QUERIES: usize = 16;
pub(super) const ROPE_THREADS: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    dim: usize,
    kv_dtype: Dtype,
    /// In a tile.
    keys: usize,
    /// The warps that share out one query's outputs.
    dim_splits: usize,
}

impl Geometry {
    pub(super) fn new(dim: usize, kv_dtype: Dtype, limits: &Limits) -> Option<Self> {
        let keys = if dim * kv_dtype.bytes() <= 512 { 32 } else { 16 };
        let geometry = Self { dim, kv_dtype, keys, dim_splits: dim.div_ceil(256) };
        (geometry.shared_bytes(1) <= limits.shared_bytes).then_some(geometry)
    }

    /// The stages and the queries, or else the outputs that take their place.
    fn shared_bytes(&self, query_warps: usize) -> usize {
        let lines = STAGES * 2 * self.keys + WARP_QUERIES * query_warps;
        let own_dim = self.dim.div_ceil(self.dim_splits).next_multiple_of(16);
        let outputs = query_warps * self.dim_splits * WARP_QUERIES * (own_dim + 4);
        (lines * (self.dim * self.kv_dtype.bytes() + 16)).max(outputs * size_of::<f32>())
    }

    /// The lanes that apply RoPE to one head, at 8 numbers to a lane.
    fn subwarp(&self) -> usize {
        (self.dim / 8).next_power_of_two().min(16)
    }
}

pub(super) struct FlashKernels {
    geometry: Geometry,
    prefill_warps: usize,
    rope_and_store: Kernel<(Argument, PassTables, u32)>,
    decode: Kernel<(Argument, PassTables, u32)>,
    prefill: Kernel<(Argument, PassTables, u32)>,
    /// The angles, the pass, its rows, the ring, the frequencies, their number, and the gain.
    pub(super) rope_table: Kernel<(Ptr<[f32; 2]>, PassTables, u32, Ring, Ptr<u64>, u32, f32)>,
}

impl FlashKernels {
    pub(super) fn declare(build: &mut Build, geometry: Geometry, limits: &Limits) -> Self {
        let Geometry { dim, kv_dtype, keys, dim_splits } = geometry;
        let fits = |&warps: &usize| geometry.shared_bytes(warps) <= limits.shared_bytes;
        let prefill_warps = [4, 2].into_iter().find(fits).unwrap_or(1);
        // Up to this size, a thread's registers leave room for several blocks on a multiprocessor.
        let prefill_blocks = if dim * kv_dtype.bytes() <= 256 { 3 } else { 1 };
        let mut constants = head_constants(dim, kv_dtype, geometry.subwarp());
        constants.extend([
            ("KEYS", keys),
            ("STAGES", STAGES),
            ("DIM_SPLITS", dim_splits),
            ("ROPE_THREADS", ROPE_THREADS),
        ]);
        constants.extend([("PREFILL_WARPS", prefill_warps), ("PREFILL_BLOCKS", prefill_blocks)]);
        let module = build.module(source!("flash.cu"), &constants);
        Self {
            geometry,
            prefill_warps,
            rope_and_store: module.kernel("rope_and_store", ROPE_THREADS, 0),
            decode: module.kernel("flash_decode", 32 * dim_splits, geometry.shared_bytes(1)),
            prefill: module.kernel(
                "flash_prefill",
                32 * prefill_warps * dim_splits,
                geometry.shared_bytes(prefill_warps),
            ),
            rope_table: module.kernel("rope_table", ROPE_THREADS, 0),
        }
    }

    pub(super) fn launch(&self, launcher: &Launcher<'_>, argument: Argument, stores: bool) -> Result<()> {
        let (shape, tables) = (launcher.shape, launcher.tables);
        let [kv_heads, group] = [argument.kv_heads, argument.group].map(|count| count as usize);
        let row_tasks = kv_heads * (query_versions(launcher.plan.capacity.sinks) * group + 2 * usize::from(stores));
        let rope_blocks = (shape.rows * row_tasks * self.geometry.subwarp()).div_ceil(ROPE_THREADS);
        let prefill_chunks = shape.chunks - shape.decode_chunks;
        // SAFETY: see `Launcher`. The scratch has room for the queries.
        unsafe {
            launch!(launcher, self.rope_and_store, [rope_blocks, 1], argument, tables, shape.rows as u32)?;
            if shape.decode_chunks > 0 {
                let grid = [group.div_ceil(WARP_QUERIES) * kv_heads, shape.decode_chunks];
                launch!(launcher, self.decode, grid, argument, tables, 0)?;
            }
            if prefill_chunks > 0 {
                let tiles = (shape.longest_chunk * group).div_ceil(WARP_QUERIES * self.prefill_warps);
                launch!(
                    launcher,
                    self.prefill,
                    [tiles * kv_heads, prefill_chunks],
                    argument,
                    tables,
                    shape.decode_chunks as u32
                )?;
            }
        }
        Ok(())
    }
}

/// A query is rotated a second time for the sinks, if there are any.
pub(super) fn query_versions(sinks: Option<usize>) -> usize {
    if sinks.unwrap_or(0) > 0 { 2 } else { 1 }
}
