//! Kernels with typed arguments, and their launch.
//!
//! A [`Kernel`] names the types of its parameters. The Rust compiler holds each [`launch!`] to those, and NVRTC holds
//! them to the kernel's source: `compile.rs` appends a `static_assert` on its signature, and one on each struct's size.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUlaunchAttributeID};
use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, DevicePtr};

use crate::error::Result;

/// A type that Rust and CUDA lay out alike.
pub(crate) trait DeviceType {
    /// Its name in CUDA.
    fn cuda_name() -> String;

    /// What must hold in CUDA for the two layouts to agree.
    fn cuda_condition() -> String
    where
        Self: Sized,
    {
        format!("sizeof({}) == {}", Self::cuda_name(), size_of::<Self>())
    }
}

/// Declares structs that kernels take, as `Type` or `Type = "its name in CUDA"`. Each must be `repr(C)`, and hold only
/// numbers and [`Ptr`]s.
macro_rules! device_types {
    ($($name:ty $(= $cuda:literal)?),+ $(,)?) => {$(
        impl crate::runtime::cuda::DeviceType for $name {
            fn cuda_name() -> String {
                [$($cuda,)? stringify!($name)][0].into()
            }
        }

        // SAFETY: it is `repr(C)`, and holds only numbers.
        unsafe impl cudarc::driver::DeviceRepr for $name {}
    )+};
}
pub(crate) use device_types;

macro_rules! numbers {
    ($($name:ty = $cuda:literal),+) => {$(
        impl DeviceType for $name {
            fn cuda_name() -> String {
                $cuda.into()
            }
        }
    )+};
}
numbers!(i8 = "i8", u8 = "u8", i16 = "short", i32 = "int", u32 = "u32", i64 = "i64", u64 = "u64", f32 = "float");
numbers!([f32; 2] = "float2");

/// An address on the device. The default is null.
#[repr(transparent)]
pub(crate) struct Ptr<T>(u64, PhantomData<T>);

impl<T> Ptr<T> {
    pub(crate) fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The start of a buffer.
    pub(crate) fn to(buffer: &CudaSlice<T>) -> Self {
        Self::new(buffer.device_ptr(buffer.stream()).0)
    }

    pub(crate) fn address(self) -> u64 {
        self.0
    }

    /// The address `count` values further on.
    pub(crate) fn offset(self, count: usize) -> Self {
        Self::new(self.0 + (count * size_of::<T>()) as u64)
    }

    pub(crate) fn cast<U>(self) -> Ptr<U> {
        Ptr::new(self.0)
    }
}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Default for Ptr<T> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl<T: DeviceType> DeviceType for Ptr<T> {
    fn cuda_name() -> String {
        T::cuda_name() + "*"
    }

    fn cuda_condition() -> String {
        T::cuda_condition()
    }
}

/// A tuple of a kernel's arguments.
pub(crate) trait Arguments {
    /// Each one's type in CUDA, and the condition on its layout.
    fn cuda_types() -> Vec<(String, String)>;

    /// A pointer to each, as the driver takes them.
    fn pointers(&self) -> impl AsMut<[*mut c_void]>;
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[allow(non_snake_case)]
        impl<$first: DeviceType, $($rest: DeviceType),*> Arguments for ($first, $($rest),*) {
            fn cuda_types() -> Vec<(String, String)> {
                vec![($first::cuda_name(), $first::cuda_condition()), $(($rest::cuda_name(), $rest::cuda_condition())),*]
            }

            fn pointers(&self) -> impl AsMut<[*mut c_void]> {
                let ($first, $($rest),*) = self;
                [std::ptr::from_ref($first).cast_mut().cast(), $(std::ptr::from_ref($rest).cast_mut().cast()),*]
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H);

/// A kernel's entry point, with the block that it was written for. It is usable once its `Build` is loaded.
pub(crate) struct Entry {
    pub(super) name: &'static str,
    pub(super) function: OnceLock<CudaFunction>,
    pub(super) threads: usize,
    /// Its dynamic shared memory, unless a launch says otherwise.
    pub(super) shared_bytes: usize,
}

/// A kernel whose parameters have the types of the tuple `A`.
pub(crate) struct Kernel<A>(pub(super) Arc<Entry>, pub(super) PhantomData<fn(A)>);

impl<A> Kernel<A> {
    pub(crate) fn shared_bytes(&self) -> usize {
        self.0.shared_bytes
    }
}

/// How to launch a kernel.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    /// In x and in y.
    pub(crate) blocks: [usize; 2],
    /// Each block's dynamic shared memory, if that is not the kernel's usual.
    pub(crate) shared_bytes: Option<usize>,
    /// Programmatic dependent launch (PDL): the kernel may start while the one before it still runs.
    pub(crate) starts_early: bool,
}

impl From<[usize; 2]> for Grid {
    fn from(blocks: [usize; 2]) -> Self {
        Self { blocks, shared_bytes: None, starts_early: false }
    }
}

/// A stream, or something that decides more of a launch before it hands that to a stream.
pub(crate) trait Launch {
    /// # Safety
    /// The memory that the arguments point to must be large enough for the grid, and outlive the kernel.
    unsafe fn launch<A: Arguments>(&self, kernel: &Kernel<A>, grid: Grid, arguments: A) -> Result<()>;
}

impl Launch for CudaStream {
    unsafe fn launch<A: Arguments>(&self, kernel: &Kernel<A>, grid: Grid, arguments: A) -> Result<()> {
        let mut early_start = sys::CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        early_start.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0] as u32,
            gridDimY: grid.blocks[1] as u32,
            gridDimZ: 1,
            blockDimX: kernel.0.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes.unwrap_or(kernel.0.shared_bytes) as u32,
            hStream: self.cu_stream(),
            attrs: &mut early_start,
            numAttrs: grid.starts_early.into(),
        };
        let function = kernel.0.function.get().expect("a build is loaded before its kernels run").cu_function();
        let mut pointers = arguments.pointers();
        self.context().bind_to_thread()?;
        // SAFETY: the types are the kernel's, the driver copies all of this before it returns, and the caller vouches
        // for the memory.
        let status =
            unsafe { sys::cuLaunchKernelEx(&config, function, pointers.as_mut().as_mut_ptr(), std::ptr::null_mut()) };
        Ok(status.result()?)
    }
}

/// `launch!(stream, kernel, [blocks in x, in y], arguments...)`. It needs an `unsafe` block: see [`Launch::launch`].
macro_rules! launch {
    ($stream:expr, $kernel:expr, $grid:expr, $($argument:expr),+ $(,)?) => {{
        use crate::runtime::cuda::Launch as _;
        $stream.launch(&$kernel, $grid.into(), ($($argument,)+))
    }};
}
pub(crate) use launch;
