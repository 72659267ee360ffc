//! The GEMM micro-kernel, which serves linear layers and both halves of attention.
//!
//! A lane is an output, and its terms are added one after another. So no sum's bits depend on its tile, its batch,
//! or the blocks of K in which it is taken.

use super::lanes::{LANES, Lanes, prefetch};
use crate::llm::Dtype;

/// The most rows in a tile.
pub(super) const TILE_ROWS: usize = 6;
/// The most panels in a tile.
pub(super) const TILE_PANELS: usize = 4;
/// The bytes of weights that a tile asks for before it needs them, in all its streams together.
const AHEAD: usize = 2048;

/// `[panels][depth][LANES]` values. A panel holds the weights of [`LANES`] outputs.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) dtype: Dtype,
    pub(super) count: usize,
    pub(super) depth: usize,
    /// The values from one panel to the next.
    pub(super) across: usize,
    /// The values from one input to the next.
    pub(super) down: usize,
}

impl<'a> Panels<'a> {
    /// Panels that lie one after another, and fill `bytes`.
    pub(super) fn packed(bytes: &'a [u8], dtype: Dtype, depth: usize) -> Self {
        let across = depth * LANES;
        Self { bytes, dtype, count: bytes.len() / dtype.bytes() / across, depth, across, down: LANES }
    }

    /// Some of the panels, at some of the inputs.
    pub(super) fn part(self, panels: std::ops::Range<usize>, inputs: std::ops::Range<usize>) -> Self {
        let start = (panels.start * self.across + inputs.start * self.down) * self.dtype.bytes();
        Self { bytes: &self.bytes[start..], count: panels.len(), depth: inputs.len(), ..self }
    }
}

/// `sums[row][output] += Σ x[row][input] · weights[input][output]`.
pub(super) struct Gemm<'a> {
    pub(super) rows: usize,
    /// Each with the numbers from one row to the next.
    pub(super) x: (&'a [f32], usize),
    pub(super) sums: (&'a mut [f32], usize),
    pub(super) weights: Panels<'a>,
}

impl Gemm<'_> {
    /// All that this calls is inlined, to be compiled for each instruction set and format.
    #[inline(always)]
    pub(super) fn run<L: Lanes>(self) {
        let Panels { bytes, dtype, count, depth, across, down } = self.weights;
        assert!(self.rows > 0 && count > 0 && depth > 0);
        assert!(((count - 1) * across + (depth - 1) * down + LANES) * dtype.bytes() <= bytes.len());
        assert!((self.rows - 1) * self.x.1 + depth <= self.x.0.len());
        assert!((self.rows - 1) * self.sums.1 + count * LANES <= self.sums.0.len());
        match dtype {
            Dtype::F32 => self.all_rows::<L>(Dtype::F32),
            Dtype::F16 => self.all_rows::<L>(Dtype::F16),
            Dtype::Bf16 => self.all_rows::<L>(Dtype::Bf16),
            Dtype::Int8 => self.all_rows::<L>(Dtype::Int8),
        }
    }

    /// The tiles are of nearly equal heights, since one of a row or two would leave the multipliers idle.
    #[inline(always)]
    fn all_rows<L: Lanes>(mut self, dtype: Dtype) {
        let mut row = 0;
        for tiles in (1..=self.rows.div_ceil(TILE_ROWS)).rev() {
            let rows = (self.rows - row).div_ceil(tiles);
            match rows {
                1 => self.all_panels::<L, 1>(dtype, row),
                2 => self.all_panels::<L, 2>(dtype, row),
                3 => self.all_panels::<L, 3>(dtype, row),
                4 => self.all_panels::<L, 4>(dtype, row),
                5 => self.all_panels::<L, 5>(dtype, row),
                _ => self.all_panels::<L, TILE_ROWS>(dtype, row),
            }
            row += rows;
        }
    }

    #[inline(always)]
    fn all_panels<L: Lanes, const ROWS: usize>(&mut self, dtype: Dtype, row: usize) {
        let mut panel = 0;
        if const { L::HAS_32_REGISTERS || ROWS == 1 } {
            panel = self.tiles::<L, ROWS, TILE_PANELS>(dtype, row, panel);
        }
        if const { L::HAS_32_REGISTERS || ROWS <= 3 } {
            panel = self.tiles::<L, ROWS, 2>(dtype, row, panel);
        }
        self.tiles::<L, ROWS, 1>(dtype, row, panel);
    }

    /// Does as many tiles as fit from the panel `first` on, and gives the next. A tile's panels lie far apart, so that
    /// each of its streams of weights runs on into the next tile.
    #[inline(always)]
    fn tiles<L: Lanes, const ROWS: usize, const PANELS: usize>(
        &mut self,
        dtype: Dtype,
        row: usize,
        first: usize,
    ) -> usize {
        let tiles = (self.weights.count - first) / PANELS;
        for panel in first..first + tiles {
            self.tile::<L, ROWS, PANELS>(dtype, row, panel, tiles);
        }
        first + tiles * PANELS
    }

    /// Does the tile that starts at a row and a panel, and has one of every `spacing` panels.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    fn tile<L: Lanes, const ROWS: usize, const PANELS: usize>(
        &mut self,
        dtype: Dtype,
        row: usize,
        panel: usize,
        spacing: usize,
    ) {
        let (Self { rows, x: (x, x_down), sums: (out, out_down), weights }, bytes) = (self, dtype.bytes());
        assert!(row + ROWS <= *rows && panel + (PANELS - 1) * spacing < weights.count);
        let x = |down: usize, input: usize| x.as_ptr().wrapping_add((row + down) * *x_down + input);
        let out = out.as_mut_ptr();
        let out = |down: usize, across: usize| {
            out.wrapping_add((row + down) * *out_down + (panel + across * spacing) * LANES)
        };
        let weight = |across: usize, input: usize| {
            weights
                .bytes
                .as_ptr()
                .wrapping_add(((panel + across * spacing) * weights.across + input * weights.down) * bytes)
        };
        // SAFETY: the tile lies within the rows and panels, whose last values `run` has found within their arrays.
        unsafe {
            let mut sums = [[L::splat(0.0); PANELS]; ROWS];
            for down in 0..ROWS {
                for across in 0..PANELS {
                    sums[down][across] = L::load(Dtype::F32, out(down, across).cast());
                }
            }
            for input in 0..weights.depth {
                let mut widened = [L::splat(0.0); PANELS];
                for across in 0..PANELS {
                    widened[across] = L::load(dtype, weight(across, input));
                    prefetch(weight(across, input).wrapping_add(AHEAD / PANELS));
                }
                for down in 0..ROWS {
                    let x = L::splat(*x(down, input));
                    for across in 0..PANELS {
                        sums[down][across] = sums[down][across].multiply_add(x, widened[across]);
                    }
                }
            }
            for down in 0..ROWS {
                for across in 0..PANELS {
                    out(down, across).cast::<[f32; LANES]>().write(sums[down][across].to_array());
                }
            }
        }
    }
}
