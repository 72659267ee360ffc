//! A linear layer: `f32` rows times a matrix of any format.

use std::ops::Range;

use super::Cores;
use super::columns::Columns;
use super::gemm::{Gemm, Panels, TILE_PANELS, TILE_ROWS};
use super::lanes::{LANES, Simd};

/// Many rows take this many inputs at a time, so that a tile's rows stay in L1.
const K_BLOCK: usize = 1024;
/// They take this many panels at a time, so that a block of K of them stays in L2.
const GROUP: usize = 8;

/// `out = (x · weightsᵀ) · scales + bias`.
pub(super) struct Linear<'a> {
    pub(super) x: &'a [f32],
    pub(super) weights: Panels<'a>,
    pub(super) scales: Option<&'a [f32]>,
    pub(super) bias: Option<&'a [f32]>,
}

impl Linear<'_> {
    pub(super) fn run(&self, cores: &Cores, out: &mut [f32]) {
        let outputs = out.len() / self.rows();
        let strips = Columns::split(out, outputs, strip_widths(self.weights.count, cores.threads()));
        cores.each(strips, self.x.len() * outputs, &|mut strip| {
            let (first, end) = (strip.range.start / LANES, strip.range.end.div_ceil(LANES));
            let group = if self.rereads() { GROUP } else { end - first };
            for start in (first..end).step_by(group) {
                let sums = self.sums(cores.simd, start..end.min(start + group));
                self.finish(&sums, start * LANES, &mut strip);
            }
        });
    }

    fn rows(&self) -> usize {
        self.x.len() / self.weights.depth
    }

    /// Whether a weight is read by more than one tile. If not, there is nothing to keep in the caches.
    fn rereads(&self) -> bool {
        self.rows() > TILE_ROWS
    }

    /// `[rows][panels][LANES]`.
    fn sums(&self, simd: Simd, panels: Range<usize>) -> Vec<f32> {
        let (rows, depth, width) = (self.rows(), self.weights.depth, panels.len() * LANES);
        let (mut sums, k_block) = (vec![0.0; rows * width], if self.rereads() { K_BLOCK } else { depth });
        for start in (0..depth).step_by(k_block) {
            let weights = self.weights.part(panels.clone(), start..depth.min(start + k_block));
            simd.gemm(Gemm { rows, x: (&self.x[start..], depth), sums: (&mut sums, width), weights });
        }
        sums
    }

    /// Puts the sums of the outputs from `first` on into their strip.
    fn finish(&self, sums: &[f32], first: usize, strip: &mut Columns<'_>) {
        let (width, offset) = (sums.len() / self.rows(), first - strip.range.start);
        let len = width.min(strip.range.end - first);
        for (row, sums) in sums.chunks(width).enumerate() {
            let out = &mut strip.row(row)[offset..][..len];
            out.copy_from_slice(&sums[..len]);
            if let Some(scales) = self.scales {
                out.iter_mut().zip(&scales[first..]).for_each(|(out, scale)| *out *= scale);
            }
            if let Some(bias) = self.bias {
                out.iter_mut().zip(&bias[first..]).for_each(|(out, bias)| *out += bias);
            }
        }
    }
}

/// The outputs in each job. Wide strips come first, to be read in long streams, and narrow ones last, so that the
/// threads end together.
fn strip_widths(mut panels: usize, threads: usize) -> impl Iterator<Item = usize> {
    std::iter::repeat_with(move || {
        let share = if threads == 1 { panels } else { panels / (2 * threads) };
        let strip = if share >= TILE_PANELS { share - share % TILE_PANELS } else { TILE_PANELS / 2 };
        panels = panels.saturating_sub(strip);
        strip * LANES
    })
}
