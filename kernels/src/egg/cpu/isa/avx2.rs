//! 256-bit vectors, with and without VNNI.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{TRANSPOSE, binary, enter};
use crate::egg::cpu::simd::{Isa, Lanes, word};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Ymm(pub __m256i);

#[inline(always)]
fn twice(bytes: [u8; 16]) -> __m256i {
    // SAFETY: any 32 bytes are a vector.
    unsafe { transmute([bytes; 2]) }
}

// SAFETY: it is a transparent vector of eight i32.
unsafe impl Lanes for Ymm {
    const LEN: usize = 8;

    binary!(add = _mm256_add_epi32, sub = _mm256_sub_epi32, mul = _mm256_mullo_epi32, mul_short = _mm256_madd_epi16);
    binary!(min = _mm256_min_epi32, max = _mm256_max_epi32, shr_each = _mm256_srav_epi32);

    #[inline(always)]
    fn splat(value: i32) -> Self {
        // SAFETY: the CPU has AVX2; see `Isa`.
        Self(unsafe { _mm256_set1_epi32(value) })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm256_abs_epi32(self.0) })
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm256_sllv_epi32(self.0, Self::splat(bits as i32).0) })
    }

    #[inline(always)]
    fn short(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm256_and_si256(self.0, Self::splat(0xffff).0) })
    }

    #[inline(always)]
    fn look_up(self, table: &[u16; 16]) -> Self {
        let (mut low, mut high) = ([0; 16], [0; 16]);
        for (index, entry) in table.iter().enumerate() {
            [low[index], high[index]] = entry.to_le_bytes();
        }
        // SAFETY: as above.
        unsafe {
            // A shuffle gives 0 for an index with its top bit set.
            let index =
                _mm256_or_si256(_mm256_and_si256(self.0, Self::splat(15).0), Self::splat(0x8080_8000_u32 as i32).0);
            Self(_mm256_shuffle_epi8(twice(low), index)).add(Self(_mm256_shuffle_epi8(twice(high), index)).shl(8))
        }
    }
}

/// The same weights in every lane.
#[inline(always)]
fn broadcast(weights: [i8; 4]) -> __m256i {
    Ymm::splat(word(weights)).0
}

/// Adds or takes away the offset of 128.
#[inline(always)]
fn flip(bytes: __m256i) -> __m256i {
    // SAFETY: the CPU has AVX2; see `Isa`.
    unsafe { _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)) }
}

/// `vpdpbusd` in three instructions, of which the first saturates.
#[inline(always)]
fn dot_bytes(sum: Ymm, unsigned: Ymm, signed: __m256i) -> Ymm {
    // SAFETY: the CPU has AVX2; see `Isa`.
    sum.add(Ymm(unsafe { _mm256_madd_epi16(_mm256_maddubs_epi16(unsigned.0, signed), _mm256_set1_epi16(1)) }))
}

pub struct Avx2;

impl Isa for Avx2 {
    type V = Ymm;
    type Quad = Ymm;

    const NAME: &str = "AVX2";
    const OFFSET: i32 = 128;
    const BLOCKS: usize = 1;
    const SATURATES: bool = true;

    enter!("avx2");

    #[inline(always)]
    fn pack([a, b, c, d]: [Ymm; 4]) -> Ymm {
        // SAFETY: the CPU has AVX2; see `Isa`.
        unsafe {
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a.0, b.0), _mm256_packs_epi32(c.0, d.0));
            Ymm(flip(_mm256_shuffle_epi8(bytes, twice(TRANSPOSE))))
        }
    }

    #[inline(always)]
    fn dot(sum: Ymm, x: Ymm, weights: [i8; 4]) -> Ymm {
        dot_bytes(sum, x, broadcast(weights))
    }

    #[inline(always)]
    fn dot_lanes(sum: Ymm, x: Ymm, b: Ymm) -> Ymm {
        dot_bytes(sum, x, flip(b.0))
    }

    #[inline(always)]
    fn limit_dot(sum: Ymm, x: Ymm, weights: Ymm) -> Ymm {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn dot(mut sum: __m256i, x: __m256i, weights: __m256i) -> __m256i {
            // SAFETY: it touches only its registers.
            unsafe {
                asm!(
                    "vpmaddubsw {twos}, {x}, {weights}",
                    "vpmaddwd {twos}, {twos}, {ones}",
                    "vpaddd {sum}, {sum}, {twos}",
                    sum = inout(ymm_reg) sum, x = in(ymm_reg) x, weights = in(ymm_reg) weights,
                    ones = in(ymm_reg) _mm256_set1_epi16(1), twos = out(ymm_reg) _,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sum
        }
        // SAFETY: the CPU has AVX2; see `Isa`.
        Ymm(unsafe { dot(sum.0, x.0, weights.0) })
    }
}

pub struct AvxVnni;

impl Isa for AvxVnni {
    type V = Ymm;
    type Quad = Ymm;

    const NAME: &str = "AVX-VNNI";
    const OFFSET: i32 = 128;
    const BLOCKS: usize = 1;

    enter!("avx2,avxvnni");

    #[inline(always)]
    fn pack(channels: [Ymm; 4]) -> Ymm {
        Avx2::pack(channels)
    }

    #[inline(always)]
    fn dot(sum: Ymm, x: Ymm, weights: [i8; 4]) -> Ymm {
        // SAFETY: the CPU has AVX-VNNI; see `Isa`.
        Ymm(unsafe { _mm256_dpbusd_avx_epi32(sum.0, x.0, broadcast(weights)) })
    }

    #[inline(always)]
    fn dot_lanes(sum: Ymm, x: Ymm, b: Ymm) -> Ymm {
        // SAFETY: the CPU has AVX-VNNI; see `Isa`.
        Ymm(unsafe { _mm256_dpbusd_avx_epi32(sum.0, x.0, flip(b.0)) })
    }

    #[inline(always)]
    fn limit_dot(sum: Ymm, x: Ymm, weights: Ymm) -> Ymm {
        #[inline]
        #[target_feature(enable = "avx2,avxvnni")]
        fn dot(mut sum: __m256i, x: __m256i, weights: __m256i) -> __m256i {
            // SAFETY: it touches only its registers.
            unsafe {
                asm!(
                    "{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) x, in(ymm_reg) weights,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sum
        }
        // SAFETY: the CPU has AVX-VNNI; see `Isa`.
        Ymm(unsafe { dot(sum.0, x.0, weights.0) })
    }
}
