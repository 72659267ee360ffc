//! The operations that treat each row alone, in loops that the compiler vectorises.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::lanes::LANES;
use crate::decode::Function;

/// `eˣ` to 3 parts in 10⁷, for `x` up to 88. Unlike the C library's, it has no branch.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // The first part has so few bits that its products with those integers are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let held = x.clamp(-87.0, 88.0);
    let rounded = held * LOG2_E + ROUNDER;
    let r = held - (rounded - ROUNDER) * LN_2[0] - (rounded - ROUNDER) * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    if x < -87.0 { 0.0 } else { series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23) }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// Folds `term(a[i], b[i])` with `join`, in [`LANES`] independent chains that begin at `start`.
#[inline(always)]
pub(super) fn reduce(
    [a, b]: [&[f32]; 2],
    start: f32,
    term: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut chains = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for ((chain, &a), &b) in chains.iter_mut().zip(a).zip(b) {
            *chain = join(*chain, term(a, b));
        }
    }
    let tail = a_tail.iter().zip(b_tail).fold(start, |all, (&a, &b)| join(all, term(a, b)));
    chains.into_iter().fold(tail, join)
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce([a, b], 0.0, |a, b| a * b, |a, b| a + b)
}

pub(super) fn norm(x: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(gain.len()).zip(out.chunks_mut(gain.len())) {
        let scale = (dot(x, x) / gain.len() as f32 + epsilon).sqrt().recip();
        out.iter_mut().zip(x).zip(gain).for_each(|((out, x), gain)| *out = x * scale * gain);
    }
}

pub(super) fn map(x: &[f32], function: Function, times: Option<&[f32]>, out: &mut [f32]) {
    fn apply(x: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32) {
        out.iter_mut().zip(x).for_each(|(out, &x)| *out = function(x));
    }
    const ROOT_8_OVER_PI: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    match function {
        Function::Silu => apply(x, out, |x| x * sigmoid(x)),
        Function::Gelu => apply(x, out, |x| 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2))),
        Function::GeluTanh => apply(x, out, |x| x * sigmoid(ROOT_8_OVER_PI * (x + 0.044715 * x * x * x))),
        Function::Sigmoid => apply(x, out, sigmoid),
        Function::Clamp(limit) => apply(x, out, |x| x.clamp(-limit, limit)),
        Function::SoftCap(cap) => apply(x, out, |x| cap * (x / cap).tanh()),
        Function::Scale(factor) => apply(x, out, |x| x * factor),
    }
    out.iter_mut().zip(times.unwrap_or_default()).for_each(|(out, times)| *out *= times);
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_keeps_its_bound() {
        for x in (-87_000..88_000).map(|x| x as f32 / 1000.0) {
            assert!((f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert!(super::exp(f32::NEG_INFINITY) == 0.0 && super::exp(f32::NAN).is_nan());
    }
}
