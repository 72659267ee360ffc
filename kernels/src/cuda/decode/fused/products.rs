//! The product kernels, and the launch of a product with its blend.

use super::launcher::{Launcher, start};
use super::packs::{UNIT_FRAGMENTS, Weights};
use super::steps::{Blend, Product};
use super::tilings::{Tiling, tilings};
use super::{Loader, THREADS, arguments, row_product};
use crate::cuda::compile::Program;
use crate::cuda::launch::{Kernel, address};
use crate::cuda::plan::Limits;
use crate::decode::Dtype;
use crate::error::Result;

pub(super) fn weight_constants(stored: Dtype) -> [(&'static str, usize); 2] {
    [("DTYPE", stored as usize), ("UNIT_FRAGMENTS", UNIT_FRAGMENTS)]
}

/// What `blend.cuh` needs for rows of up to `width` numbers. The widest leave no registers for a second block.
pub(super) fn blend_constants(width: usize) -> Vec<(&'static str, usize)> {
    let fours = width.div_ceil(4 * THREADS).max(1);
    vec![("THREADS", THREADS), ("FOURS", fours), ("BLOCKS", if fours <= 5 { 2 } else { 1 })]
}

/// The kernels for the matrices of one format.
pub(super) struct ProductKernels {
    row: Kernel,
    tiles: Vec<(Tiling, Kernel)>,
}

impl ProductKernels {
    pub(super) fn programs(stored: Dtype, blended: usize, limits: &Limits) -> Vec<Program> {
        let row = row_product::program(stored, blended, limits);
        [row].into_iter().chain(tilings(stored, limits).map(|tiling| tiling.program(stored))).collect()
    }

    pub(super) fn new(loader: &mut Loader, stored: Dtype, limits: &Limits) -> Result<Self> {
        let row = loader.next().kernel("multiply_row", THREADS, row_product::most_bytes(limits))?;
        let tiles = tilings(stored, limits).map(|tiling| {
            Ok((tiling, loader.next().kernel("multiply_tiles", tiling.threads(), tiling.shared_bytes(stored))?))
        });
        Ok(Self { row, tiles: tiles.collect::<Result<_>>()? })
    }
}

impl Launcher<'_> {
    /// The blend's rows come in `blend_parts` partial sums. It returns how many of those it leaves itself.
    pub(super) fn product(&self, product: &Product, weights: &Weights, blend_parts: usize) -> Result<usize> {
        let (rows, limits) = (if product.picked { self.shape.picks } else { self.shape.rows }, &self.fused.limits);
        let (pack, operand) = (&weights.pack, self.sink(product.operand, rows));
        let (kernels, blend) =
            (&self.fused.kernels.products[&pack.dtype], product.blend.map(|blend| self.blend(blend, blend_parts)));
        let argument = |parts: usize| arguments::Product {
            pack: pack.argument(),
            bias: weights.bias.as_ref().map_or(0, address),
            operand: operand.start,
            factors: product.factors.map(|factors| self.columns(factors)).unwrap_or_default(),
            out: self.sink(product.out, rows),
            activation: product.activation.into(),
            is_gated: product.is_gated.into(),
            rows: rows as u32,
            parts: parts as u32,
        };
        if row_product::is_lone(rows, operand.row_bytes as usize, limits) {
            let (grid, [most_tiles, turns]) = row_product::grid(pack, operand.row_bytes as usize, limits);
            let (argument, blend) = (argument(1), blend.unwrap_or_default());
            // SAFETY: as in `launch_all`.
            return unsafe { start!(self, kernels.row, grid, argument, blend, most_tiles, turns) }.map(|()| 1);
        }
        if let Some(blend) = blend {
            let kernel = if blend_parts > 1 { &self.fused.kernels.blend_parts } else { &self.fused.kernels.blend };
            // SAFETY: as in `launch_all`.
            unsafe { start!(self, kernel, [rows, 1], blend, operand) }?;
        }
        // The blend of a lone row adds up no parts.
        let most_parts = if product.may_split && rows > 1 { self.backend.plan.rows / rows } else { 1 };
        let parts = |tiling: &Tiling| tiling.parts(rows, most_parts, pack, limits);
        let largest = kernels.tiles.iter().find(|(tiling, _)| tiling.suits(rows, parts(tiling), pack, limits));
        let (tiling, kernel) = largest.unwrap_or(&kernels.tiles[kernels.tiles.len() - 1]);
        let (parts, argument) = (parts(tiling), argument(parts(tiling)));
        // SAFETY: as in `launch_all`, and the rows of all parts fit in the buffer.
        unsafe { start!(self, kernel, tiling.grid(rows, parts, pack), argument) }.map(|()| parts)
    }

    fn blend(&self, blend: Blend, parts: usize) -> arguments::Blend {
        arguments::Blend {
            x: self.source(blend.x),
            residual: blend.residual.map_or(0, |residual| self.address(residual)),
            kept: blend.kept.map_or(0, |kept| self.address(kept)),
            picks: if blend.picks { self.backend.tables().picks } else { 0 },
            inner: self.norm(blend.inner),
            outer: self.norm(blend.outer),
            scale: blend.scale,
            parts: parts as u32,
            rows: self.shape.rows as u32,
        }
    }
}
