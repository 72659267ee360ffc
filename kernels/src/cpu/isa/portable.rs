//! Plain arrays, for any CPU. The compiler vectorises what it can.

use std::array::from_fn;
use std::hint::black_box;

use crate::cpu::simd::{Isa, Lanes, each};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array<const N: usize>(pub [i32; N]);

macro_rules! lane_by_lane {
    ($($method:ident = $scalar:expr),*) => {$(
        #[inline]
        fn $method(self, other: Self) -> Self {
            Self(from_fn(|lane| $scalar(self.0[lane], other.0[lane])))
        }
    )*};
}

// SAFETY: it is a transparent array of i32.
unsafe impl<const N: usize> Lanes for Array<N> {
    const LEN: usize = N;

    lane_by_lane!(add = i32::wrapping_add, sub = i32::wrapping_sub, mul = i32::wrapping_mul);
    lane_by_lane!(min = i32::min, max = i32::max, shr_each = std::ops::Shr::shr);

    #[inline]
    fn splat(value: i32) -> Self {
        Self([value; N])
    }

    #[inline]
    fn abs(self) -> Self {
        Self(self.0.map(i32::wrapping_abs))
    }

    #[inline]
    fn shl(self, bits: u32) -> Self {
        Self(self.0.map(|value| value << bits))
    }

    #[inline]
    fn look_up(self, table: &[u16; 16]) -> Self {
        Self(self.0.map(|index| table[index as usize & 15].into()))
    }
}

const LANES: usize = 4;

pub struct Portable;

impl Isa for Portable {
    type V = Array<LANES>;
    type Quad = [[i16; LANES]; 4];
    type Weight = i16;

    const NAME: &str = "portable";
    const OFFSET: i32 = 0;
    const BLOCKS: usize = 1;

    #[inline(never)]
    fn enter<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    fn pack(channels: [Self::V; 4]) -> Self::Quad {
        each!(channel < 4 => channels[channel].sat().0.map(|value| value as i16))
    }

    #[inline]
    fn dot(sum: Self::V, x: Self::Quad, weights: &[i16; 4]) -> Self::V {
        Self::dot_lanes(sum, x, each!(channel < 4 => [weights[channel]; LANES]))
    }

    #[inline]
    fn dot_lanes(sum: Self::V, x: Self::Quad, b: Self::Quad) -> Self::V {
        // Two products fit i16, since weights stop at ±127.
        let two =
            |at: usize| Array(from_fn(|lane| (x[at][lane] * b[at][lane] + x[at + 1][lane] * b[at + 1][lane]).into()));
        sum.add(two(0)).add(two(2))
    }

    #[inline]
    fn limit_dot(sum: Self::V, x: Self::V, weights: Self::V) -> Self::V {
        let quad = |vector: Self::V| [vector.0.map(|value| value as i16); 4];
        Self::dot_lanes(sum, *black_box(&quad(x)), quad(weights))
    }
}
