//! The all-reduce between GPUs, through an NCCL that is loaded at run time.
//!
//! Communicators do not block: every wait is a poll that can give up, and giving up aborts the communicator.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;

use super::library::{self, function};
use super::{Gpu, Ptr};
use crate::error::{Error, Result};
use crate::runtime::all_reduce::{Group, Votes, gave_up};

type Handle = *mut c_void;

const IN_PROGRESS: c_int = 7;
const INT64: c_int = 4;
const SUM: c_int = 0;

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` as of NCCL 2.14. Later versions read `size` bytes of it and use their defaults for the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

struct Nccl {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, *mut c_void) -> c_int,
    status: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Nccl {
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nccl>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let missing = "found no libnccl.so.2; run `pip install nvidia-nccl-cu13`, or the same with cu12";
        let names = ["libnccl.so.2".to_owned()];
        let (library, _) = library::candidates(&names).next().ok_or_else(|| Error::Device(missing.into()))?;
        // SAFETY: the types are those of nccl.h.
        unsafe {
            Ok(Self {
                unique_id: function(library, "ncclGetUniqueId")?,
                init: function(library, "ncclCommInitRankConfig")?,
                all_reduce: function(library, "ncclAllReduce")?,
                status: function(library, "ncclCommGetAsyncError")?,
                abort: function(library, "ncclCommAbort")?,
                describe: function(library, "ncclGetErrorString")?,
            })
        }
    }

    /// Whether a call has finished, or its failure.
    fn finished(&self, status: c_int) -> Result<bool> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(status == 0);
        }
        // SAFETY: NCCL gives a static string for any code.
        let cause = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::Device(format!("NCCL failed: {cause}")))
    }
}

struct Communicator {
    nccl: &'static Nccl,
    context: Arc<CudaContext>,
    /// Null once aborted.
    handle: Handle,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, and every use here is through `&mut self`.
unsafe impl Send for Communicator {}

impl Gpu {
    pub(crate) fn group_id(&self) -> Result<Vec<u8>> {
        let (nccl, mut id) = (Nccl::get()?, UniqueId([0; 128]));
        self.context.bind_to_thread()?;
        // SAFETY: the pointer is to a live id.
        nccl.finished(unsafe { (nccl.unique_id)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    pub(crate) fn join_group(
        &self,
        id: &[u8],
        rank: u32,
        ranks: u32,
        give_up: &dyn Fn() -> bool,
    ) -> Result<Box<dyn Group>> {
        let id = id.try_into().map_err(|_| Error::Usage("a GPU worker can all-reduce only with other GPUs".into()))?;
        let nccl = Nccl::get()?;
        let size = offset_of!(Config, blocking) + size_of::<c_int>();
        let mut config = Config { size, magic: 0xcafe_beef, version: 21_400, blocking: 0 };
        let mut communicator = Box::new(Communicator { nccl, context: self.context.clone(), handle: ptr::null_mut() });
        self.context.bind_to_thread()?;
        // SAFETY: the pointers are live. The handle is boxed, since NCCL may keep its address while it connects.
        nccl.finished(unsafe {
            (nccl.init)(&mut communicator.handle, ranks as c_int, UniqueId(id), rank as c_int, &mut config)
        })?;
        communicator.wait(give_up, || Ok(true))?;
        Ok(communicator)
    }
}

impl Communicator {
    /// Polls until NCCL has nothing in progress and `done` holds.
    fn wait(&mut self, give_up: &dyn Fn() -> bool, done: impl Fn() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        loop {
            let mut status = 0;
            // SAFETY: the communicator has not been aborted, and the pointer is to a live integer.
            self.nccl.finished(unsafe { (self.nccl.status)(self.handle, &mut status) })?;
            if self.nccl.finished(status)? && done()? {
                return Ok(());
            }
            if give_up() {
                return Err(gave_up());
            }
            // A sleep would add to every step, so only a wait that is already long takes one.
            if start.elapsed() < Duration::from_millis(20) {
                std::thread::yield_now();
            } else {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    fn try_all_reduce(&mut self, votes: Votes<'_>, give_up: &dyn Fn() -> bool) -> Result<()> {
        let Votes::Gpu(votes) = votes else { return Err(Error::Usage("a CPU's votes need a group of CPUs".into())) };
        if self.handle.is_null() {
            return Err(gave_up());
        }
        let (at, stream) = (Ptr::to(votes.0).address(), votes.0.stream());
        self.context.bind_to_thread()?;
        // SAFETY: the votes stay borrowed until NCCL has finished with them or is aborted.
        let status = unsafe {
            (self.nccl.all_reduce)(at, at, votes.0.len(), INT64, SUM, self.handle, stream.cu_stream().cast())
        };
        self.nccl.finished(status)?;
        self.wait(give_up, || Ok(true))?; // only then is NCCL's kernel on the stream
        let event = stream.record_event(None)?;
        self.wait(give_up, || Ok(event.try_is_complete()?))
    }

    /// Also ends a kernel of NCCL's that waits for a lost rank, so that the stream runs on.
    fn abort(&mut self) {
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut());
        if !handle.is_null() && self.context.bind_to_thread().is_ok() {
            // SAFETY: the handle is live, and is never used again.
            unsafe { (self.nccl.abort)(handle) };
        }
    }
}

impl Group for Communicator {
    fn all_reduce(&mut self, votes: Votes<'_>, give_up: &dyn Fn() -> bool) -> Result<()> {
        self.try_all_reduce(votes, give_up).inspect_err(|_| self.abort())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
