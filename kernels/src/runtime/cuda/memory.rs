//! Copies and device buffers.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DeviceRepr, ValidAsZeroBits, result};

use crate::error::Result;

/// Copies from the device, once all earlier work on the stream is done.
pub(crate) fn download<T: DeviceRepr>(stream: &Arc<CudaStream>, buffer: &impl DevicePtr<T>) -> Result<Vec<T>> {
    let values = stream.clone_dtoh(buffer)?;
    stream.synchronize()?;
    Ok(values)
}

/// Call this before a buffer is freed. Freeing is the one call before which cudarc does not make the context current,
/// and this thread may be new.
pub(crate) fn bind(stream: &CudaStream) {
    let context = stream.context();
    context.record_err(context.bind_to_thread());
}

/// Device memory that the other GPUs of this process can write to, as NCCL up to 2.22 does in an all-reduce.
///
/// cudarc allocates with `cuMemAllocAsync`, from a pool that enabling peer access does not open. This uses `cuMemAlloc`.
pub(crate) struct PeerBuffer<T>(ManuallyDrop<CudaSlice<T>>);

impl<T: DeviceRepr + ValidAsZeroBits> PeerBuffer<T> {
    pub(crate) fn zeros(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        stream.context().bind_to_thread()?;
        // SAFETY: the allocation has room for `len` values, which are set before any is read.
        let slice = unsafe { stream.upgrade_device_ptr(result::malloc_sync(len * size_of::<T>())?, len) };
        let mut buffer = Self(ManuallyDrop::new(slice));
        stream.memset_zeros(&mut *buffer)?;
        Ok(buffer)
    }
}

impl<T> Deref for PeerBuffer<T> {
    type Target = CudaSlice<T>;

    fn deref(&self) -> &CudaSlice<T> {
        &self.0
    }
}

impl<T> DerefMut for PeerBuffer<T> {
    fn deref_mut(&mut self) -> &mut CudaSlice<T> {
        &mut self.0
    }
}

impl<T> Drop for PeerBuffer<T> {
    fn drop(&mut self) {
        let stream = self.0.stream().clone();
        bind(&stream);
        stream.context().record_err(stream.synchronize());
        // SAFETY: the slice is never used again, its memory came from `cuMemAlloc`, and its stream is idle.
        stream.context().record_err(unsafe { result::free_sync(ManuallyDrop::take(&mut self.0).leak()) });
    }
}

/// Device memory that is reused from step to step, and replaced when the work outgrows it.
pub(crate) struct Scratch<T>(Option<CudaSlice<T>>);

impl<T> Default for Scratch<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: DeviceRepr> Scratch<T> {
    /// Room for at least `len` values, with any contents.
    pub(crate) fn reserve(&mut self, stream: &Arc<CudaStream>, len: usize) -> Result<&mut CudaSlice<T>> {
        if let Some(outgrown) = self.0.take_if(|buffer| buffer.len() < len) {
            bind(stream);
            drop(outgrown);
        }
        let buffer = match self.0.take() {
            Some(buffer) => buffer,
            // SAFETY: only integers are kept here, and any bits are an integer.
            None => unsafe { stream.alloc(len.max(1)) }?,
        };
        Ok(self.0.insert(buffer))
    }

    /// A buffer that starts with `values`. They are in pageable memory, which the driver has read when it returns.
    pub(crate) fn upload(&mut self, stream: &Arc<CudaStream>, values: &[T]) -> Result<&CudaSlice<T>> {
        let buffer = self.reserve(stream, values.len())?;
        stream.memcpy_htod(values, buffer)?;
        Ok(buffer)
    }
}
