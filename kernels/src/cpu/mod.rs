//! The threaded SIMD back end. The algorithm is written once over [`simd::Isa`], and the instruction set is chosen
//! at run time.
#![allow(unsafe_code)]

mod batch;
mod decode;
mod isa;
mod layer;
mod limit;
mod matrix;
mod norm;
mod perturbation;
mod simd;
mod team;
#[cfg(test)]
mod tests;
mod trainer;
mod update;
mod votes;
mod weights;

use std::num::NonZeroUsize;

use brood_egg::State;

use self::isa::WithIsa;
use self::simd::{Isa, Lanes};
pub(crate) use self::team::Team;
use self::trainer::CpuTrainer;
use crate::error::{Error, Result};
use crate::trainer::Trainer;

const MAX_THREADS: usize = 4096;

pub(crate) fn cores() -> NonZeroUsize {
    std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

/// Some threads of this machine, with the best instruction set that it has.
#[derive(Clone)]
pub struct Cpu {
    threads: NonZeroUsize,
    isa: &'static str,
    lanes: usize,
    trainer: fn(&State, NonZeroUsize) -> Result<Box<dyn Trainer>>,
    one_core_limit: fn() -> f64,
}

struct Threads(NonZeroUsize);

impl WithIsa for Threads {
    type Output = Cpu;

    fn with<I: Isa>(&self) -> Cpu {
        Cpu {
            threads: self.0,
            isa: I::NAME,
            lanes: I::V::LEN,
            trainer: |state, threads| Ok(Box::new(CpuTrainer::<I>::new(state, threads)?)),
            one_core_limit: limit::one_core::<I>,
        }
    }
}

impl Cpu {
    /// By default it has a thread for each core.
    pub fn new(threads: Option<NonZeroUsize>) -> Result<Self> {
        let threads = threads.unwrap_or_else(cores);
        if threads.get() > MAX_THREADS {
            return Err(Error::Usage(format!("threads is {threads}, but must be from 1 to {MAX_THREADS}")));
        }
        let best = isa::survey(&Threads(threads)).into_iter().find_map(|(_, cpu)| cpu);
        Ok(best.expect("the portable code runs anywhere"))
    }

    pub fn name(&self) -> String {
        format!("CPU ({}, {} thread{})", self.isa, self.threads, if self.threads.get() == 1 { "" } else { "s" })
    }

    /// Pairs that give each thread one full batch.
    pub fn granule(&self) -> u32 {
        (self.lanes * self.threads.get()) as u32
    }

    pub fn trainer(&self, state: &State) -> Result<Box<dyn Trainer>> {
        (self.trainer)(state, self.threads)
    }

    /// Int8 operations per second, two to a multiply-add: one core's, times the threads that have a core.
    /// The loop holds ten accumulators and, for each, `vpdpbusd`, `sdot`, or on AVX2 `vpmaddubsw`, `vpmaddwd` and
    /// `vpaddd`.
    pub fn int8_limit(&self) -> Result<f64> {
        Ok((self.one_core_limit)() * self.threads.min(cores()).get() as f64)
    }
}
