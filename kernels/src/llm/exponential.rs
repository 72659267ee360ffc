//! An exponential that loops vectorise over.

use std::f32::consts::LOG2_E;

use super::dtype::ROUNDER;

/// `eˣ` to 3 parts in 10⁷, for `x` up to 88. Unlike the C library's, it has no branch.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // The first part has so few bits that its linear_layers with the rounded integers are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    let held = x.clamp(-87.0, 88.0);
    let rounded = held * LOG2_E + ROUNDER;
    let r = held - (rounded - ROUNDER) * LN_2[0] - (rounded - ROUNDER) * LN_2[1];
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    if x < -87.0 { 0.0 } else { series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23) }
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_keeps_its_bound() {
        for x in (-87_000..88_000).map(|x| x as f32 / 1000.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert!(exp(0.0) == 1.0 && exp(f32::NEG_INFINITY) == 0.0 && exp(f32::NAN).is_nan());
    }
}
