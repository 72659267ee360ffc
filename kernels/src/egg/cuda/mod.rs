//! The CUDA back end, for Ampere and later. NVRTC compiles its kernels for each width.
#![allow(unsafe_code)]
#![allow(clippy::type_complexity, reason = "a kernel's type lists its parameters")]

mod forward;
mod limit;
mod packing;
#[cfg(test)]
mod tests;
mod tiling;
mod trainer;

use brood_egg::State;

use self::tiling::GRANULE_PAIRS;
use super::Trainer;
use crate::error::Result;
use crate::runtime::cuda::{Build, Gpu, Source, source};

const HEADERS: &[Source] = &[
    source!("activations.cuh"),
    source!("batch.cuh"),
    source!("gemm.cuh"),
    source!("noise.cuh"),
    source!("perturbation.cuh"),
    source!("stash.cuh"),
    source!("tensor_core.cuh"),
    source!("weight_stream.cuh"),
];

fn new_build() -> Build {
    Build::new(HEADERS)
}

impl Gpu {
    pub(super) fn granule(&self) -> u32 {
        (self.limits.multiprocessors * GRANULE_PAIRS) as u32
    }

    pub(super) fn trainer(&self, state: &State) -> Result<Box<dyn Trainer>> {
        Ok(Box::new(trainer::GpuTrainer::new(self, state)?))
    }
}
