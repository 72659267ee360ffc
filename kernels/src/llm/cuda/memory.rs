//! A model's allocations on the GPU.

use std::sync::Arc;

use cudarc::driver::sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY;
use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, DriverError, ValidAsZeroBits};

use crate::error::{Error, Result};
use crate::llm::kv::Slab;
use crate::runtime::cuda::{Ptr, bind};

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

struct GpuSlab(CudaSlice<u8>);

impl Slab for GpuSlab {
    fn address(&self) -> u64 {
        Ptr::to(&self.0).address()
    }
}

impl Drop for GpuSlab {
    fn drop(&mut self) {
        bind(self.0.stream());
    }
}

/// A slab for the KV pool, unless the GPU is full.
pub(super) fn allocate_slab(stream: &Arc<CudaStream>, bytes: usize) -> Result<Option<Box<dyn Slab>>> {
    match allocate(stream, bytes) {
        Ok(memory) => Ok(Some(Box::new(GpuSlab(memory)))),
        Err(Error::Usage(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
