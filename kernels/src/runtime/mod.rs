//! What every kernel needs of a device, whichever model it computes.

pub(crate) mod all_reduce;
pub(crate) mod cpu;
pub(crate) mod cuda;
mod device;
mod nvtx;

pub use all_reduce::{Group, Votes};
pub use cuda::GpuVotes;
pub(crate) use device::Hardware;
pub use device::{Device, DeviceChoice, DeviceOptions};
pub use nvtx::ProfilerRange;
