//! Plain arrays, for any CPU. The compiler vectorises what it can.

use std::hint::black_box;

use crate::egg::cpu::simd::{Isa, Lanes, each};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array([i32; 4]);

macro_rules! lane_by_lane {
    ($($method:ident = $scalar:expr),*) => {$(
        #[inline]
        fn $method(self, other: Self) -> Self {
            Self(each!(lane < 4 => $scalar(self.0[lane], other.0[lane])))
        }
    )*};
}

// SAFETY: it is a transparent array of four i32.
unsafe impl Lanes for Array {
    const LEN: usize = 4;

    lane_by_lane!(add = i32::wrapping_add, sub = i32::wrapping_sub, mul = i32::wrapping_mul);
    lane_by_lane!(min = i32::min, max = i32::max, shr_each = std::ops::Shr::shr);

    #[inline]
    fn splat(value: i32) -> Self {
        Self([value; 4])
    }

    #[inline]
    fn abs(self) -> Self {
        Self(each!(lane < 4 => self.0[lane].wrapping_abs()))
    }

    #[inline]
    fn shl(self, bits: u32) -> Self {
        Self(each!(lane < 4 => self.0[lane] << bits))
    }

    #[inline]
    fn look_up(self, table: &[u16; 16]) -> Self {
        Self(each!(lane < 4 => table[self.0[lane] as usize & 15].into()))
    }
}

pub struct Portable;

impl Isa for Portable {
    type V = Array;
    /// [channel][lane].
    type Quad = [[i16; 4]; 4];

    const NAME: &str = "portable";
    const OFFSET: i32 = 0;
    const BLOCKS: usize = 1;

    #[inline(never)]
    fn enter<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    fn pack(channels: [Array; 4]) -> Self::Quad {
        channels.map(|channel| channel.sat().0.map(|value| value as i16))
    }

    #[inline]
    fn dot(sum: Array, x: Self::Quad, weights: [i8; 4]) -> Array {
        Self::dot_lanes(sum, x, each!(channel < 4 => [weights[channel].into(); 4]))
    }

    #[inline]
    fn dot_lanes(sum: Array, x: Self::Quad, b: Self::Quad) -> Array {
        // Two products fit i16, since weights stop at ±127.
        let two = |at: usize| Array(each!(i < 4 => (x[at][i] * b[at][i] + x[at + 2][i] * b[at + 2][i]).into()));
        sum.add(two(0)).add(two(1))
    }

    #[inline]
    fn limit_dot(sum: Array, x: Array, weights: Array) -> Array {
        let quad = |vector: Array| [vector.0.map(|value| value as i16); 4];
        Self::dot_lanes(sum, *black_box(&quad(x)), quad(weights))
    }
}
