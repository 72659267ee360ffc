//! The threaded SIMD back end. The algorithm is written once over [`simd::Isa`], and the instruction set is chosen
//! at run time.
#![allow(unsafe_code)]

mod batch;
mod gemm;
mod isa;
mod layer;
mod limit;
mod norm;
mod perturbation;
mod simd;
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
use self::trainer::CpuTrainer;
use super::Trainer;
use crate::error::Result;
use crate::runtime::cpu::{Cpu, cores};

/// The back end as it is compiled for one instruction set.
struct Dispatch {
    name: &'static str,
    lanes: usize,
    trainer: fn(&State, NonZeroUsize) -> Result<Box<dyn Trainer>>,
    one_core_limit: fn() -> f64,
}

struct MakeDispatch;

impl WithIsa for MakeDispatch {
    type Output = Dispatch;

    fn with<I: Isa>(&self) -> Dispatch {
        Dispatch {
            name: I::NAME,
            lanes: I::V::LEN,
            trainer: |state, threads| Ok(Box::new(CpuTrainer::<I>::new(state, threads)?)),
            one_core_limit: limit::one_core::<I>,
        }
    }
}

impl Dispatch {
    fn best() -> Self {
        let best = isa::on_each(&MakeDispatch).into_iter().find_map(|isa| isa.output);
        best.expect("the portable code runs anywhere")
    }
}

impl Cpu {
    /// The name of the best instruction set that this CPU has.
    pub(crate) fn instruction_set(&self) -> &'static str {
        Dispatch::best().name
    }

    /// Pairs that give each thread one full batch.
    pub(super) fn granule(&self) -> u32 {
        (Dispatch::best().lanes * self.threads.get()) as u32
    }

    pub(super) fn trainer(&self, state: &State) -> Result<Box<dyn Trainer>> {
        (Dispatch::best().trainer)(state, self.threads)
    }

    /// Int8 operations per second, two to a multiply-add: one core's, times the threads that have a core.
    /// The loop holds ten accumulators and, for each, `vpdpbusd`, `sdot`, or on AVX2 `vpmaddubsw`, `vpmaddwd` and
    /// `vpaddd`.
    pub(super) fn int8_limit(&self) -> f64 {
        (Dispatch::best().one_core_limit)() * self.threads.min(cores()).get() as f64
    }
}
