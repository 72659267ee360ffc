//! The product kernels, and which of them suits a matrix and a number of rows.

use super::launcher::{Grid, Launcher, start};
use super::packs::{FRAGMENT_BYTES, Pack, SLAB_BYTES, TILE_OUTPUTS, UNIT_FRAGMENTS, Weights, operand_dtype};
use super::steps::{Blend, Product};
use super::{Loader, THREADS, WARPS, arguments, source};
use crate::cuda::compile::Program;
use crate::cuda::launch::{Kernel, address};
use crate::cuda::plan::Limits;
use crate::decode::Dtype;
use crate::error::Result;

/// The most tiles of a block of `multiply_row`. A larger matrix takes more blocks.
const ROW_TILES: usize = 16;
/// Beyond what fits in its shared memory, a block asks L2 for this much of its weights before it waits.
const AHEAD_BYTES: usize = 96 << 10;
const TURN_BYTES: usize = WARPS * UNIT_FRAGMENTS * FRAGMENT_BYTES;

/// The shape of a block of `multiply_tiles`, as `tiles.cuh` names its parts.
#[derive(Clone, Copy)]
struct Tiling {
    /// Across the outputs, down the rows and along the inputs.
    warps: [usize; 3],
    warp_tiles: usize,
    warp_eights: usize,
    stage_slabs: usize,
    on_warpgroups: bool,
}

/// From the largest to the smallest. The first two are for prompts, and the others read weights as fast as they come.
const TILINGS: [Tiling; 5] = [
    Tiling { warps: [8, 1, 1], warp_tiles: 1, warp_eights: 32, stage_slabs: 4, on_warpgroups: true },
    Tiling { warps: [2, 2, 1], warp_tiles: 4, warp_eights: 8, stage_slabs: 4, on_warpgroups: false },
    Tiling { warps: [2, 1, 4], warp_tiles: 2, warp_eights: 4, stage_slabs: 8, on_warpgroups: false },
    Tiling { warps: [2, 1, 4], warp_tiles: 1, warp_eights: 4, stage_slabs: 8, on_warpgroups: false },
    Tiling { warps: [1, 1, 8], warp_tiles: 1, warp_eights: 4, stage_slabs: 16, on_warpgroups: false },
];
/// Two rings of this size fit on a multiprocessor of an H100, and one on that of any other GPU. A block on warpgroups
/// takes both.
const RING_BYTES: usize = 96 << 10;

/// The tilings that a GPU has for a format.
fn tilings(stored: Dtype, limits: &Limits) -> impl Iterator<Item = Tiling> {
    let has_warpgroups = limits.warpgroups && limits.shared_bytes >= 2 * RING_BYTES && stored != Dtype::F32;
    TILINGS.into_iter().filter(move |tiling| has_warpgroups || !tiling.on_warpgroups)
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

    fn grid(&self, rows: usize, pack: &Pack) -> [usize; 2] {
        [rows.div_ceil(self.rows()), pack.tiles.div_ceil(self.tiles())]
    }

    fn program(&self, stored: Dtype) -> Program {
        let mut constants: Vec<_> = ["ACROSS", "DOWN", "ALONG"].into_iter().zip(self.warps).collect();
        constants.extend([("WARP_TILES", self.warp_tiles), ("WARP_EIGHTS", self.warp_eights)]);
        constants.extend([("STAGE_SLABS", self.stage_slabs), ("STAGES", self.stages(stored))]);
        constants.extend(weight_constants(stored));
        let source = if self.on_warpgroups { source!("warpgroup_product.cu") } else { source!("tile_product.cu") };
        Program { source, constants }
    }
}

