//! Eight floats at a time, on the best instructions that this CPU has.

use crate::decode::Dtype;

pub(super) const LANES: usize = 8;

/// A register of [`LANES`] floats. Only [`Simd::run`] may name an implementation, after it has checked the CPU.
pub(super) trait Lanes: Copy {
    fn splat(value: f32) -> Self;

    /// Widens the values that start at `address`.
    ///
    /// # Safety
    /// [`LANES`] values of `dtype` must be readable there. They need not be aligned.
    unsafe fn load(dtype: Dtype, address: *const u8) -> Self;

    /// `self + a · b`.
    fn add_product(self, a: Self, b: Self) -> Self;

    fn to_array(self) -> [f32; LANES];

    fn sum(self) -> f32;
}

/// Work on values of one format. `run` and all that it calls must be inlined, to be compiled for each case.
pub(super) trait Job {
    fn run<L: Lanes>(self, dtype: Dtype);
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Simd {
    #[cfg(target_arch = "x86_64")]
    avx2: bool,
}

impl Simd {
    /// Plain code, which the compiler turns into NEON or SSE2.
    #[cfg(test)]
    pub(super) const PORTABLE: Self = Self {
        #[cfg(target_arch = "x86_64")]
        avx2: false,
    };

    pub(super) fn best() -> Self {
        Self {
            #[cfg(target_arch = "x86_64")]
            avx2: is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("fma")
                && is_x86_feature_detected!("f16c"),
        }
    }

    pub(super) fn run(self, dtype: Dtype, job: impl Job) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: `best` found the features.
            return unsafe { avx2::run(dtype, job) };
        }
        specialise::<Portable>(dtype, job);
    }
}

#[inline(always)]
fn specialise<L: Lanes>(dtype: Dtype, job: impl Job) {
    match dtype {
        Dtype::F32 => job.run::<L>(Dtype::F32),
        Dtype::F16 => job.run::<L>(Dtype::F16),
        Dtype::Bf16 => job.run::<L>(Dtype::Bf16),
        Dtype::Int8 => job.run::<L>(Dtype::Int8),
    }
}

#[derive(Clone, Copy)]
struct Portable([f32; LANES]);

impl Lanes for Portable {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(dtype: Dtype, address: *const u8) -> Self {
        // SAFETY: the caller vouches for these bytes.
        let bytes = unsafe { std::slice::from_raw_parts(address, LANES * dtype.bytes()) };
        let mut lanes = [0.0; LANES];
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane = dtype.read(bytes, index);
        }
        Self(lanes)
    }

    #[inline(always)]
    fn add_product(mut self, a: Self, b: Self) -> Self {
        for ((sum, a), b) in self.0.iter_mut().zip(a.0).zip(b.0) {
            *sum = if cfg!(target_arch = "aarch64") { a.mul_add(b, *sum) } else { a * b + *sum };
        }
        self
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let [a, b, c, d, e, f, g, h] = self.0;
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Dtype, Job, LANES, Lanes};

    #[target_feature(enable = "avx2,fma,f16c")]
    pub(super) fn run(dtype: Dtype, job: impl Job) {
        super::specialise::<Avx2>(dtype, job);
    }

    #[derive(Clone, Copy)]
    struct Avx2(__m256);

    impl Lanes for Avx2 {
        #[inline(always)]
        fn splat(value: f32) -> Self {
            // SAFETY: the CPU has the instruction; see `Lanes`.
            Self(unsafe { _mm256_set1_ps(value) })
        }

        #[inline(always)]
        unsafe fn load(dtype: Dtype, address: *const u8) -> Self {
            // SAFETY: the CPU has the instructions, and the caller vouches for the bytes.
            Self(unsafe {
                match dtype {
                    Dtype::F32 => _mm256_loadu_ps(address.cast()),
                    Dtype::F16 => _mm256_cvtph_ps(_mm_loadu_si128(address.cast())),
                    Dtype::Bf16 => {
                        let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(address.cast()));
                        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
                    }
                    Dtype::Int8 => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(address.cast()))),
                }
            })
        }

        #[inline(always)]
        fn add_product(self, a: Self, b: Self) -> Self {
            // SAFETY: the CPU has the instruction; see `Lanes`.
            Self(unsafe { _mm256_fmadd_ps(a.0, b.0, self.0) })
        }

        #[inline(always)]
        fn to_array(self) -> [f32; LANES] {
            bytemuck::cast(self.0)
        }

        #[inline(always)]
        fn sum(self) -> f32 {
            // SAFETY: the CPU has the instructions; see `Lanes`.
            unsafe {
                let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            }
        }
    }
}
