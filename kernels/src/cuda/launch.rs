//! Launching and timing a kernel, and device buffers that grow with the work.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaFunction, CudaModule, CudaSlice, CudaStream, DevicePtr, DeviceRepr, LaunchConfig};

use crate::error::Result;

/// A kernel with the block that it was written for.
pub(super) struct Kernel {
    pub(super) function: CudaFunction,
    threads: u32,
    shared_bytes: u32,
}

impl Kernel {
    pub(super) fn new(module: &Arc<CudaModule>, name: &str, threads: usize, shared_bytes: usize) -> Result<Self> {
        let function = module.load_function(name)?;
        function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as i32)?;
        Ok(Self { function, threads: threads as u32, shared_bytes: shared_bytes as u32 })
    }

    pub(super) fn config(&self, [x, y]: [usize; 2]) -> LaunchConfig {
        let grid_dim = (x as u32, y as u32, 1);
        LaunchConfig { grid_dim, block_dim: (self.threads, 1, 1), shared_mem_bytes: self.shared_bytes }
    }
}

/// `launch!(stream, kernel, [blocks in x, in y], arguments...)`. It needs an `unsafe` block, which vouches that the
/// arguments are the kernel's and that the buffers are large enough for the grid.
macro_rules! launch {
    ($stream:expr, $kernel:expr, $grid:expr, $($argument:expr),+) => {{
        use cudarc::driver::PushKernelArg;
        $stream.launch_builder(&$kernel.function)$(.arg($argument))+.launch($kernel.config($grid)).map(drop)
    }};
}
pub(super) use launch;

/// Lets kernels take these structures. Each must be `repr(C)`, and hold only numbers.
macro_rules! device_repr {
    ($($name:ty),+) => {$(
        // SAFETY: it is `repr(C)`, and holds only numbers.
        unsafe impl cudarc::driver::DeviceRepr for $name {}
    )+};
}
pub(super) use device_repr;

/// A buffer's address, to go in a kernel's structure.
pub(super) fn address<T>(buffer: &CudaSlice<T>) -> u64 {
    buffer.device_ptr(buffer.stream()).0
}

/// Copies from the device, once all earlier work on the stream is done.
pub(super) fn download<T: DeviceRepr>(stream: &Arc<CudaStream>, buffer: &impl DevicePtr<T>) -> Result<Vec<T>> {
    let values = stream.clone_dtoh(buffer)?;
    stream.synchronize()?;
    Ok(values)
}

/// The median of five timings of the work that `start` puts on an idle stream.
pub(super) fn median_seconds(stream: &CudaStream, mut start: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut seconds = [0.0; 5];
    stream.synchronize()?;
    for seconds in &mut seconds {
        let began = Instant::now();
        start()?;
        stream.synchronize()?;
        *seconds = began.elapsed().as_secs_f64();
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[2])
}

/// Call this before a buffer is freed. Freeing is the one call before which cudarc does not make the context current,
/// and this thread may be new.
pub(super) fn bind(stream: &CudaStream) {
    let context = stream.context();
    context.record_err(context.bind_to_thread());
}

/// Device memory that is reused from step to step, and replaced when the work outgrows it.
pub(super) struct Scratch<T>(Option<CudaSlice<T>>);

impl<T> Default for Scratch<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: DeviceRepr> Scratch<T> {
    /// Room for at least `len` values, with any contents.
    pub(super) fn reserve(&mut self, stream: &Arc<CudaStream>, len: usize) -> Result<&mut CudaSlice<T>> {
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
    pub(super) fn upload(&mut self, stream: &Arc<CudaStream>, values: &[T]) -> Result<&CudaSlice<T>> {
        let buffer = self.reserve(stream, values.len())?;
        stream.memcpy_htod(values, buffer)?;
        Ok(buffer)
    }
}
