//! The tilings of the `mma.sync` GEMM, and which of them suits a matrix and a number of rows.

use super::packing::{K_STEP_BYTES, PackedWeights, TILE_OUTPUTS, operand_dtype};
use super::{Gemm, weight_constants};
use crate::llm::Dtype;
use crate::runtime::cuda::{Build, Kernel, Limits, source};

/// The shape of a block, as `gemm_tile.cuh` names its parts.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// Along N (the outputs), M (the rows) and K (the inputs).
    warps: [usize; 3],
    warp_tiles: usize,
    warp_eights: usize,
    stage_k_steps: usize,
}

/// For prefill and large batches. It does not split K, so it is batch-invariant.
pub(super) const LARGE: Tiling = Tiling { warps: [2, 2, 1], warp_tiles: 4, warp_eights: 8, stage_k_steps: 4 };
/// For small batches, from the largest to the smallest. They read weights as fast as those come.
pub(super) const SMALL: [Tiling; 3] = [
    Tiling { warps: [2, 1, 4], warp_tiles: 2, warp_eights: 4, stage_k_steps: 8 },
    Tiling { warps: [2, 1, 4], warp_tiles: 1, warp_eights: 4, stage_k_steps: 8 },
    Tiling { warps: [1, 1, 8], warp_tiles: 1, warp_eights: 4, stage_k_steps: 16 },
];
/// Two pipelines of this size fit on a multiprocessor of an H100, and one on that of any other GPU.
const PIPELINE_BYTES: usize = 96 << 10;
/// The most splits of K, and the fewest stages in each.
const MAX_K_SPLITS: usize = 8;
const MIN_SPLIT_STAGES: usize = 2;

impl Tiling {
    fn tiles(&self) -> usize {
        self.warps[0] * self.warp_tiles
    }

    fn rows(&self) -> usize {
        8 * self.warps[1] * self.warp_eights
    }

    fn stage_bytes(&self, stored: Dtype) -> usize {
        let weights = self.tiles() * TILE_OUTPUTS * stored.bytes() / operand_dtype(stored).bytes();
        (weights + self.rows()) * self.stage_k_steps * K_STEP_BYTES
    }

    fn stages(&self, stored: Dtype) -> usize {
        PIPELINE_BYTES / self.stage_bytes(stored)
    }

    pub(super) fn threads(&self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    /// The stages, and a barrier for each stage.
    pub(super) fn shared_bytes(&self, stored: Dtype) -> usize {
        self.stages(stored) * (self.stage_bytes(stored) + size_of::<u64>())
    }

    pub(super) fn grid(&self, rows: usize, k_splits: usize, packed: &PackedWeights) -> [usize; 2] {
        [rows.div_ceil(self.rows()) * k_splits, packed.tiles.div_ceil(self.tiles())]
    }

    /// A narrow matrix fills the GPU better by split-K than in narrow blocks, which each read all the rows.
    pub(super) fn k_splits(&self, rows: usize, most: usize, packed: &PackedWeights, limits: &Limits) -> usize {
        let blocks: usize = self.grid(rows, 1, packed).iter().product();
        let stages = packed.fragments * operand_dtype(packed.dtype).bytes() / packed.dtype.bytes() / self.stage_k_steps;
        (limits.multiprocessors / blocks).min(stages / MIN_SPLIT_STAGES).clamp(1, most.min(MAX_K_SPLITS))
    }

    pub(super) fn declare(&self, build: &mut Build, stored: Dtype) -> Kernel<(Gemm,)> {
        let mut constants: Vec<_> = ["WARPS_N", "WARPS_M", "WARPS_K"].into_iter().zip(self.warps).collect();
        constants.extend([("WARP_TILES", self.warp_tiles), ("WARP_EIGHTS", self.warp_eights)]);
        constants.extend([("STAGE_K_STEPS", self.stage_k_steps), ("STAGES", self.stages(stored))]);
        constants.extend(weight_constants(stored));
        build.module(source!("gemm_mma.cu"), &constants).kernel("gemm_mma", self.threads(), self.shared_bytes(stored))
    }
}
