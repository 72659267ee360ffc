//! Host memory that kernels read a pass from and write its answers to. So a step costs the host one launch and one
//! wait, and no copy.

use std::sync::Arc;

use cudarc::driver::{CudaStream, result, sys};

use super::ROWS;
use crate::cuda::launch::bind;
use crate::decode::pass::{Chosen, PASS_PICKS, Pass, Pick, Row, Run};
use crate::error::Result;

/// `Letters` in `inputs.cu`, and after them the answers.
#[repr(C)]
struct Letters {
    rows: [Row; ROWS],
    runs: [Run; ROWS],
    picks: [Pick; PASS_PICKS],
    chosen: [Chosen; PASS_PICKS],
}

pub(super) struct Mailbox {
    /// With unified addressing, the GPU finds pinned memory at the host's address.
    letters: *mut Letters,
    stream: Arc<CudaStream>,
}

// SAFETY: it owns the memory, which is tied to no thread.
unsafe impl Send for Mailbox {}

impl Mailbox {
    pub(super) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        stream.context().bind_to_thread()?;
        // SAFETY: the memory is as large as `Letters`, aligned to a page, and zeros are valid for all its numbers.
        unsafe {
            let letters = result::malloc_host(size_of::<Letters>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?.cast::<Letters>();
            letters.write_bytes(0, 1);
            Ok(Self { letters, stream: stream.clone() })
        }
    }

    pub(super) fn pass_address(&self) -> u64 {
        self.letters as u64
    }

    pub(super) fn answers_address(&self) -> u64 {
        self.pass_address() + std::mem::offset_of!(Letters, chosen) as u64
    }

    /// Leaves a pass for the kernels that `launch` starts, and waits for their answers.
    pub(super) fn exchange(&self, pass: &Pass, launch: impl FnOnce() -> Result<()>) -> Result<Vec<Chosen>> {
        // SAFETY: no kernel runs, since every exchange waits for its own, and no other thread can have the mailbox.
        let letters = unsafe { &mut *self.letters };
        letters.rows[..pass.rows.len()].copy_from_slice(&pass.rows);
        letters.runs[..pass.runs.len()].copy_from_slice(&pass.runs);
        letters.picks[..pass.picks.len()].copy_from_slice(&pass.picks);
        let launched = launch();
        self.stream.synchronize()?;
        // SAFETY: as above.
        launched.map(|()| unsafe { &*self.letters }.chosen[..pass.picks.len()].to_vec())
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        bind(&self.stream);
        // SAFETY: the driver allocated it, and no kernel runs.
        self.stream.context().record_err(unsafe { result::free_host(self.letters.cast()) });
    }
}
