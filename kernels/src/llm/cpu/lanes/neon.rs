//! NEON, which every 64-bit ARM has.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::{Dtype, Gemm, LANES, Lanes};

pub(super) fn run(work: Gemm<'_>) {
    work.run::<Neon>();
}

#[derive(Clone, Copy)]
struct Neon([float32x4_t; 4]);

/// Widens eight halves. The intrinsics for this ask for the `fp16` feature, which the instructions do not need.
#[inline(always)]
fn widen_f16(halves: uint16x8_t) -> [float32x4_t; 2] {
    let (low, high);
    // SAFETY: the instructions are part of NEON, and touch only these registers.
    unsafe {
        std::arch::asm!(
            "fcvtl {low:v}.4s, {halves:v}.4h",
            "fcvtl2 {high:v}.4s, {halves:v}.8h",
            halves = in(vreg) halves,
            low = out(vreg) low,
            high = lateout(vreg) high,
            options(pure, nomem, nostack),
        );
    }
    [low, high]
}

impl Neon {
    /// # Safety
    /// As for [`Lanes::load`], with half as many values.
    #[inline(always)]
    unsafe fn load_half(dtype: Dtype, address: *const u8) -> [float32x4_t; 2] {
        // SAFETY: the caller vouches for the bytes.
        unsafe {
            match dtype {
                Dtype::F32 => address.cast::<[float32x4_t; 2]>().read_unaligned(),
                Dtype::F16 => widen_f16(vreinterpretq_u16_u8(vld1q_u8(address))),
                Dtype::Bf16 => {
                    let (zeros, words) = (vdupq_n_u16(0), vreinterpretq_u16_u8(vld1q_u8(address)));
                    [vreinterpretq_f32_u16(vzip1q_u16(zeros, words)), vreinterpretq_f32_u16(vzip2q_u16(zeros, words))]
                }
                Dtype::Int8 => {
                    let words = vmovl_s8(vld1_s8(address.cast()));
                    [vcvtq_f32_s32(vmovl_s16(vget_low_s16(words))), vcvtq_f32_s32(vmovl_high_s16(words))]
                }
            }
        }
    }
}

impl Lanes for Neon {
    const HAS_32_REGISTERS: bool = false;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        // SAFETY: the CPU has NEON.
        Self([unsafe { vdupq_n_f32(value) }; 4])
    }

    #[inline(always)]
    unsafe fn load(dtype: Dtype, address: *const u8) -> Self {
        // SAFETY: the caller vouches for both halves.
        let ([a, b], [c, d]) = unsafe {
            (Self::load_half(dtype, address), Self::load_half(dtype, address.add(LANES / 2 * dtype.bytes())))
        };
        Self([a, b, c, d])
    }

    #[inline(always)]
    fn multiply_add(mut self, a: Self, b: Self) -> Self {
        for ((sum, a), b) in self.0.iter_mut().zip(a.0).zip(b.0) {
            // SAFETY: the CPU has NEON.
            *sum = unsafe { vfmaq_f32(*sum, a, b) };
        }
        self
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        // SAFETY: the registers are that many floats.
        unsafe { transmute(self.0) }
    }
}
