//! NVIDIA GPUs from Ampere on. The driver, NVRTC and NCCL are loaded at run time, so one binary runs with or without.
#![allow(unsafe_code)]

mod compile;
mod launch;
mod library;
mod memory;
mod nccl;
mod nvrtc;
mod probe;
mod tensor_map;
#[cfg(test)]
pub(crate) mod testing;
mod timing;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError};

pub(crate) use self::compile::{Build, Source, source};
pub(crate) use self::launch::{Arguments, DeviceType, Grid, Kernel, Launch, Ptr, device_types, launch};
pub(crate) use self::memory::{PeerBuffer, Scratch, bind, download};
use self::nvrtc::Nvrtc;
pub(crate) use self::probe::count;
pub(crate) use self::tensor_map::TensorMap;
pub(crate) use self::timing::median_seconds;
use crate::error::{Error, OptionName, Result};

/// From this version on, a graph keeps the overlap of the launches that it records.
const PDL_GRAPHS_DRIVER: i32 = 12030;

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

/// A trainer's votes in its GPU's memory.
pub struct GpuVotes<'a>(pub(crate) &'a mut PeerBuffer<i64>);

/// What a GPU offers. Tests lower these, to run the code for smaller cards.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Whether it has Hopper's `wgmma` and TMA.
    pub(crate) has_wgmma: bool,
    pub(crate) multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub(crate) shared_bytes: usize,
    /// The most memory to plan with, however much is free.
    pub(crate) memory_bytes: usize,
}

/// One GPU, known to be usable.
#[derive(Clone)]
pub(crate) struct Gpu {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) nvrtc: &'static Nvrtc,
    pub(crate) model: String,
    /// NVRTC's name for the instruction set.
    pub(crate) architecture: String,
    pub(crate) limits: Limits,
    pub(crate) kernel_cache: Option<PathBuf>,
    /// Whether it has programmatic dependent launch (PDL), by which a kernel starts before the last has ended.
    pub(crate) has_pdl: bool,
    /// Set once NCCL has failed to let go of it.
    pub(crate) is_stuck: Arc<AtomicBool>,
}

impl Gpu {
    pub(crate) fn open(ordinal: usize, cache_dir: Option<&Path>) -> Result<Self> {
        let cpu = OptionName("device").set_to("cpu");
        Self::try_open(ordinal, cache_dir)
            .map_err(|error| Error::Device(format!("cuda:{ordinal} is unusable: {error}; or pass {cpu}")))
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
        let has_wgmma = major == 9;
        let limits = Limits {
            has_wgmma,
            multiprocessors: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_bytes: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            memory_bytes: usize::MAX,
        };
        Ok(Self {
            nvrtc: Nvrtc::get(probe::driver_major()?, 10 * major + minor)?,
            architecture: format!("sm_{major}{minor}{}", if has_wgmma { "a" } else { "" }),
            kernel_cache: cache_dir.map(|dir| dir.join("kernels")),
            has_pdl: major >= 9 && probe::driver_version()? >= PDL_GRAPHS_DRIVER,
            is_stuck: Arc::default(),
            context,
            model,
            limits,
        })
    }

    pub(crate) fn name(&self) -> String {
        format!("cuda:{} ({})", self.context.ordinal(), self.model)
    }

    pub(crate) fn free_bytes(&self) -> Result<usize> {
        Ok(self.context.mem_get_info()?.0.min(self.limits.memory_bytes))
    }
}
