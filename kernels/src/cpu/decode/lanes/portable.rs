//! Plain code, for any CPU.

use super::{Dtype, LANES, Lanes, Multiplication};

pub(super) fn run<const IS_ROOMY: bool>(work: Multiplication<'_>) {
    work.run::<Portable<IS_ROOMY>>();
}

#[derive(Clone, Copy)]
struct Portable<const IS_ROOMY: bool>([f32; LANES]);

impl<const IS_ROOMY: bool> Lanes for Portable<IS_ROOMY> {
    const IS_ROOMY: bool = IS_ROOMY;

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
    fn add_product(mut self, a: Self, b: Self) -> Self {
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
