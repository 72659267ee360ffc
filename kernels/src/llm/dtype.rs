//! The number formats of weights and caches.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A number format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// A signed byte, for matrices alone. It stands for itself times its row's scale, which is kept apart.
    Int8,
}

impl Dtype {
    /// The size of one value.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Int8 => 1,
        }
    }

    /// The value at `index` of a little-endian array.
    #[inline(always)]
    pub fn read(self, array: &[u8], index: usize) -> f32 {
        let bits = || u16::from_le_bytes(array.as_chunks().0[index]);
        match self {
            Self::F32 => f32::from_le_bytes(array.as_chunks().0[index]),
            Self::F16 => widen_f16(bits()),
            Self::Bf16 => f32::from_bits(u32::from(bits()) << 16),
            Self::Int8 => f32::from(array[index] as i8),
        }
    }

    /// Rounds `value` to the nearest, ties to even, and puts it at `index` of a little-endian array.
    #[inline(always)]
    pub fn write(self, array: &mut [u8], index: usize, value: f32) {
        match self {
            Self::F32 => array.as_chunks_mut().0[index] = value.to_le_bytes(),
            Self::F16 => array.as_chunks_mut().0[index] = narrow_f16(value).to_le_bytes(),
            Self::Bf16 => array.as_chunks_mut().0[index] = narrow_bf16(value).to_le_bytes(),
            Self::Int8 => array[index] = (value.clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8,
        }
    }

    /// The sum of the squares of an array's values, whose bits depend on nothing else.
    pub fn sum_of_squares(self, array: &[u8]) -> f64 {
        let mut numbers = vec![0.0; (array.len() / self.bytes()).next_multiple_of(8)];
        self.read_all(array, &mut numbers);
        let mut sums = [0.0; 8];
        for eight in numbers.as_chunks::<8>().0 {
            for (sum, &number) in sums.iter_mut().zip(eight) {
                *sum += f64::from(number) * f64::from(number);
            }
        }
        sums.iter().sum()
    }

    /// Reads as many values as fit in `numbers`.
    #[inline(always)]
    pub(crate) fn read_all(self, array: &[u8], numbers: &mut [f32]) {
        #[inline(always)]
        fn each<const BYTES: usize>(dtype: Dtype, array: &[u8], numbers: &mut [f32]) {
            for (bytes, number) in array.as_chunks::<BYTES>().0.iter().zip(numbers) {
                *number = dtype.read(bytes, 0);
            }
        }
        match self {
            Self::F32 => each::<4>(Self::F32, array, numbers),
            Self::F16 => each::<2>(Self::F16, array, numbers),
            Self::Bf16 => each::<2>(Self::Bf16, array, numbers),
            Self::Int8 => each::<1>(Self::Int8, array, numbers),
        }
    }

    /// Writes as many of `numbers` as fit in `array`.
    #[inline(always)]
    pub(crate) fn write_all(self, array: &mut [u8], numbers: impl Iterator<Item = f32>) {
        #[inline(always)]
        fn each<const BYTES: usize>(dtype: Dtype, array: &mut [u8], numbers: impl Iterator<Item = f32>) {
            for (bytes, number) in array.as_chunks_mut::<BYTES>().0.iter_mut().zip(numbers) {
                dtype.write(bytes, 0, number);
            }
        }
        match self {
            Self::F32 => each::<4>(Self::F32, array, numbers),
            Self::F16 => each::<2>(Self::F16, array, numbers),
            Self::Bf16 => each::<2>(Self::Bf16, array, numbers),
            Self::Int8 => each::<1>(Self::Int8, array, numbers),
        }
    }
}

/// Adding this to a small number leaves the nearest integer in the low bits.
pub(super) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// Unlike those of the `half` crate, this conversion and the next two have no branch, so loops over them vectorise.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let magnitude = f32::from_bits(u32::from(bits & 0x7fff) << 13) * REBIAS;
    let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits(magnitude.to_bits() | not_finite | u32::from(bits & 0x8000) << 16)
}

#[inline(always)]
fn narrow_f16(value: f32) -> u16 {
    const LEAST_NORMAL: u32 = (127 - 14) << 23;
    let bits = value.abs().to_bits();
    // The last bit of 0.5 is worth the least subnormal half.
    let subnormal = (value.abs() + 0.5).to_bits() & 0x7ff;
    let normal = (bits + 0xfff + (bits >> 13 & 1)).wrapping_sub(112 << 23) >> 13;
    let magnitude = if bits < LEAST_NORMAL { subnormal } else { normal.min(0x7c00) };
    (if value.is_nan() { 0x7e00 } else { magnitude } | value.to_bits() >> 16 & 0x8000) as u16
}

#[inline(always)]
fn narrow_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (if value.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) } >> 16) as u16
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            "int8" => Ok(Self::Int8),
            _ => Err(Error::Usage(format!("unknown dtype {text:?}; use f32, f16, bf16 or int8"))),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
        })
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn every_half_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (found, expected) = (widen_f16(bits), f16::from_bits(bits).to_f32());
            assert!(found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(), "{bits:#x}");
        }
    }

    /// Every sign, exponent and kept mantissa, with the dropped bits at a tie and on each side of one.
    #[test]
    fn narrowing_rounds_to_the_nearest_even() {
        for bits in (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| high << 12 | low)) {
            let (value, half, brain) = (f32::from_bits(bits), narrow_f16, narrow_bf16);
            if value.is_nan() {
                assert!(f16::from_bits(half(value)).is_nan() && bf16::from_bits(brain(value)).is_nan(), "{bits:#x}");
            } else {
                assert_eq!(
                    [half(value), brain(value)],
                    [f16::from_f32(value).to_bits(), bf16::from_f32(value).to_bits()]
                );
            }
        }
    }
}
