//! The all-reduce between GPUs, through an NCCL that is loaded at run time.
//!
//! Communicators do not block: every wait is a poll that can give up, and giving up aborts the communicator.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use libloading::Library;

use super::library::{self, function};
use super::{Gpu, Ptr};
use crate::error::{Error, Result};
use crate::runtime::all_reduce::{Group, Votes, gave_up};

type Handle = *mut c_void;

const IN_PROGRESS: c_int = 7;
const INT64: c_int = 4;
const SUM: c_int = 0;

/// 2.14 is the first with communicators that do not block.
const MIN_VERSION: Version = Version(21_400);

/// `ncclCommAbort` joins NCCL's threads and waits for its streams, and after a peer's death either may never end.
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// As `ncclGetVersion` gives it: 22707 is 2.27.7, and 2804 is 2.8.4.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Version(c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let major_unit = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major_unit, self.0 % major_unit / 100, self.0 % 100)
    }
}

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
    version: Version,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, *mut c_void) -> c_int,
    status: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Handle) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
}

impl Nccl {
    fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nccl>> = OnceLock::new();
        LOADED.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    /// The first NCCL that is new enough.
    fn load() -> Result<Self> {
        let mut found = "found no libnccl.so.2".to_owned();
        for (library, _) in library::candidates(&["libnccl.so.2".to_owned()]) {
            let mut version = Version(0);
            // SAFETY: the type is that of nccl.h, and the pointer is to a live integer.
            unsafe {
                function::<unsafe extern "C" fn(*mut c_int) -> c_int>(library, "ncclGetVersion")?(&mut version.0)
            };
            if version >= MIN_VERSION {
                return Self::bind(library, version);
            }
            found = format!("found only NCCL {version}, and needs {MIN_VERSION} or later");
        }
        Err(Error::Device(format!("{found}; run `pip install --upgrade nvidia-nccl-cu13`, or the same with cu12")))
    }

    fn bind(library: &'static Library, version: Version) -> Result<Self> {
        // SAFETY: the types are those of nccl.h.
        unsafe {
            Ok(Self {
                version,
                unique_id: function(library, "ncclGetUniqueId")?,
                init: function(library, "ncclCommInitRankConfig")?,
                all_reduce: function(library, "ncclAllReduce")?,
                status: function(library, "ncclCommGetAsyncError")?,
                abort: function(library, "ncclCommAbort")?,
                describe: function(library, "ncclGetErrorString")?,
                last_error: function(library, "ncclGetLastError")?,
            })
        }
    }

    /// Whether a call has finished, or its failure.
    fn finished(&self, status: c_int) -> Result<bool> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(status == 0);
        }
        // SAFETY: both are static strings. The last error is the process's, so it needs no communicator.
        let [kind, detail] = unsafe {
            [(self.describe)(status), (self.last_error)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy().into_owned())
        };
        let mut message = format!("NCCL {} failed: {kind}", self.version);
        if !detail.trim().is_empty() {
            message += &format!("; its last error is: {}", detail.trim());
        }
        Err(Error::Device(message))
    }
}

/// Where NCCL has put a communicator. It is boxed, since NCCL may keep its address while it connects.
struct HandleSlot(Handle);

// SAFETY: NCCL lets any thread use a communicator, one at a time, and a slot has one owner.
unsafe impl Send for HandleSlot {}

struct Communicator {
    nccl: &'static Nccl,
    context: Arc<CudaContext>,
    /// That of its [`Gpu`].
    is_stuck: Arc<AtomicBool>,
    /// `None` once aborted.
    slot: Option<Box<HandleSlot>>,
}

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
        let mut config = Config { size, magic: 0xcafe_beef, version: MIN_VERSION.0 as u32, blocking: 0 };
        let mut slot = Box::new(HandleSlot(ptr::null_mut()));
        self.context.bind_to_thread()?;
        // SAFETY: the pointers are live, and the slot outlives the communicator.
        let status = unsafe { (nccl.init)(&mut slot.0, ranks as c_int, UniqueId(id), rank as c_int, &mut config) };
        let communicator =
            Communicator { nccl, context: self.context.clone(), is_stuck: self.is_stuck.clone(), slot: Some(slot) };
        nccl.finished(status)?;
        communicator.wait(give_up, || Ok(true))?;
        Ok(Box::new(communicator))
    }

    pub(crate) fn check_not_stuck(&self) -> Result<()> {
        if !self.is_stuck.load(Relaxed) {
            return Ok(());
        }
        let seconds = ABORT_TIMEOUT.as_secs();
        Err(Error::Device(format!(
            "NCCL has not let go of {} in {seconds} s, so only a new process can use that GPU",
            self.name()
        )))
    }
}

impl Communicator {
    fn handle(&self) -> Result<Handle> {
        self.slot.as_ref().map(|slot| slot.0).ok_or_else(gave_up)
    }

    /// Polls until NCCL has nothing in progress and `done` holds.
    fn wait(&self, give_up: &dyn Fn() -> bool, done: impl Fn() -> Result<bool>) -> Result<()> {
        let handle = self.handle()?;
        let start = Instant::now();
        loop {
            let mut status = 0;
            // SAFETY: the communicator has not been aborted, and the pointer is to a live integer.
            self.nccl.finished(unsafe { (self.nccl.status)(handle, &mut status) })?;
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
        let handle = self.handle()?;
        let at = Ptr::to(votes.0).address();
        let stream = votes.0.stream();
        self.context.bind_to_thread()?;
        // SAFETY: the votes stay borrowed until NCCL has finished with them or is aborted.
        let status =
            unsafe { (self.nccl.all_reduce)(at, at, votes.0.len(), INT64, SUM, handle, stream.cu_stream().cast()) };
        self.nccl.finished(status)?;
        self.wait(give_up, || Ok(true))?; // only then is NCCL's kernel on the stream
        let event = stream.record_event(None)?;
        self.wait(give_up, || Ok(event.try_is_complete()?))
    }

    /// Also ends a kernel of NCCL's that waits for a lost rank, so that the stream runs on.
    fn abort(&mut self) {
        let Some(slot) = self.slot.take().filter(|slot| !slot.0.is_null()) else { return };
        let abort = self.nccl.abort;
        let context = self.context.clone();
        let (has_ended, ended) = mpsc::sync_channel(1);
        let _ = std::thread::Builder::new().name("nccl-abort".into()).spawn(move || {
            // The closure owns the whole slot, until the abort has joined any thread that writes to it.
            let slot = slot;
            if context.bind_to_thread().is_ok() {
                // SAFETY: the handle is live, and is never used again.
                unsafe { abort(slot.0) };
                let _ = has_ended.send(());
            }
        });
        if ended.recv_timeout(ABORT_TIMEOUT).is_err() {
            self.is_stuck.store(true, Relaxed);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_read_in_both_numberings() {
        assert_eq!([2804, 21_210, 22_707].map(|code| Version(code).to_string()), ["2.8.4", "2.12.10", "2.27.7"]);
    }
}
