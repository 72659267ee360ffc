//! A model's allocations on the GPU.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult::CUDA_ERROR_OUT_OF_MEMORY};
use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, DriverError, ValidAsZeroBits};

use crate::error::{Error, Result};
use crate::runtime::cuda::Gpu;

/// Freed memory that stays with the process.
const KEPT_BYTES: u64 = 2 << 30;

/// Room for `len` values, with any contents.
pub(super) fn allocate<T: DeviceRepr>(stream: &Arc<CudaStream>, len: usize) -> Result<CudaSlice<T>> {
    // SAFETY: only numbers are kept here, and any bits are a number.
    unsafe { stream.alloc(len.max(1)) }.map_err(|error| match error {
        DriverError(CUDA_ERROR_OUT_OF_MEMORY) => Error::Usage(
            "the GPU has no memory left for the model; stop other programs on it, or use a smaller model".into(),
        ),
        error => error.into(),
    })
}

pub(super) fn zeros<T: DeviceRepr + ValidAsZeroBits>(stream: &Arc<CudaStream>, len: usize) -> Result<CudaSlice<T>> {
    let mut buffer = allocate(stream, len)?;
    stream.memset_zeros(&mut buffer)?;
    Ok(buffer)
}

/// The source is pageable memory, which the driver has read when this returns.
pub(super) fn upload<T: DeviceRepr>(stream: &Arc<CudaStream>, values: &[T]) -> Result<CudaSlice<T>> {
    let mut buffer = allocate(stream, values.len())?;
    if !values.is_empty() {
        stream.memcpy_htod(values, &mut buffer)?;
    }
    Ok(buffer)
}

/// Caches are allocated and freed as sequences come, grow and go. Left alone, the driver unmaps them at each wait.
pub(super) fn keep_freed_memory(gpu: &Gpu) -> Result<()> {
    if gpu.context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
        return Ok(());
    }
    let (mut pool, mut bytes) = (std::ptr::null_mut(), KEPT_BYTES);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pointers are to live values, of the types that the driver documents.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, gpu.context.cu_device()).result()?;
        Ok(sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut bytes).cast()).result()?)
    }
}
