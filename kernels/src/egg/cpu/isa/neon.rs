//! NEON with the dot-product extension. `sdot` is written as assembly, since its intrinsic is not stable.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{TRANSPOSE, binary, enter};
use crate::egg::cpu::simd::{Block, Isa, Lanes, Sides, WeightBlock, word};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Quadword(int32x4_t);

// SAFETY: it is a transparent vector of four i32.
unsafe impl Lanes for Quadword {
    const LEN: usize = 4;

    binary!(add = vaddq_s32, sub = vsubq_s32, mul = vmulq_s32, min = vminq_s32, max = vmaxq_s32);

    #[inline(always)]
    fn splat(value: i32) -> Self {
        // SAFETY: the CPU has NEON; see `Isa`.
        Self(unsafe { vdupq_n_s32(value) })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        // SAFETY: as above.
        Self(unsafe { vabsq_s32(self.0) })
    }

    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        // SAFETY: as above.
        Self(unsafe { vshlq_s32(self.0, vdupq_n_s32(bits as i32)) })
    }

    #[inline(always)]
    fn shr_each(self, bits: Self) -> Self {
        // SAFETY: as above.
        Self(unsafe { vshlq_s32(self.0, vnegq_s32(bits.0)) })
    }

    #[inline(always)]
    fn look_up(self, table: &[u16; 16]) -> Self {
        // SAFETY: as above, and any 32 bytes are two vectors.
        unsafe {
            // Bytes 2i and 2i + 1, then two indices out of range, which give 0.
            let index = vmlaq_n_s32(vdupq_n_s32(0xffff_0100_u32 as i32), vandq_s32(self.0, vdupq_n_s32(15)), 0x0202);
            let table = transmute::<[u16; 16], uint8x16x2_t>(*table);
            Self(vreinterpretq_s32_u8(vqtbl2q_u8(table, vreinterpretq_u8_s32(index))))
        }
    }
}

/// Adds to each lane the dot product of its four bytes of `x` with those of `weights`. Not being `pure`, it is never
/// hoisted or merged.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(Quadword(mut sum): Quadword, x: Quadword, weights: Quadword) -> Quadword {
    // SAFETY: it touches only its registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) x.0, in(vreg) weights.0,
            options(nomem, nostack, preserves_flags),
        );
    }
    Quadword(sum)
}

/// Adds to the sums of row r the dot product of `x` with the four bytes in lane r of `rows`.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot_rows([a, b, c, d]: &mut [Quadword; 4], x: Quadword, rows: int32x4_t) {
    // SAFETY: it touches only its registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {x:v}.16b, {rows:v}.4b[0]",
            "sdot {1:v}.4s, {x:v}.16b, {rows:v}.4b[1]",
            "sdot {2:v}.4s, {x:v}.16b, {rows:v}.4b[2]",
            "sdot {3:v}.4s, {x:v}.16b, {rows:v}.4b[3]",
            inout(vreg) a.0, inout(vreg) b.0, inout(vreg) c.0, inout(vreg) d.0, x = in(vreg) x.0, rows = in(vreg) rows,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
}

pub struct Neon;

impl Isa for Neon {
    type V = Quadword;
    type Quad = Quadword;

    const NAME: &str = "NEON dot product";
    const OFFSET: i32 = 0;
    const BLOCKS: usize = 2;

    enter!("dotprod");

    #[inline(always)]
    fn pack([a, b, c, d]: [Quadword; 4]) -> Quadword {
        // SAFETY: the CPU has NEON, and any 16 bytes are a vector.
        unsafe {
            let (ab, cd) = (vqmovn_high_s32(vqmovn_s32(a.0), b.0), vqmovn_high_s32(vqmovn_s32(c.0), d.0));
            let bytes = vqmovn_high_s16(vqmovn_s16(ab), cd);
            Quadword(vreinterpretq_s32_s8(vqtbl1q_s8(bytes, transmute::<[u8; 16], uint8x16_t>(TRANSPOSE))))
        }
    }

    #[inline(always)]
    fn dot(sum: Quadword, x: Quadword, weights: [i8; 4]) -> Quadword {
        Self::dot_lanes(sum, x, Quadword::splat(word(weights)))
    }

    #[inline(always)]
    fn dot_lanes(sum: Quadword, x: Quadword, b: Quadword) -> Quadword {
        // SAFETY: the CPU has the dot product; see `Isa`.
        unsafe { sdot(sum, x, b) }
    }

    #[inline(always)]
    fn dot_block(sums: &mut Block<Quadword>, x: &Sides<Quadword>, rows: &WeightBlock) {
        // SAFETY: the CPU has the dot product, and any 16 bytes are a vector.
        unsafe {
            let rows = transmute::<WeightBlock, int32x4_t>(*rows);
            sdot_rows(&mut sums[0], x[0], rows);
            sdot_rows(&mut sums[1], x[1], rows);
        }
    }

    #[inline(always)]
    fn limit_dot(sum: Quadword, x: Quadword, weights: Quadword) -> Quadword {
        Self::dot_lanes(sum, x, weights)
    }
}
