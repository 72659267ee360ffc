//! The grid and the shared memory of `multiply_row`.

use super::launcher::Grid;
use super::packs::{FRAGMENT_BYTES, Pack, TILE_OUTPUTS, UNIT_FRAGMENTS};
use super::products::{blend_constants, weight_constants};
use super::{WARPS, source};
use crate::cuda::compile::Program;
use crate::cuda::plan::Limits;
use crate::decode::Dtype;

/// The most tiles of a block. A larger matrix takes more blocks.
const ROW_TILES: usize = 16;
const TILE_SUMS_BYTES: usize = WARPS * TILE_OUTPUTS * size_of::<f32>();
const TURN_BYTES: usize = WARPS * UNIT_FRAGMENTS * FRAGMENT_BYTES;
const LEAST_TURNS: usize = 3;
/// The turns that are asked for at a time while another kernel runs. They just keep the memory busy.
const OPEN_TURNS: usize = 2;
/// Room for a barrier for each warp and turn.
const BARRIER_BYTES: usize = 512;
/// On an H100 this leaves room for a wide block.
const BLOCK_BYTES: usize = 100 << 10;
/// A blend of up to this many numbers leaves a warp the registers for a second unit of weights.
const NARROW_BLEND: usize = 2048;

pub(super) fn program(stored: Dtype, blended: usize, limits: &Limits) -> Program {
    let held = if blended <= NARROW_BLEND { 2 } else { 1 };
    let open = if limits.warpgroups { OPEN_TURNS } else { LEAST_TURNS };
    let mut constants = blend_constants(blended);
    constants.extend(weight_constants(stored));
    constants.extend([("OPEN_TURNS", open), ("HELD", held), ("BARRIER_BYTES", BARRIER_BYTES)]);
    Program { source: source!("row_product.cu"), constants }
}

/// The most dynamic shared memory of a block. The rest is for its static part.
pub(super) fn most_bytes(limits: &Limits) -> usize {
    limits.shared_bytes - 1024
}

/// Whether `multiply_row` takes these rows: there is one, and it fits in shared memory.
pub(super) fn is_lone(rows: usize, row_bytes: usize, limits: &Limits) -> bool {
    rows == 1
        && row_bytes + ROW_TILES * TILE_SUMS_BYTES + BARRIER_BYTES + LEAST_TURNS * TURN_BYTES <= most_bytes(limits)
}

/// The grid, the most tiles of a block, and the turns of its ring. Every multiprocessor gets a block, if only an idle
/// one, so that none has room for two of the next kernel.
pub(super) fn grid(pack: &Pack, row_bytes: usize, limits: &Limits) -> (Grid, [u32; 2]) {
    let blocks = pack.tiles.div_ceil(ROW_TILES).next_multiple_of(limits.multiprocessors);
    let tiles = pack.tiles.div_ceil(blocks);
    let ring_at = row_bytes + tiles * TILE_SUMS_BYTES + BARRIER_BYTES;
    let room = if limits.warpgroups { BLOCK_BYTES.min(most_bytes(limits)) } else { 0 };
    let turns = (room.saturating_sub(ring_at) / TURN_BYTES).clamp(LEAST_TURNS, BARRIER_BYTES / (8 * WARPS));
    let used = (tiles * pack.fragments * FRAGMENT_BYTES).div_ceil(TURN_BYTES).min(turns);
    (Grid([blocks, 1], Some(ring_at + used * TURN_BYTES)), [tiles as u32, turns as u32])
}
