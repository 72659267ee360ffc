//! AVX2 and AVX-512. Both round each multiply-add once, so they give the same bits.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Dtype, Gemm, LANES, Lanes};

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    has_avx2() && is_x86_feature_detected!("avx512f")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn on_avx2(work: Gemm<'_>) {
    work.run::<Avx2>();
}

#[target_feature(enable = "avx512f")]
pub(super) fn on_avx512(work: Gemm<'_>) {
    work.run::<Avx512>();
}

/// The byte shuffle that puts each of eight words over 16 zeros.
const TO_HIGH_WORDS: [[i8; 4]; 8] = [
    [-1, -1, 0, 1],
    [-1, -1, 2, 3],
    [-1, -1, 4, 5],
    [-1, -1, 6, 7],
    [-1, -1, 8, 9],
    [-1, -1, 10, 11],
    [-1, -1, 12, 13],
    [-1, -1, 14, 15],
];

#[derive(Clone, Copy)]
struct Avx2([__m256; 2]);

impl Avx2 {
    /// # Safety
    /// As for [`Lanes::load`], with half as many values.
    #[inline(always)]
    unsafe fn load_half(dtype: Dtype, address: *const u8) -> __m256 {
        // SAFETY: the CPU has the instructions, and the caller vouches for the bytes.
        unsafe {
            match dtype {
                Dtype::F32 => _mm256_loadu_ps(address.cast()),
                Dtype::F16 => _mm256_cvtph_ps(_mm_loadu_si128(address.cast())),
                // A shuffle within halves takes less from the multipliers than widening and shifting do.
                Dtype::Bf16 => {
                    let words = _mm256_broadcastsi128_si256(_mm_loadu_si128(address.cast()));
                    _mm256_castsi256_ps(_mm256_shuffle_epi8(words, _mm256_loadu_si256(TO_HIGH_WORDS.as_ptr().cast())))
                }
                Dtype::Int8 => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(address.cast()))),
            }
        }
    }
}

impl Lanes for Avx2 {
    const HAS_32_REGISTERS: bool = false;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: the CPU has the instruction; see `Lanes`.
        Self([unsafe { _mm256_set1_ps(value) }; 2])
    }

    #[inline(always)]
    unsafe fn load(dtype: Dtype, address: *const u8) -> Self {
        // SAFETY: the caller vouches for both halves.
        unsafe {
            Self([Self::load_half(dtype, address), Self::load_half(dtype, address.add(LANES / 2 * dtype.bytes()))])
        }
    }

    #[inline(always)]
    fn multiply_add(self, Self(a): Self, Self(b): Self) -> Self {
        // SAFETY: the CPU has the instruction; see `Lanes`.
        Self(unsafe { [_mm256_fmadd_ps(a[0], b[0], self.0[0]), _mm256_fmadd_ps(a[1], b[1], self.0[1])] })
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        bytemuck::cast(self.0)
    }
}

#[derive(Clone, Copy)]
struct Avx512(__m512);

impl Lanes for Avx512 {
    const HAS_32_REGISTERS: bool = true;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: the CPU has the instruction; see `Lanes`.
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(dtype: Dtype, address: *const u8) -> Self {
        // SAFETY: the CPU has the instructions, and the caller vouches for the bytes.
        Self(unsafe {
            match dtype {
                Dtype::F32 => _mm512_loadu_ps(address.cast()),
                Dtype::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(address.cast())),
                Dtype::Bf16 => {
                    let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(address.cast()));
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
                }
                Dtype::Int8 => _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(address.cast()))),
            }
        })
    }

    #[inline(always)]
    fn multiply_add(self, a: Self, b: Self) -> Self {
        // SAFETY: the CPU has the instruction; see `Lanes`.
        Self(unsafe { _mm512_fmadd_ps(a.0, b.0, self.0) })
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        // SAFETY: the register is that many floats.
        unsafe { transmute(self.0) }
    }
}
