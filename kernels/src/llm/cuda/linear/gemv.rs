//! The grid and the shared memory of the GEMV kernel.

use super::packing::{FRAGMENT_BYTES, PackedWeights, TILE_OUTPUTS, UNIT_FRAGMENTS};
use super::{AddNormArgument, Gemm, add_norm_constants, weight_constants};
use crate::llm::Dtype;
use crate::llm::cuda::{THREADS, WARPS};
use crate::runtime::cuda::{Build, Grid, Kernel, Limits, source};

/// The most tiles of a block. A larger matrix takes more blocks.
const MAX_TILES: usize = 16;
const TILE_SUMS_BYTES: usize = WARPS * TILE_OUTPUTS * size_of::<f32>();
const STAGE_BYTES: usize = WARPS * UNIT_FRAGMENTS * FRAGMENT_BYTES;
const MIN_STAGES: usize = 3;
/// The stages that are asked for at a time while another kernel runs. They just keep the memory busy.
const EARLY_STAGES: usize = 2;
/// Room for a barrier for each warp and stage.
const BARRIER_BYTES: usize = 512;
/// On an H100 this leaves room for a wide block.
const BLOCK_BYTES: usize = 100 << 10;
/// An add-and-norm of up to this many numbers leaves a warp the registers for a second unit of weights.
const NARROW_NORM: usize = 2048;

pub(super) type GemvKernel = Kernel<(Gemm, AddNormArgument, u32, u32)>;

pub(super) fn declare(build: &mut Build, stored: Dtype, norm_width: usize, limits: &Limits) -> GemvKernel {
    let held = if norm_width <= NARROW_NORM { 2 } else { 1 };
    let early = if limits.has_wgmma { EARLY_STAGES } else { MIN_STAGES };
    let mut constants = add_norm_constants(norm_width, THREADS);
    constants.extend(weight_constants(stored));
    constants.extend([("EARLY_STAGES", early), ("HELD", held), ("BARRIER_BYTES", BARRIER_BYTES)]);
    build.module(source!("gemv.cu"), &constants).kernel("gemv", THREADS, max_shared_bytes(limits))
}

/// The most dynamic shared memory of a block. The rest is for its static part.
fn max_shared_bytes(limits: &Limits) -> usize {
    limits.shared_bytes - 1024
}

/// Whether the GEMV takes these rows: there is one, and it fits in shared memory.
pub(crate) fn takes(rows: usize, row_bytes: usize, limits: &Limits) -> bool {
    rows == 1
        && row_bytes + MAX_TILES * TILE_SUMS_BYTES + BARRIER_BYTES + MIN_STAGES * STAGE_BYTES
            <= max_shared_bytes(limits)
}

pub(super) struct Launch {
    pub(super) grid: Grid,
    /// The most tiles of a block.
    pub(super) max_tiles: u32,
    /// Of a block's pipeline.
    pub(super) stages: u32,
}

/// Every multiprocessor gets a block, if only an idle one, so that none has room for two of the next kernel.
pub(super) fn plan(packed: &PackedWeights, row_bytes: usize, limits: &Limits) -> Launch {
    let blocks = packed.tiles.div_ceil(MAX_TILES).next_multiple_of(limits.multiprocessors);
    let tiles = packed.tiles.div_ceil(blocks);
    let ring_at = row_bytes + tiles * TILE_SUMS_BYTES + BARRIER_BYTES;
    let room = if limits.has_wgmma { BLOCK_BYTES.min(max_shared_bytes(limits)) } else { 0 };
    let stages = (room.saturating_sub(ring_at) / STAGE_BYTES).clamp(MIN_STAGES, BARRIER_BYTES / (8 * WARPS));
    let used = (tiles * packed.fragments * FRAGMENT_BYTES).div_ceil(STAGE_BYTES).min(stages);
    let grid = Grid { shared_bytes: Some(ring_at + used * STAGE_BYTES), ..[blocks, 1].into() };
    Launch { grid, max_tiles: tiles as u32, stages: stages as u32 }
}
