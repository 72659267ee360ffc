//! A map of a file that survives the file being cut short.
//!
//! Reading a page that the file no longer has raises SIGBUS, which would end the process with no word of why. The
//! handler here puts zeros in the whole map's place and marks it as lost. The reader then runs on to where a
//! [`super::Watch`] finds the mark, throws the result away and names the cause.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, mem, ptr};

use memmap2::Mmap;

/// A signal handler can neither lock nor follow a list that grows. A worker has two maps.
static SLOTS: [Slot; 1024] = [const { Slot::free() }; 1024];
/// The handler before this one, which is Rust's for stack overflows.
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// The addresses of one map. It is taken while `start` is not 0, and in force while `len` is not.
struct Slot {
    start: AtomicUsize,
    len: AtomicUsize,
    is_lost: AtomicBool,
}

impl Slot {
    const fn free() -> Self {
        Self { start: AtomicUsize::new(0), len: AtomicUsize::new(0), is_lost: AtomicBool::new(false) }
    }
}

pub(super) struct Mapping {
    map: Mmap,
    slot: &'static Slot,
}

impl Mapping {
    pub(super) fn new(map: Mmap) -> io::Result<Self> {
        EARLIER_HANDLER.get_or_init(install_handler);
        let start = map.as_ptr() as usize;
        let take = |slot: &&Slot| slot.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok();
        let slot = SLOTS.iter().find(take).ok_or_else(|| io::Error::other("too many corpora are open at once"))?;
        slot.is_lost.store(false, SeqCst);
        slot.len.store(map.len(), SeqCst);
        Ok(Self { map, slot })
    }

    /// Whether a page could not be read, since when all of the map reads as zeros.
    pub(super) fn is_lost(&self) -> bool {
        self.slot.is_lost.load(SeqCst)
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.slot.len.store(0, SeqCst);
        self.slot.start.store(0, SeqCst);
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, both pointers are to locals, and the handler has the signature that
    // `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        let mut earlier: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

/// When it returns, the instruction that faulted runs again.
extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() } as usize;
    for slot in &SLOTS {
        let start = slot.start.load(SeqCst);
        let len = slot.len.load(SeqCst);
        if start != 0 && (start..start + len).contains(&address) && slot.start.load(SeqCst) == start {
            slot.is_lost.store(true, SeqCst);
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
            // SAFETY: the range is exactly a map that this thread was reading, so it is live, and it stays readable.
            if unsafe { libc::mmap(start as *mut c_void, len, libc::PROT_READ, flags, -1, 0) } != libc::MAP_FAILED {
                return;
            }
        }
    }
    // The fault is not a corpus's, so it goes to whoever would have had it.
    // SAFETY: the action is one that the kernel gave, and the call may be made in a handler.
    unsafe {
        if let Some(earlier) = EARLIER_HANDLER.get() {
            libc::sigaction(signal, earlier, ptr::null_mut());
        }
    }
}
