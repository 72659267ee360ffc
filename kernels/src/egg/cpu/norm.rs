//! The L1 norm before each part of a layer and before the head.

use super::simd::{Block, Isa, Lanes, Sides, each};

/// The norm of one width.
pub struct Norm {
    /// The Q16 scale for each sum of magnitudes, since vectors cannot divide integers.
    scales: Vec<i32>,
}

impl Norm {
    pub fn new(hidden: usize) -> Self {
        let hidden = hidden as i32;
        Self { scales: (0..=128 * hidden).map(|total| (hidden << 16) / total.max(hidden)).collect() }
    }

    /// Sets the start of `out` to `x` over its mean magnitude, times `gains`.
    pub fn run<I: Isa>(&self, x: &[Block<I::V>], gains: &[Block<I::V>], out: &mut [Sides<I::Quad>]) {
        I::enter(
            #[inline(always)]
            || {
                let mut totals = [I::V::splat(0); 2];
                for x in x {
                    totals = each!(side < 2 => {
                        let [a, b, c, d] = x[side];
                        totals[side].add(a.abs().add(b.abs()).add(c.abs().add(d.abs())))
                    });
                }
                let scales = each!(side < 2 => I::V::from_fn(|lane| self.scales[totals[side].lanes()[lane] as usize]));
                for ((out, x), gains) in out.iter_mut().zip(x).zip(gains) {
                    // A scale is at most 2¹⁶, so the product is within 2³⁰.
                    *out = each!(side < 2 => I::pack(each!(i < 4 => {
                        let scaled = x[side][i].mul_short(gains[side][i].short()).mul(scales[side]);
                        scaled.add(I::V::splat(32768)).shr(16)
                    })));
                }
            },
        );
    }
}
