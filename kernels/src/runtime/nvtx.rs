//! NVTX ranges, which name stretches of work in Nsight Systems and Nsight Compute.

use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::LazyLock;

/// NVIDIA's profilers name their library in this variable. Without one, a range costs a load and a branch.
static IS_PROFILED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("NVTX_INJECTION64_PATH").is_some());

/// An NVTX range on this thread, which lasts until it is dropped.
#[must_use]
pub struct ProfilerRange(PhantomData<*const ()>);

impl ProfilerRange {
    /// The name is formatted only under a profiler.
    pub fn new(name: impl Display) -> Self {
        if *IS_PROFILED {
            nvtx::range_push!("{name}");
        }
        Self(PhantomData)
    }
}

impl Drop for ProfilerRange {
    fn drop(&mut self) {
        if *IS_PROFILED {
            nvtx::range_pop!();
        }
    }
}
