//! The CUDA back end, for Ampere and later. `device/` holds the kernels, which NVRTC compiles for each width.
#![allow(unsafe_code)]

mod bandwidth;
mod compile;
mod decode;
mod forward;
mod launch;
mod layout;
mod library;
mod limit;
mod nccl;
mod nvrtc;
mod plan;
mod probe;
#[cfg(test)]
mod tests;
mod trainer;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use brood_egg::State;
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError};

use crate::error::{Error, Result};
use crate::trainer::Trainer;
use nvrtc::Nvrtc;
use plan::{BLOCK_PAIRS, Limits};
pub(crate) use probe::count;
pub use trainer::GpuVotes;

/// From this version on, a graph keeps the overlap of the launches that it records.
const OVERLAPPING_DRIVER: i32 = 12030;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Self::Device("the GPU is out of memory; stop other programs on it, or train a smaller model".into())
            }
            code => Self::Device(format!("the GPU failed with {code:?}")),
        }
    }
}

/// One GPU, known to be usable.
#[derive(Clone)]
pub(crate) struct Gpu {
    context: Arc<CudaContext>,
    nvrtc: &'static Nvrtc,
    model: String,
    /// NVRTC's name for the instruction set.
    architecture: String,
    limits: Limits,
    kernel_cache: Option<PathBuf>,
    /// Whether a decoding kernel may start before the last has ended.
    overlaps: bool,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize, cache_dir: Option<&Path>) -> Result<Self> {
        Self::try_open(ordinal, cache_dir)
            .map_err(|error| Error::Device(format!("cuda:{ordinal} is unusable: {error}; or pass --device cpu")))
    }

    fn try_open(ordinal: usize, cache_dir: Option<&Path>) -> Result<Self> {
        let context = CudaContext::new(ordinal)?;
        // SAFETY: every buffer is used only on the stream that allocated it.
        unsafe { context.disable_event_tracking() };
        let (model, (major, minor)) = (context.name()?, context.compute_capability()?);
        if major < 8 {
            let cause = format!("{model} has compute capability {major}.{minor}");
            return Err(Error::Device(format!("{cause}; use a GPU of 8.0 (Ampere) or later")));
        }
        let warpgroups = major == 9;
        let limits = Limits {
            warpgroups,
            multiprocessors: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            memory_bytes: usize::MAX,
        };
        Ok(Self {
            nvrtc: Nvrtc::get(probe::driver_major()?, 10 * major + minor)?,
            architecture: format!("sm_{major}{minor}{}", if warpgroups { "a" } else { "" }),
            kernel_cache: cache_dir.map(|dir| dir.join("kernels")),
            overlaps: major >= 9 && probe::driver_version()? >= OVERLAPPING_DRIVER,
            context,
            model,
            limits,
        })
    }

    pub(crate) fn name(&self) -> String {
        format!("cuda:{} ({})", self.context.ordinal(), self.model)
    }

    pub(crate) fn granule(&self) -> u32 {
        (self.limits.multiprocessors * BLOCK_PAIRS) as u32
    }

    pub(crate) fn trainer(&self, state: &State) -> Result<Box<dyn Trainer>> {
        Ok(Box::new(trainer::GpuTrainer::new(self, state)?))
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.context.mem_get_info()?.0.min(self.limits.memory_bytes))
    }
}
