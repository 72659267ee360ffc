//! Times work on a GPU, and measures how fast its memory is when it only copies.

use std::time::Instant;

use cudarc::driver::CudaStream;

use super::Gpu;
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

/// The median of five timings of the work that `start` puts on an idle stream.
pub(crate) fn median_seconds(stream: &CudaStream, mut start: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut seconds = [0.0; 5];
    stream.synchronize()?;
    for seconds in &mut seconds {
        let began = Instant::now();
        start()?;
        stream.synchronize()?;
        *seconds = began.elapsed().as_secs_f64();
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[2])
}
