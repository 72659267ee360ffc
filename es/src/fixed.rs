//! Fixed-point numbers, so that no float lies between a setting and the weights.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A non-negative number in units of 2⁻¹⁶. It is written as the shortest decimal that reads back the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Q16(pub u32);

impl Q16 {
    /// 1.0.
    pub const ONE: Self = Self(1 << 16);
}

impl TryFrom<f64> for Q16 {
    type Error = String;

    /// Scaling by a power of two and rounding are exact in IEEE 754, so every machine gets the same number.
    fn try_from(value: f64) -> Result<Self, String> {
        let units = (value * 65536.0).round();
        if !(0.0..=f64::from(u32::MAX)).contains(&units) || value < 0.0 {
            return Err(format!("{value} is not a number from 0 to 65535"));
        }
        if units == 0.0 && value > 0.0 {
            return Err(format!("{value} would round to 0; the smallest step is 0.00002"));
        }
        Ok(Self(units as u32))
    }
}

impl From<Q16> for f64 {
    fn from(value: Q16) -> f64 {
        let exact = f64::from(value.0) / 65536.0;
        [1.0, 1e1, 1e2, 1e3, 1e4, 1e5]
            .into_iter()
            .map(|scale| (exact * scale).round() / scale)
            .find(|&short| Q16::try_from(short) == Ok(value))
            .unwrap_or(exact)
    }
}

impl FromStr for Q16 {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().parse::<f64>().map_err(|_| format!("{text:?} is not a decimal number"))?.try_into()
    }
}

impl fmt::Display for Q16 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f64::from(*self).fmt(f)
    }
}

/// log2(`value`) in Q16, rounded down. `value` must not be 0.
pub const fn log2(value: u64) -> i64 {
    let whole = value.ilog2();
    let mut mantissa = (value as u128) << 62 >> whole; // Q62, from 1 up to 2
    let mut result = whole as i64;
    let mut bit = 0;
    while bit < 16 {
        mantissa = (mantissa * mantissa) >> 62;
        let carry = mantissa >> 63;
        result = 2 * result + carry as i64;
        mantissa >>= carry;
        bit += 1;
    }
    result
}

/// 2 to the power of a Q16 `exponent` within ±16, in Q16, rounded.
pub const fn exp2(exponent: i64) -> u64 {
    let mut result = 1u128 << 62;
    let mut root = 2u128 << 62;
    let mut bit = 16;
    while bit > 0 {
        bit -= 1;
        root = (root << 62).isqrt();
        if (exponent >> bit) & 1 == 1 {
            result = (result * root) >> 62;
        }
    }
    let shift = 46 - (exponent >> 16);
    ((result + (1 << (shift - 1))) >> shift) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_read_back_the_same() {
        for units in (0..200_000).chain([u32::MAX - 1, u32::MAX]) {
            assert_eq!(Q16(units).to_string().parse(), Ok(Q16(units)));
        }
        assert_eq!("1.2".parse::<Q16>().unwrap().to_string(), "1.2");
    }

    #[test]
    fn numbers_that_do_not_fit_are_refused() {
        for text in ["-1", "-0.000001", "1e-9", "nan", "inf", "70000", "1,2", ""] {
            assert!(text.parse::<Q16>().is_err(), "{text}");
        }
    }

    #[test]
    fn logarithms_and_powers_agree_with_floats() {
        for value in [1, 2, 3, 1000, 65_537, u64::MAX - (1 << 60)] {
            assert_eq!(log2(value), ((value as f64).log2() * 65536.0).floor() as i64);
        }
        for exponent in (-1_000_000..1_000_000).step_by(7919) {
            assert_eq!(exp2(exponent), (16.0 + exponent as f64 / 65536.0).exp2().round() as u64);
        }
    }
}
