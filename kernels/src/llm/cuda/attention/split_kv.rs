//! The blocks of `split_kv.cu` for one size of head, and how a small decoding batch is split among them.

use super::{Argument, head_constants};
use crate::error::Result;
use crate::llm::Dtype;
use crate::llm::cuda::arguments::PassTables;
use crate::llm::cuda::launcher::Launcher;
use crate::llm::cuda::{THREADS, WARPS};
use crate::runtime::cuda::{Build, Kernel, Limits, launch, source};

const STAGES: usize = 2;
/// The most bytes in a tile of keys, unless it is already as short as it can be.
const TILE_BYTES: usize = 16 << 10;
/// The queries of a block.
const QUERIES: usize = 8;
const MAX_SPLITS: usize = 64;
/// A block walks this many tiles sooner than a second kernel combines splits, or twice as many in a large batch.
const UNSPLIT_TILES: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Geometry {
    dim: usize,
    kv_dtype: Dtype,
    /// In a tile.
    keys: usize,
}

impl Geometry {
    /// The largest that fits, if any does.
    pub(super) fn new(dim: usize, kv_dtype: Dtype, limits: &Limits) -> Option<Self> {
        let fits = |geometry: &Self| {
            (geometry.keys == 16 || geometry.keys * dim * kv_dtype.bytes() <= TILE_BYTES)
                && geometry.shared_bytes() <= limits.shared_bytes
        };
        [64, 32, 16].map(|keys| Self { dim, kv_dtype, keys }).into_iter().find(fits)
    }

    /// The stages, the queries, the scores, the weights and the rescaling factors.
    fn shared_bytes(&self) -> usize {
        let line = self.dim * self.kv_dtype.bytes() + 16;
        let scores = 8 * WARPS * 16 / self.keys * (self.keys + 4) * size_of::<f32>();
        let weights = QUERIES * (self.keys * self.kv_dtype.bytes() + 16);
        (STAGES * 2 * self.keys + QUERIES) * line + scores + weights + QUERIES * size_of::<f32>()
    }

    /// The splits of `tokens`, when each takes `blocks` blocks. All blocks then fit on the GPU at once.
    fn splits(&self, tokens: usize, blocks: usize, limits: &Limits) -> usize {
        let tiles = tokens.div_ceil(self.keys);
        if tiles <= UNSPLIT_TILES * if 4 * blocks > limits.multiprocessors { 2 } else { 1 } {
            return 1;
        }
        let on_each = (limits.shared_bytes / self.shared_bytes()).min(2);
        tiles.min(on_each * limits.multiprocessors / blocks).clamp(1, MAX_SPLITS)
    }
}

/// The most numbers in the splits' partial outputs.
pub(super) fn scratch_len(dim: usize, limits: &Limits) -> usize {
    2 * limits.multiprocessors * QUERIES * (dim + 4)
}

pub(super) struct SplitKvKernels {
    geometry: Geometry,
    attend: Kernel<(Argument, PassTables)>,
    combine: Kernel<(Argument,)>,
}

impl SplitKvKernels {
    pub(super) fn declare(build: &mut Build, geometry: Geometry) -> Self {
        let mut constants = head_constants(geometry.dim, geometry.kv_dtype, 16);
        constants.extend([("KEYS", geometry.keys), ("QUERIES", QUERIES), ("THREADS", THREADS)]);
        constants.extend([("STAGES", STAGES), ("MAX_SPLITS", MAX_SPLITS)]);
        let module = build.module(source!("split_kv.cu"), &constants);
        Self {
            geometry,
            attend: module.kernel("split_kv_decode", THREADS, geometry.shared_bytes()),
            combine: module.kernel("combine_splits", THREADS, 0),
        }
    }

    /// No row attends to more than `tokens`.
    pub(super) fn launch(&self, launcher: &Launcher<'_>, argument: Argument, tokens: usize) -> Result<()> {
        let rows = launcher.shape.rows;
        let blocks = (argument.group as usize).div_ceil(QUERIES) * argument.kv_heads as usize;
        let splits = self.geometry.splits(tokens, blocks * rows, launcher.limits);
        let argument = Argument { splits: splits as u32, ..argument };
        // SAFETY: see `Launcher`. The scratch has room for the partial outputs.
        unsafe {
            launch!(launcher, self.attend, [blocks * splits, rows], argument, launcher.tables)?;
            if splits > 1 {
                launch!(launcher, self.combine, [(argument.out.width as usize).div_ceil(16 * WARPS), rows], argument)?;
            }
        }
        Ok(())
    }
}
