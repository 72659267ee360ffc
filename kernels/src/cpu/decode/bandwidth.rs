//! Measures how fast some threads can read memory when they do nothing else.

use std::hint::black_box;
use std::time::Instant;

use multiversion::multiversion;

use super::{grow, room};
use crate::cpu::{Cpu, Team};
use crate::error::Result;

/// Far more than a cache holds.
const BYTES: usize = 512 << 20;
const JOB_BYTES: usize = 1 << 20;
/// A core fetches faster from several places at once than from one.
const STREAMS: usize = 4;
const READINGS: usize = 5;

type Line = [u64; 8];

impl Cpu {
    /// Bytes per second, in the fastest of a few readings.
    pub fn bandwidth(&self) -> Result<f64> {
        let (team, mut memory) = (Team::new(self.threads)?, Vec::<u64>::new());
        grow(&mut memory, BYTES.min(room::memory_bytes() / 4) / size_of::<u64>(), "measuring its bandwidth")?;
        // Pages that were never written would all be one page of zeros.
        memory.fill(1);
        let seconds = (0..READINGS).map(|_| {
            let (jobs, start) = (memory.as_chunks().0.chunks(JOB_BYTES / size_of::<Line>()).collect(), Instant::now());
            team.for_each(jobs, &|lines| _ = black_box(read(lines)));
            start.elapsed().as_secs_f64()
        });
        Ok(size_of_val(&memory[..]) as f64 / seconds.fold(f64::INFINITY, f64::min))
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn read(lines: &[Line]) -> Line {
    let (len, mut sum) = (lines.len() / STREAMS, Line::default());
    for at in 0..len {
        for stream in 0..STREAMS {
            sum.iter_mut().zip(lines[stream * len + at]).for_each(|(sum, word)| *sum ^= word);
        }
    }
    sum
}
