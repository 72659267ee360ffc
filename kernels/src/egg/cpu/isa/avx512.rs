//! 512-bit vectors with VNNI.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{TRANSPOSE, binary, enter};
use crate::egg::cpu::simd::{Isa, Lanes, word};

pub fn detected() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vnni")
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Zmm(__m512i);

// SAFETY: it is a transparent vector of sixteen i32.
unsafe impl Lanes for Zmm {
    const LEN: usize = 16;

    binary!(add = _mm512_add_epi32, sub = _mm512_sub_epi32, mul = _mm512_mullo_epi32, mul_short = _mm512_madd_epi16);
    binary!(min = _mm512_min_epi32, max = _mm512_max_epi32, shr_each = _mm512_srav_epi32);

    #[inline(always)]
    fn splat(value: i32) -> Self {
        // SAFETY: the CPU has AVX-512; see `Isa`.
        Self(unsafe { _mm512_set1_epi32(value) })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm512_abs_epi32(self.0) })
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm512_sllv_epi32(self.0, Self::splat(bits as i32).0) })
    }

    #[inline(always)]
    fn short(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { _mm512_and_si512(self.0, Self::splat(0xffff).0) })
    }

    #[inline(always)]
    fn look_up(self, table: &[u16; 16]) -> Self {
        // SAFETY: as above, and any 32 bytes are a vector.
        Self(unsafe {
            _mm512_permutexvar_epi32(self.0, _mm512_cvtepu16_epi32(transmute::<[u16; 16], __m256i>(*table)))
        })
    }
}

pub struct Avx512Vnni;

impl Isa for Avx512Vnni {
    type V = Zmm;
    type Quad = Zmm;

    const NAME: &str = "AVX-512 VNNI";
    const OFFSET: i32 = 128;
    const BLOCKS: usize = 2;

    enter!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni");

    #[inline(always)]
    fn pack([a, b, c, d]: [Zmm; 4]) -> Zmm {
        // SAFETY: the CPU has AVX-512, and any 64 bytes are a vector.
        unsafe {
            let bytes = _mm512_packs_epi16(_mm512_packs_epi32(a.0, b.0), _mm512_packs_epi32(c.0, d.0));
            let by_lane = _mm512_shuffle_epi8(bytes, transmute::<[[u8; 16]; 4], __m512i>([TRANSPOSE; 4]));
            Zmm(_mm512_xor_si512(by_lane, _mm512_set1_epi8(-128)))
        }
    }

    #[inline(always)]
    fn dot(sum: Zmm, x: Zmm, weights: [i8; 4]) -> Zmm {
        // SAFETY: the CPU has AVX-512 VNNI; see `Isa`.
        Zmm(unsafe { _mm512_dpbusd_epi32(sum.0, x.0, _mm512_set1_epi32(word(weights))) })
    }

    #[inline(always)]
    fn dot_lanes(sum: Zmm, x: Zmm, b: Zmm) -> Zmm {
        // SAFETY: the CPU has AVX-512 VNNI; see `Isa`.
        Zmm(unsafe { _mm512_dpbusd_epi32(sum.0, x.0, _mm512_xor_si512(b.0, _mm512_set1_epi8(-128))) })
    }

    #[inline(always)]
    fn limit_dot(sum: Zmm, x: Zmm, weights: Zmm) -> Zmm {
        #[inline]
        #[target_feature(enable = "avx512f,avx512vnni")]
        fn dot(mut sum: __m512i, x: __m512i, weights: __m512i) -> __m512i {
            // SAFETY: it touches only its registers.
            unsafe {
                asm!(
                    "vpdpbusd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) x, in(zmm_reg) weights,
                    options(nomem, nostack, preserves_flags),
                );
            }
            sum
        }
        // SAFETY: the CPU has AVX-512 VNNI; see `Isa`.
        Zmm(unsafe { dot(sum.0, x.0, weights.0) })
    }
}