fn weight_constants(stored: Dtype) -> [(&'static str, usize); 3] {
    [("DTYPE", stored as usize), ("UNIT_FRAGMENTS", UNIT_FRAGMENTS), ("AHEAD_BYTES", AHEAD_BYTES)]
}

/// What `blend.cuh` needs for rows of up to `width` numbers. The widest leave no registers for a second block.
pub(super) fn blend_constants(width: usize) -> Vec<(&'static str, usize)> {
    let fours = width.div_ceil(4 * THREADS).max(1);
    vec![("THREADS", THREADS), ("FOURS", fours), ("BLOCKS", if fours <= 5 { 2 } else { 1 })]
}

/// The ring leaves room for a row, and on an H100 for the next kernel's block as well.
fn ring_turns(limits: &Limits) -> usize {
    if limits.shared_bytes >= 160 << 10 { 5 } else { 3 }
}

/// The kernels for the matrices of one format.
pub(super) struct ProductKernels {
    row: Kernel,
    tiles: Vec<(Tiling, Kernel)>,
}

impl ProductKernels {
    pub(super) fn programs(stored: Dtype, blended: usize, limits: &Limits) -> Vec<Program> {
        let mut constants = blend_constants(blended);
        constants.extend(weight_constants(stored).into_iter().chain([("RING_TURNS", ring_turns(limits))]));
        let row = Program { source: source!("row_product.cu"), constants };
        [row].into_iter().chain(tilings(stored, limits).map(|tiling| tiling.program(stored))).collect()
    }

    pub(super) fn new(loader: &mut Loader, stored: Dtype, limits: &Limits) -> Result<Self> {
        let row = loader.next().kernel("multiply_row", THREADS, most_row_bytes(limits))?;
        let tiles = tilings(stored, limits).map(|tiling| {
            let threads = 32 * tiling.warps.iter().product::<usize>();
            let bytes = tiling.stages(stored) * tiling.stage_bytes(stored);
            Ok((tiling, loader.next().kernel("multiply_tiles", threads, bytes)?))
        });
        Ok(Self { row, tiles: tiles.collect::<Result<_>>()? })
    }

    /// The largest tiling that gives most multiprocessors a block. One for prompts must also be over half full.
    fn choose(&self, rows: usize, pack: &Pack, limits: &Limits) -> &(Tiling, Kernel) {
        let smallest = &self.tiles[self.tiles.len() - 1];
        let suits = |(tiling, _): &&(Tiling, Kernel)| {
            let blocks: usize = tiling.grid(rows, pack).iter().product();
            (2 * rows > tiling.rows() || tiling.rows() == smallest.0.rows())
                && 10 * blocks >= 7 * limits.multiprocessors
        };
        self.tiles.iter().find(suits).unwrap_or(smallest)
    }
}

/// The dynamic shared memory that `multiply_row` may have. The rest is for its static part.
fn most_row_bytes(limits: &Limits) -> usize {
    limits.shared_bytes - 1024
}

impl Launcher<'_> {
    pub(super) fn product(&self, product: &Product, Weights { pack, bias }: &Weights) -> Result<()> {
        let (rows, limits) = (if product.picked { self.shape.picks } else { self.shape.rows }, &self.fused.limits);
        let (kernels, operand) = (&self.fused.kernels.products[&pack.dtype], self.sink(product.operand));
        let blend = product.blend.map(|blend| self.blend(blend));
        let argument = arguments::Product {
            pack: pack.argument(),
            bias: bias.as_ref().map_or(0, address),
            operand: operand.start,
            factors: product.factors.map(|factors| self.columns(factors)).unwrap_or_default(),
            out: self.sink(product.out),
            activation: product.activation.into(),
            is_gated: product.is_gated.into(),
            rows: rows as u32,
        };
        if rows == 1
            && let Some((grid, most_tiles)) = row_grid(pack, operand.row_bytes as usize, limits)
        {
            // SAFETY: as in `launch_all`.
            return unsafe { start!(self, kernels.row, grid, argument, blend.unwrap_or_default(), most_tiles) };
        }
        if let Some(blend) = blend {
            // SAFETY: as in `launch_all`.
            unsafe { start!(self, self.fused.kernels.blend, [rows, 1], blend, operand) }?;
        }
        let (tiling, kernel) = kernels.choose(rows, pack, limits);
        // SAFETY: as in `launch_all`.
        unsafe { start!(self, kernel, tiling.grid(rows, pack), argument) }
    }

    fn blend(&self, blend: Blend) -> arguments::Blend {
        arguments::Blend {
            x: self.source(blend.x),
            residual: blend.residual.map_or(0, |residual| self.address(residual)),
            kept: blend.kept.map_or(0, |kept| self.address(kept)),
            picks: if blend.picks { self.backend.tables().picks } else { 0 },
            inner: self.norm(blend.inner),
            outer: self.norm(blend.outer),
            scale: blend.scale,
        }
    }
}

/// The grid of `multiply_row` and the most tiles of a block, unless the row is too long for shared memory.
fn row_grid(pack: &Pack, row_bytes: usize, limits: &Limits) -> Option<(Grid, u32)> {
    let blocks = pack.tiles.div_ceil(ROW_TILES).next_multiple_of(limits.multiprocessors).min(pack.tiles);
    let tiles = pack.tiles.div_ceil(blocks);
    let turns = (tiles * pack.fragments * FRAGMENT_BYTES).div_ceil(TURN_BYTES).min(ring_turns(limits));
    let bytes = row_bytes + tiles * WARPS * TILE_OUTPUTS * size_of::<f32>() + turns * TURN_BYTES;
    (bytes <= most_row_bytes(limits)).then_some((Grid([blocks, 1], Some(bytes)), tiles as u32))
}
