//! The shapes of `multiply_tiles`, and which of them suits a matrix and a number of rows.

use super::packs::{Pack, SLAB_BYTES, TILE_OUTPUTS, operand_dtype};
use super::products::weight_constants;
use super::source;
use crate::cuda::compile::Program;
use crate::cuda::plan::Limits;
use crate::decode::Dtype;

/// The shape of a block of `multiply_tiles`, as `tiles.cuh` names its parts.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// Across the outputs, down the rows and along the inputs.
    warps: [usize; 3],
    warp_tiles: usize,
    warp_eights: usize,
    stage_slabs: usize,
    on_warpgroups: bool,
}

/// From the largest to the smallest. The last three read weights as fast as they come, and the others are for prompts.
const TILINGS: [Tiling; 6] = [
    Tiling { warps: [8, 1, 1], warp_tiles: 1, warp_eights: 32, stage_slabs: 4, on_warpgroups: true },
    Tiling { warps: [8, 1, 1], warp_tiles: 1, warp_eights: 16, stage_slabs: 4, on_warpgroups: true },
    Tiling { warps: [2, 2, 1], warp_tiles: 4, warp_eights: 8, stage_slabs: 4, on_warpgroups: false },
    Tiling { warps: [2, 1, 4], warp_tiles: 2, warp_eights: 4, stage_slabs: 8, on_warpgroups: false },
    Tiling { warps: [2, 1, 4], warp_tiles: 1, warp_eights: 4, stage_slabs: 8, on_warpgroups: false },
    Tiling { warps: [1, 1, 8], warp_tiles: 1, warp_eights: 4, stage_slabs: 16, on_warpgroups: false },
];
/// Two rings of this size fit on a multiprocessor of an H100, and one on that of any other GPU. A block on warpgroups
/// takes both.
const RING_BYTES: usize = 96 << 10;
/// The rows of a tiling that is not for prompts.
const BATCH_ROWS: usize = 32;
/// The most parts that the inputs are split into, and the fewest stages in each.
const MOST_PARTS: usize = 8;
const PART_STAGES: usize = 2;

/// The tilings that a GPU has for a format.
pub(super) fn tilings(stored: Dtype, limits: &Limits) -> impl Iterator<Item = Tiling> {
    let has_warpgroups = limits.warpgroups && limits.shared_bytes > 2 * RING_BYTES && stored != Dtype::F32;
    TILINGS.into_iter().filter(move |tiling| tiling.rows() == BATCH_ROWS || tiling.on_warpgroups == has_warpgroups)
}

impl Tiling {
    fn tiles(&self) -> usize {
        self.warps[0] * self.warp_tiles
    }

    fn rows(&self) -> usize {
        8 * self.warps[1] * self.warp_eights
    }

    fn stage_bytes(&self, stored: Dtype) -> usize {
        let weights = self.tiles() * TILE_OUTPUTS * stored.bytes() / operand_dtype(stored).bytes();
        (weights + self.rows()) * self.stage_slabs * SLAB_BYTES
    }

    fn stages(&self, stored: Dtype) -> usize {
        RING_BYTES * if self.on_warpgroups { 2 } else { 1 } / self.stage_bytes(stored)
    }

    pub(super) fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    /// The ring, and a barrier for each stage.
    pub(super) fn shared_bytes(&self, stored: Dtype) -> usize {
        self.stages(stored) * (self.stage_bytes(stored) + size_of::<u64>())
    }

    pub(super) fn grid(&self, rows: usize, parts: usize, pack: &Pack) -> [usize; 2] {
        [rows.div_ceil(self.rows()) * parts, pack.tiles.div_ceil(self.tiles())]
    }

    /// A narrow matrix fills the GPU better in parts of its inputs than in narrow blocks, which each read all the rows.
    pub(super) fn parts(&self, rows: usize, most: usize, pack: &Pack, limits: &Limits) -> usize {
        let blocks: usize = self.grid(rows, 1, pack).iter().product();
        let stages = pack.fragments * operand_dtype(pack.dtype).bytes() / pack.dtype.bytes() / self.stage_slabs;
        let most = if self.rows() == BATCH_ROWS { most.min(MOST_PARTS) } else { 1 };
        (limits.multiprocessors / blocks).min(stages / PART_STAGES).clamp(1, most)
    }

    /// Whether it gives most multiprocessors a block. One for prompts must also be over half full.
    pub(super) fn suits(&self, rows: usize, parts: usize, pack: &Pack, limits: &Limits) -> bool {
        let blocks: usize = self.grid(rows, parts, pack).iter().product();
        (2 * rows > self.rows() || self.rows() == BATCH_ROWS) && 10 * blocks >= 7 * limits.multiprocessors
    }

    pub(super) fn program(&self, stored: Dtype) -> Program {
        let mut constants: Vec<_> = ["ACROSS", "DOWN", "ALONG"].into_iter().zip(self.warps).collect();
        constants.extend([("WARP_TILES", self.warp_tiles), ("WARP_EIGHTS", self.warp_eights)]);
        constants.extend([("STAGE_SLABS", self.stage_slabs), ("STAGES", self.stages(stored))]);
        constants.extend(weight_constants(stored));
        let source = if self.on_warpgroups { source!("warpgroup_product.cu") } else { source!("tile_product.cu") };
        Program { source, constants }
    }
}
