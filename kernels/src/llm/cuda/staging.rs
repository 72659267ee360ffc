//! The pinned staging buffer, from which kernels read a pass and to which they write its tokens. So a pass costs the
//! host one launch and one wait, and no copy.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, result, sys};

use super::arguments::PassTables;
use super::launcher::Launcher;
use super::memory::allocate;
use super::{ROWS, THREADS};
use crate::error::Result;
use crate::llm::pass::{Chunk, LogitsRow, MAX_LOGITS_ROWS, Pass, Row, Sampled};
use crate::runtime::cuda::{Build, Kernel, Ptr, bind, device_types, launch, source};

/// `Staging` in `staging.cu`.
#[repr(C)]
struct StagedPass {
    rows: [Row; ROWS],
    chunks: [Chunk; ROWS],
    logits_rows: [LogitsRow; MAX_LOGITS_ROWS],
}

device_types!(StagedPass = "Staging");

#[repr(C)]
struct Pinned {
    pass: StagedPass,
    sampled: [Sampled; MAX_LOGITS_ROWS],
}

pub(super) struct StagingKernels {
    receive: Kernel<(PassTables, Ptr<StagedPass>, u32, u32, u32)>,
}

impl StagingKernels {
    pub(super) fn declare(build: &mut Build) -> Self {
        let constants = [("THREADS", THREADS), ("MAX_ROWS", ROWS), ("MAX_LOGITS_ROWS", MAX_LOGITS_ROWS)];
        Self { receive: build.module(source!("staging.cu"), &constants).kernel("receive_pass", THREADS, 0) }
    }
}

pub(super) struct Staging {
    /// With unified addressing, the GPU finds pinned memory at the host's address.
    pinned: *mut Pinned,
    rows: CudaSlice<Row>,
    chunks: CudaSlice<Chunk>,
    logits_rows: CudaSlice<LogitsRow>,
    stream: Arc<CudaStream>,
}

// SAFETY: it owns the memory, which is tied to no thread.
unsafe impl Send for Staging {}

impl Staging {
    pub(super) fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let (rows, chunks) = (allocate(stream, ROWS)?, allocate(stream, ROWS)?);
        let logits_rows = allocate(stream, MAX_LOGITS_ROWS)?;
        // SAFETY: the memory is as large as `Pinned`, aligned to a page, and zeros are valid for all its numbers.
        unsafe {
            let pinned = result::malloc_host(size_of::<Pinned>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?.cast::<Pinned>();
            pinned.write_bytes(0, 1);
            Ok(Self { pinned, rows, chunks, logits_rows, stream: stream.clone() })
        }
    }

    pub(super) fn tables(&self, memories: Ptr<u64>, memories_per_slot: usize) -> PassTables {
        PassTables {
            rows: Ptr::to(&self.rows),
            chunks: Ptr::to(&self.chunks),
            logits_rows: Ptr::to(&self.logits_rows),
            memories,
            memories_per_slot: memories_per_slot as u64,
        }
    }

    pub(super) fn sampled(&self) -> Ptr<Sampled> {
        Ptr::new(self.pinned as u64 + std::mem::offset_of!(Pinned, sampled) as u64)
    }

    /// Leaves a pass for the kernels that `launch` starts, and waits for their tokens.
    pub(super) fn exchange(&self, pass: &Pass, launch: impl FnOnce() -> Result<()>) -> Result<Vec<Sampled>> {
        // SAFETY: no kernel runs, since every exchange waits for its own, and no other thread can have the buffer.
        let staged = unsafe { &mut (*self.pinned).pass };
        staged.rows[..pass.rows.len()].copy_from_slice(&pass.rows);
        staged.chunks[..pass.chunks.len()].copy_from_slice(&pass.chunks);
        staged.logits_rows[..pass.logits_rows.len()].copy_from_slice(&pass.logits_rows);
        let launched = launch();
        self.stream.synchronize()?;
        launched?;
        // SAFETY: as above.
        Ok(unsafe { &*self.pinned }.sampled[..pass.logits_rows.len()].to_vec())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        bind(&self.stream);
        // SAFETY: the driver allocated it, and no kernel runs.
        self.stream.context().record_err(unsafe { result::free_host(self.pinned.cast()) });
    }
}

impl Launcher<'_> {
    pub(super) fn receive_pass(&self) -> Result<()> {
        let grid = [self.shape.rows.div_ceil(THREADS), 1];
        let [rows, chunks, logits_rows] =
            [self.shape.rows, self.shape.chunks, self.shape.logits_rows].map(|n| n as u32);
        let staged = Ptr::new(self.backend.staging.pinned as u64);
        // SAFETY: the tables have room for the largest pass.
        unsafe { launch!(self, self.kernels.staging.receive, grid, self.tables, staged, rows, chunks, logits_rows) }
    }
}
