//! The pinned staging buffer, from which a kernel reads a pass and to which the sampler writes its tokens. So a pass
//! costs the host one launch and one wait, and no copy.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, result, sys};

use super::THREADS;
use super::arguments::PassTables;
use super::launcher::Launcher;
use super::memory::allocate;
use crate::error::Result;
use crate::llm::kv::BlockInit;
use crate::llm::pass::{Chunk, LogitsRow, Pass, Row, RowNoise, Sampled};
use crate::llm::plan::PassSizes;
use crate::runtime::cuda::{Build, Kernel, Ptr, Scratch, bind, device_types, launch, source};

/// The bytes that a thread block of `init_blocks` fills.
const INIT_BYTES: usize = 64 << 10;

device_types!(BlockInit);

pub(super) struct StagingKernels {
    receive: Kernel<(PassTables, PassTables, u32, u32, u32, u32)>,
    init_blocks: Kernel<(Ptr<BlockInit>,)>,
}

impl StagingKernels {
    pub(super) fn declare(build: &mut Build) -> Self {
        let module = build.module(source!("staging.cu"), &[("THREADS", THREADS)]);
        Self {
            receive: module.kernel("receive_pass", THREADS, 0),
            init_blocks: module.kernel("init_blocks", THREADS, 0),
        }
    }
}

/// Pinned host memory. With unified addressing, the GPU finds it at the host's address.
struct Pinned<T> {
    start: *mut T,
    len: usize,
    stream: Arc<CudaStream>,
}

// SAFETY: it owns the memory, which is tied to no thread.
unsafe impl<T> Send for Pinned<T> {}

impl<T: DeviceRepr + Copy> Pinned<T> {
    fn new(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        stream.context().bind_to_thread()?;
        // SAFETY: the memory is as large as is asked for and aligned to a page, and zeros are valid for its numbers.
        unsafe {
            let start = result::malloc_host(len * size_of::<T>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?.cast::<T>();
            start.write_bytes(0, len);
            Ok(Self { start, len, stream: stream.clone() })
        }
    }

    fn pointer(&self) -> Ptr<T> {
        Ptr::new(self.start as u64)
    }

    fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: it owns the memory, and no kernel uses that between passes, since each pass is waited for.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        bind(&self.stream);
        // SAFETY: the driver allocated it, and no kernel runs.
        self.stream.context().record_err(unsafe { result::free_host(self.start.cast()) });
    }
}

/// One of a pass's tables, on the host and on the device.
struct Table<T> {
    staged: Pinned<T>,
    device: CudaSlice<T>,
}

impl<T: DeviceRepr + Copy> Table<T> {
    fn new(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        Ok(Self { staged: Pinned::new(stream, len)?, device: allocate(stream, len)? })
    }

    fn stage(&mut self, values: &[T]) {
        self.staged.as_mut_slice()[..values.len()].copy_from_slice(values);
    }

    fn pointer(&self, is_staged: bool) -> Ptr<T> {
        if is_staged { self.staged.pointer() } else { Ptr::to(&self.device) }
    }
}

pub(super) struct Staging {
    rows: Table<Row>,
    chunks: Table<Chunk>,
    logits_rows: Table<LogitsRow>,
    block_tables: Table<u64>,
    noise: Table<RowNoise>,
    sampled: Pinned<Sampled>,
    inits: Scratch<BlockInit>,
    stream: Arc<CudaStream>,
}

impl Staging {
    pub(super) fn new(stream: &Arc<CudaStream>, sizes: &PassSizes) -> Result<Self> {
        Ok(Self {
            rows: Table::new(stream, sizes.rows)?,
            chunks: Table::new(stream, sizes.rows)?,
            logits_rows: Table::new(stream, sizes.logits_rows)?,
            block_tables: Table::new(stream, 16 * sizes.rows)?,
            noise: Table::new(stream, sizes.rows)?,
            sampled: Pinned::new(stream, sizes.logits_rows)?,
            inits: Scratch::default(),
            stream: stream.clone(),
        })
    }

    /// Makes room for so many entries of block tables, and tells whether that moved them.
    pub(super) fn reserve_block_tables(&mut self, entries: usize) -> Result<bool> {
        let must_grow = entries > self.block_tables.staged.len;
        if must_grow {
            self.block_tables = Table::new(&self.stream, entries)?;
        }
        Ok(must_grow)
    }

    pub(super) fn stage(&mut self, pass: &Pass) {
        self.rows.stage(&pass.rows);
        self.chunks.stage(&pass.chunks);
        self.logits_rows.stage(&pass.logits_rows);
        self.block_tables.stage(&pass.block_tables);
        self.noise.stage(&pass.noise);
    }

    pub(super) fn tables(&self, is_staged: bool, has_noise: bool) -> PassTables {
        PassTables {
            rows: self.rows.pointer(is_staged),
            chunks: self.chunks.pointer(is_staged),
            logits_rows: self.logits_rows.pointer(is_staged),
            block_tables: self.block_tables.pointer(is_staged),
            noise: if has_noise { self.noise.pointer(is_staged) } else { Ptr::default() },
        }
    }

    /// Where the sampler writes.
    pub(super) fn sampled_pointer(&self) -> Ptr<Sampled> {
        self.sampled.pointer()
    }

    /// What it wrote, once the pass has been waited for.
    pub(super) fn sampled(&mut self, rows: usize) -> Vec<Sampled> {
        self.sampled.as_mut_slice()[..rows].to_vec()
    }

    pub(super) fn init_blocks(&mut self, kernels: &StagingKernels, inits: &[BlockInit]) -> Result<()> {
        let most_bytes = inits.iter().map(|init| init.bytes as usize).max().unwrap_or(0);
        let grid = [inits.len(), most_bytes.div_ceil(INIT_BYTES).min(1024)];
        let inits = Ptr::to(self.inits.upload(&self.stream, inits)?);
        // SAFETY: each names whole blocks of the pool, which stay allocated until the stream is past this.
        unsafe { launch!(self.stream, kernels.init_blocks, grid, inits) }
    }
}

impl Launcher<'_> {
    pub(super) fn receive_pass(&self) -> Result<()> {
        let shape = self.shape;
        let grid = [shape.rows.max(shape.table_entries).div_ceil(THREADS), 1];
        let [rows, chunks, logits_rows, blocks] =
            [shape.rows, shape.chunks, shape.logits_rows, shape.table_entries].map(|count| count as u32);
        let staged = self.backend.staging.tables(true, shape.has_noise);
        // SAFETY: the tables have room for the largest pass, and the block tables for this one.
        unsafe {
            launch!(self, self.kernels.staging.receive, grid, self.tables, staged, rows, chunks, logits_rows, blocks)
        }
    }
}
