//! Copies and device buffers.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DeviceRepr};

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
