//! The number formats of weights and caches.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::error::{Error, Result};

/// A floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl Dtype {
    /// The size of one value.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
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
        }
    }

    /// Rounds `value` to the nearest, ties to even, and puts it at `index` of a little-endian array.
    #[inline(always)]
    pub fn write(self, array: &mut [u8], index: usize, value: f32) {
        match self {
            Self::F32 => array.as_chunks_mut().0[index] = value.to_le_bytes(),
            Self::F16 => array.as_chunks_mut().0[index] = f16::from_f32(value).to_le_bytes(),
            Self::Bf16 => array.as_chunks_mut().0[index] = bf16::from_f32(value).to_le_bytes(),
        }
    }
}

/// Unlike `f16::to_f32`, this has no branch, so loops over it vectorise.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
    let magnitude = f32::from_bits(u32::from(bits & 0x7fff) << 13) * REBIAS;
    let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits(magnitude.to_bits() | not_finite | u32::from(bits & 0x8000) << 16)
}

impl FromStr for Dtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            _ => Err(Error::Usage(format!("unknown dtype {text:?}; use f32, f16 or bf16"))),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_half_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (found, expected) = (widen_f16(bits), f16::from_bits(bits).to_f32());
            assert!(found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(), "{bits:#x}");
        }
    }
}
