//! The operations that treat each row alone, in loops that the compiler vectorises.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use multiversion::multiversion;

use super::lanes::LANES;
use crate::llm::Function;
use crate::llm::exponential::exp;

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
    // Left in sight, this ending makes the compiler split the loop above into narrow vectors.
    let mut chains = std::hint::black_box(chains);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            chains[lane] = join(chains[lane], chains[lane + half]);
        }
    }
    join(chains[0], tail)
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce([a, b], 0.0, |a, b| a * b, |a, b| a + b)
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(super) fn norm(x: &[f32], gain: &[f32], epsilon: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(gain.len()).zip(out.chunks_mut(gain.len())) {
        let scale = (dot(x, x) / gain.len() as f32 + epsilon).sqrt().recip();
        out.iter_mut().zip(x).zip(gain).for_each(|((out, x), gain)| *out = x * scale * gain);
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(super) fn add(x: &[f32], y: &[f32], scale: f32, out: &mut [f32]) {
    out.iter_mut().zip(x).zip(y).for_each(|((out, x), y)| *out = (x + y) * scale);
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(super) fn map(x: &[f32], function: Function, factor: Option<&[f32]>, out: &mut [f32]) {
    #[inline(always)]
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
    out.iter_mut().zip(factor.unwrap_or_default()).for_each(|(out, factor)| *out *= factor);
}
