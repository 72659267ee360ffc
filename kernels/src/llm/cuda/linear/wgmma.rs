//! The tiles of the persistent Hopper GEMM, and its launch.

use super::packing::{FRAGMENT_BYTES, K_STEP_BYTES, PackedWeights, TILE_OUTPUTS, operand_dtype};
use super::{Gemm, weight_constants};
use crate::error::Result;
use crate::llm::Dtype;
use crate::llm::cuda::launcher::Launcher;
use crate::runtime::cuda::{Build, Kernel, Limits, TensorMap, launch, source};

const STAGE_K_STEPS: usize = 4;
/// The bytes of an eight of rows in a stage.
const EIGHT_BYTES: usize = 8 * STAGE_K_STEPS * K_STEP_BYTES;
const MAX_STAGES: usize = 8;
/// A stage's two mbarriers.
const BARRIER_BYTES: usize = 16;

/// A block's tile.
#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    outputs: usize,
    /// Its speed in percent, as measured on Hopper for GEMMs of many waves. Smaller tiles wait for shared memory.
    efficiency: usize,
}

const TILES: [Tile; 3] = [
    Tile { rows: 256, outputs: 128, efficiency: 100 },
    Tile { rows: 128, outputs: 192, efficiency: 98 },
    Tile { rows: 128, outputs: 128, efficiency: 88 },
];

/// The bytes of 16 outputs' weights in a stage.
fn tile_bytes(stored: Dtype) -> usize {
    STAGE_K_STEPS * FRAGMENT_BYTES * stored.bytes() / operand_dtype(stored).bytes()
}

impl Tile {
    fn count(&self, rows: usize, packed: &PackedWeights) -> usize {
        rows.div_ceil(self.rows) * packed.tiles.div_ceil(self.outputs / TILE_OUTPUTS)
    }

    /// In proportion to the time that the busiest multiprocessor takes.
    fn cost(&self, gemm: &Gemm, packed: &PackedWeights, limits: &Limits) -> usize {
        let waves = self.count(gemm.rows as usize, packed).div_ceil(limits.multiprocessors);
        // A third consumer warpgroup keeps the tensor cores busier during the long gated epilogue.
        let efficiency = self.efficiency + if gemm.is_gated != 0 && self.outputs > 128 { 5 } else { 0 };
        waves * self.rows * self.outputs * 100 / efficiency
    }

    fn declare(&self, build: &mut Build, stored: Dtype, limits: &Limits) -> Kernel<(Gemm, TensorMap, TensorMap)> {
        let warps = self.outputs / TILE_OUTPUTS;
        let stage_bytes = warps * tile_bytes(stored) + self.rows / 8 * EIGHT_BYTES + BARRIER_BYTES;
        // A byte for each output of each row, each row's projection, and their mbarriers.
        let noise_bytes = self.rows * (self.outputs + size_of::<f32>()) + BARRIER_BYTES;
        let stages = ((limits.shared_bytes - noise_bytes) / stage_bytes).min(MAX_STAGES);
        let mut constants = vec![("BLOCK_M", self.rows), ("BLOCK_N", self.outputs), ("STAGES", stages)];
        constants.extend(weight_constants(stored));
        let module = build.module(source!("gemm_wgmma.cu"), &constants);
        module.kernel("gemm_wgmma", 32 * warps + 128, stages * stage_bytes + noise_bytes)
    }
}

pub(super) struct WgmmaKernels([(Tile, Kernel<(Gemm, TensorMap, TensorMap)>); TILES.len()]);

impl WgmmaKernels {
    /// There are none for `f32`, or for a GPU that is not Hopper.
    pub(super) fn declare(build: &mut Build, stored: Dtype, limits: &Limits) -> Option<Self> {
        let is_possible = limits.has_wgmma && limits.shared_bytes >= 192 << 10 && stored != Dtype::F32;
        is_possible.then(|| Self(TILES.map(|tile| (tile, tile.declare(build, stored, limits)))))
    }

    /// The tiles that a GEMM has at the smallest size.
    pub(super) fn most_tiles(rows: usize, packed: &PackedWeights) -> usize {
        TILES[TILES.len() - 1].count(rows, packed)
    }

    /// The GEMM's epilogue must be one of the two that `gemm_wgmma.cu` has.
    pub(super) fn launch(
        &self,
        launcher: &Launcher<'_>,
        gemm: Gemm,
        packed: &PackedWeights,
        row_bytes: usize,
    ) -> Result<()> {
        let rows = gemm.rows as usize;
        let cheapest = self.0.iter().min_by_key(|(tile, _)| tile.cost(&gemm, packed, launcher.limits));
        let (tile, kernel) = cheapest.expect("there are tiles");
        let weights_box = [tile_bytes(packed.dtype), tile.outputs / TILE_OUTPUTS];
        let weights = TensorMap::new(packed.start(), [packed.fragments * FRAGMENT_BYTES, packed.tiles], weights_box)?;
        let operand = TensorMap::new(gemm.operand, [8 * row_bytes, rows.div_ceil(8)], [EIGHT_BYTES, tile.rows / 8])?;
        let blocks = tile.count(rows, packed).min(launcher.limits.multiprocessors);
        // SAFETY: see `Launcher`.
        unsafe { launch!(launcher, kernel, [blocks, 1], gemm, weights, operand) }
    }
}
