//! AVX-512 VNNI in scalar code, so that a machine without it still tests the algorithm at 16 lanes and 8 rows.

use std::array::from_fn;

use crate::egg::cpu::simd::{Isa, Lanes};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Wide([i32; 16]);

macro_rules! lane_by_lane {
    ($($method:ident = $scalar:expr),*) => {$(
        #[inline(never)]
        fn $method(self, other: Self) -> Self {
            Self(from_fn(|lane| $scalar(self.0[lane], other.0[lane])))
        }
    )*};
}

fn vpmaddwd(a: i32, b: i32) -> i32 {
    (i32::from(a as i16) * i32::from(b as i16)).wrapping_add((a >> 16) * (b >> 16))
}

// SAFETY: it is a transparent array of sixteen i32.
unsafe impl Lanes for Wide {
    const LEN: usize = 16;

    lane_by_lane!(add = i32::wrapping_add, sub = i32::wrapping_sub, mul = i32::wrapping_mul, mul_short = vpmaddwd);
    lane_by_lane!(min = i32::min, max = i32::max, shr_each = std::ops::Shr::shr);

    fn splat(value: i32) -> Self {
        Self([value; 16])
    }

    fn abs(self) -> Self {
        self.max(Self::splat(0).sub(self))
    }

    fn shl(self, bits: u32) -> Self {
        self.mul(Self::splat(1 << bits))
    }

    fn short(self) -> Self {
        Self(self.0.map(|value| value & 0xffff))
    }

    #[inline(never)]
    fn look_up(self, table: &[u16; 16]) -> Self {
        Self(self.0.map(|index| table[index as usize & 15].into()))
    }
}

pub struct EmulatedVnni;

impl Isa for EmulatedVnni {
    type V = Wide;
    /// [channel][lane].
    type Quad = [[u8; 16]; 4];

    const NAME: &str = "emulated VNNI";
    const OFFSET: i32 = 128;
    const BLOCKS: usize = 2;

    fn enter<T>(work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(never)]
    fn pack(channels: [Self::V; 4]) -> Self::Quad {
        channels.map(|channel| channel.0.map(|value| (value.clamp(-128, 127) + 128) as u8))
    }

    #[inline(never)]
    fn dot(mut sum: Self::V, x: Self::Quad, weights: [i8; 4]) -> Self::V {
        for (x, weight) in x.iter().zip(weights) {
            sum.0.iter_mut().zip(x).for_each(|(sum, &x)| *sum += i32::from(i16::from(x) * i16::from(weight)));
        }
        sum
    }

    #[inline(never)]
    fn dot_lanes(sum: Self::V, x: Self::Quad, b: Self::Quad) -> Self::V {
        sum.add(Wide(from_fn(|lane| (0..4).map(|i| i32::from(x[i][lane]) * (i32::from(b[i][lane]) - 128)).sum())))
    }

    fn limit_dot(sum: Self::V, x: Self::V, weights: Self::V) -> Self::V {
        sum.add(std::hint::black_box(x).mul(weights))
    }
}
