//! Measures how fast a GPU's memory is when it only copies.

use super::Gpu;
use super::launch::median_seconds;
use crate::error::Result;

/// Far more than L2 holds.
const BYTES: usize = 1 << 30;
const COPIES: usize = 10;

impl Gpu {
    /// The bytes read and written in a second, in the median of five timings.
    pub(crate) fn bandwidth(&self) -> Result<f64> {
        let (bytes, stream) = (BYTES.min(self.free_bytes()? / 4), self.context.new_stream()?);
        let (source, mut target) = (stream.alloc_zeros::<u8>(bytes)?, stream.alloc_zeros::<u8>(bytes)?);
        let copy = || Ok((0..COPIES).try_for_each(|_| stream.memcpy_dtod(&source, &mut target))?);
        Ok((2 * COPIES * bytes) as f64 / median_seconds(&stream, copy)?)
    }
}
