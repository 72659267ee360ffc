//! Sixteen floats at a time, on the best instructions that this CPU has.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::gemm::Gemm;
use crate::llm::Dtype;

pub(super) const LANES: usize = 16;

/// [`LANES`] floats in registers. An implementation is named only where the CPU has been checked for it.
pub(super) trait Lanes: Copy {
    /// Whether the registers hold 24 sums beside their operands, and not just 6.
    const HAS_32_REGISTERS: bool;

    fn splat(value: f32) -> Self;

    /// Widens the values that start at `address`.
    ///
    /// # Safety
    /// [`LANES`] values of `dtype` must be readable there. They need not be aligned.
    unsafe fn load(dtype: Dtype, address: *const u8) -> Self;

    /// `self + a · b`.
    fn multiply_add(self, a: Self, b: Self) -> Self;

    fn to_array(self) -> [f32; LANES];
}

/// Starts to bring an address into the cache. It need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction is a hint, and never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub(super) struct Simd(Multiply);

/// The inner loop, compiled for instructions that the caller must have found.
type Multiply = unsafe fn(Gemm<'_>);

impl Simd {
    /// The best first.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let sets: [(bool, Multiply); _] = [
            #[cfg(target_arch = "x86_64")]
            (x86::has_avx512(), x86::on_avx512),
            #[cfg(target_arch = "x86_64")]
            (x86::has_avx2(), x86::on_avx2),
            #[cfg(target_arch = "aarch64")]
            (true, neon::run),
            (true, portable::run::<false>),
            // AVX-512's tiles, for a machine without it to test.
            #[cfg(all(test, target_arch = "x86_64"))]
            (true, portable::run::<true>),
        ];
        sets.into_iter().filter(|&(is_present, _)| is_present).map(|(_, run)| Self(run))
    }

    pub(super) fn best() -> Self {
        Self::all().next().expect("the portable code chunks anywhere")
    }

    pub(super) fn gemm(self, work: Gemm<'_>) {
        // SAFETY: `all` found the features.
        unsafe { self.0(work) }
    }
}
