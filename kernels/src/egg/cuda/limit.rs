//! Measures the tensor cores' peak int8 throughput.

use brood_es::noise::split_mix;

use crate::error::Result;
use crate::runtime::cuda::{Build, Gpu, Kernel, Ptr, launch, median_seconds, source};

const THREADS: usize = 512;
const OPERAND_BYTES: usize = 4096;
const ROUNDS: u32 = 20_000;

/// A warp's operations in a round of `limit.cu`.
const ROUND_OPERATIONS: usize = 2 * 4 * 16 * 128 * 32;

pub(super) fn declare(build: &mut Build) -> Kernel<(Ptr<i32>, Ptr<u8>, u32)> {
    build.module(source!("limit.cu"), &[]).kernel("mma_peak", THREADS, OPERAND_BYTES)
}

impl Gpu {
    /// The median of five launches, which last about 20 ms each on an H100.
    pub(crate) fn int8_limit(&self) -> Result<f64> {
        let mut build = super::new_build();
        let kernel = declare(&mut build);
        self.load(build)?;
        let stream = self.context.new_stream()?;
        let operands: Vec<u8> = (0..OPERAND_BYTES as u64).map(|index| split_mix(0, index) as u8).collect();
        let operands = stream.clone_htod(&operands)?;
        let result = stream.alloc_zeros::<i32>(1)?;
        let blocks = self.limits.multiprocessors;
        let seconds = median_seconds(&stream, || {
            // SAFETY: the operands have the size that it reads.
            unsafe { launch!(stream, kernel, [blocks, 1], Ptr::to(&result), Ptr::to(&operands), ROUNDS) }
        })?;
        Ok((blocks * THREADS / 32 * ROUND_OPERATIONS) as f64 * f64::from(ROUNDS) / seconds)
    }
}
