//! Measures how fast some threads can read memory when they do nothing else.

use std::hint::black_box;
use std::time::Instant;

use multiversion::multiversion;

use super::lanes::prefetch;
use super::weights::allocate;
use crate::error::Result;
use crate::runtime::cpu::{Cpu, SpinPool, memory};

/// Far more than a cache holds.
const BYTES: usize = 512 << 20;
const JOB_BYTES: usize = 2 << 20;
/// A core fetches faster from several places at once than from one.
const STREAMS: usize = 4;
const READINGS: usize = 9;

type Line = [u64; 8];

impl Cpu {
    /// Bytes per second, in the fastest of a few readings.
    pub fn bandwidth(&self) -> Result<f64> {
        let (pool, bytes) =
            (SpinPool::new(self.threads)?, BYTES.min(memory::limit_bytes() / 4).next_multiple_of(JOB_BYTES));
        let mut buffer = allocate(bytes, "measuring its bandwidth")?;
        // Pages that were never written would all be one page of zeros.
        buffer.fill(1);
        let seconds = (0..READINGS).map(|_| {
            let (jobs, start) = (buffer.chunks(JOB_BYTES).map(bytemuck::cast_slice).collect(), Instant::now());
            pool.each(jobs, &|lines| _ = black_box(read(lines)));
            start.elapsed().as_secs_f64()
        });
        Ok(bytes as f64 / seconds.fold(f64::INFINITY, f64::min))
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn read(lines: &[Line]) -> Line {
    let (len, mut sum) = (lines.len() / STREAMS, Line::default());
    for at in 0..len {
        for stream in 0..STREAMS {
            prefetch(lines.as_ptr().wrapping_add(stream * len + at + 8).cast());
            sum.iter_mut().zip(lines[stream * len + at]).for_each(|(sum, word)| *sum ^= word);
        }
    }
    sum
}
