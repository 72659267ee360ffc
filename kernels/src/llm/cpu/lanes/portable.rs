//! Plain code, for any CPU.

use super::{Dtype, Gemm, LANES, Lanes};

pub(super) fn run<const HAS_32_REGISTERS: bool>(work: Gemm<'_>) {
    work.run::<Portable<HAS_32_REGISTERS>>();
}

#[derive(Clone, Copy)]
struct Portable<const HAS_32_REGISTERS: bool>([f32; LANES]);

impl<const HAS_32_REGISTERS: bool> Lanes for Portable<HAS_32_REGISTERS> {
    const HAS_32_REGISTERS: bool = HAS_32_REGISTERS;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(dtype: Dtype, address: *const u8) -> Self {
        let mut lanes = [0.0; LANES];
        // SAFETY: the caller vouches for these bytes.
        dtype.read_all(unsafe { std::slice::from_raw_parts(address, LANES * dtype.bytes()) }, &mut lanes);
        Self(lanes)
    }

    #[inline(always)]
    fn multiply_add(mut self, a: Self, b: Self) -> Self {
        for ((sum, a), b) in self.0.iter_mut().zip(a.0).zip(b.0) {
            *sum += a * b;
        }
        self
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        self.0
    }
}
