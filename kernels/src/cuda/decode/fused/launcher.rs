//! Launches a pass's steps, each allowed to start while those before it still run.

use std::cell::Cell;
use std::ffi::c_void;

use cudarc::driver::sys::{self, CUlaunchAttributeID};

use super::super::GpuBackend;
use super::row_product::is_lone;
use super::spread::Spread;
use super::steps::{Columns, Heads, Norm, Step};
use super::{Fused, Shape, THREADS, arguments};
use crate::cuda::launch::{Kernel, address};
use crate::decode::pass::Pass;
use crate::decode::{Dtype, Value};
use crate::error::Result;

/// `start!(launcher, kernel, grid, arguments...)`, with the same `unsafe` as `launch!`.
macro_rules! start {
    ($launcher:expr, $kernel:expr, $config:expr, $($argument:expr),+) => {
        $launcher.start(&$kernel, $config, &mut [$(std::ptr::from_ref(&$argument).cast_mut().cast()),+])
    };
}
pub(super) use start;

/// A grid, and its blocks' shared memory if that is not the kernel's usual.
pub(super) struct Grid(pub(super) [usize; 2], pub(super) Option<usize>);

impl From<[usize; 2]> for Grid {
    fn from(blocks: [usize; 2]) -> Self {
        Self(blocks, None)
    }
}

pub(super) struct Launcher<'a> {
    pub(super) backend: &'a GpuBackend,
    pub(super) fused: &'a Fused,
    pub(super) shape: Shape,
    /// Whether the next kernel may start early. The first step may not, so that all steps can take the pass's tables and
    /// angles, and the caches and states of earlier passes, as constants.
    overlaps: Cell<bool>,
    spread: Spread,
}

impl<'a> Launcher<'a> {
    pub(super) fn launch_all(backend: &'a GpuBackend, fused: &'a Fused, pass: &Pass, shape: Shape) -> Result<()> {
        backend.stream.context().bind_to_thread()?;
        let this = Self { backend, fused, shape, overlaps: Cell::new(false), spread: Spread::default() };
        this.receive_pass()?;
        this.tabulate_angles()?;
        this.overlaps.set(false);
        let mut parts = 1;
        for (step, weights) in fused.schedule.steps.iter().zip(&fused.weights) {
            let weights = || weights.as_ref().expect("every matrix was packed");
            match step {
                _ if step.is_picked() && shape.picks == 0 => {}
                Step::Embed { scale, out, .. } => {
                    let (pack, grid) = (&weights().pack, [out.width.div_ceil(THREADS), shape.rows]);
                    let (table, dtype, out, width) =
                        (pack.argument(), pack.dtype as u32, this.address(*out), out.width as u32);
                    // SAFETY: here and in the other steps, the arguments are the kernel's. `Program` asserted the
                    // shapes, `Places` sized each buffer for the largest pass, and the engine checked the ids and
                    // reserved the memories.
                    unsafe {
                        start!(this, fused.kernels.embed, grid, out, width, backend.tables(), table, dtype, *scale)
                    }?;
                }
                Step::Product(product) => parts = this.product(product, weights(), parts)?,
                Step::Attention(attention) => this.attention(attention)?,
                Step::DeltaNet(net) => this.delta_net(net)?,
                Step::Plain(node) => backend.launch(node, pass)?,
            }
        }
        if shape.picks > 0 { this.choose() } else { Ok(()) }
    }

    /// # Safety
    /// The arguments must be the kernel's, and their buffers large enough for the grid.
    pub(super) unsafe fn start(
        &self,
        kernel: &Kernel,
        grid: impl Into<Grid>,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let Grid(blocks, shared_bytes) = grid.into();
        let usual = kernel.config(blocks);
        let mut shared_bytes = shared_bytes.unwrap_or(usual.shared_mem_bytes as usize);
        if self.fused.can_overlap {
            shared_bytes = self.spread.next(blocks[0] * blocks[1], shared_bytes, &self.fused.limits);
        }
        let mut overlap = sys::CUlaunchAttribute {
            id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: usual.grid_dim.0,
            gridDimY: usual.grid_dim.1,
            gridDimZ: 1,
            blockDimX: usual.block_dim.0,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            hStream: self.backend.stream.cu_stream(),
            attrs: &mut overlap,
            numAttrs: self.overlaps.replace(self.fused.can_overlap).into(),
        };
        let function = kernel.function.cu_function();
        // SAFETY: the context is current, the driver copies all of this before it returns, and the caller vouches.
        Ok(unsafe { sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), std::ptr::null_mut()) }
            .result()?)
    }

    fn receive_pass(&self) -> Result<()> {
        let Shape { rows, runs, picks, .. } = self.shape;
        let (grid, [rows, runs, picks]) = ([rows.div_ceil(THREADS), 1], [rows, runs, picks].map(|count| count as u32));
        let (tables, letters) = (self.backend.tables(), self.fused.mailbox.pass_address());
        // SAFETY: as in `launch_all`, and the tables have room for the largest pass.
        unsafe { start!(self, self.fused.kernels.receive, grid, tables, letters, rows, runs, picks) }
    }

    pub(super) fn address(&self, value: Value) -> u64 {
        let place = self.fused.places[value.index];
        address(&self.backend.buffers[place.buffer]) + (place.start * size_of::<f32>()) as u64
    }

    pub(super) fn source(&self, value: Value) -> arguments::Source {
        let stride = self.fused.places[value.index].row_bytes / size_of::<f32>();
        arguments::Source { start: self.address(value), stride: stride as u32, width: value.width as u32 }
    }

    pub(super) fn columns(&self, Columns { of, start, step }: Columns) -> arguments::Source {
        let all = self.source(of);
        let width = step.min(of.width - start) as u32;
        arguments::Source { start: all.start + (start * size_of::<f32>()) as u64, width, ..all }
    }

    pub(super) fn heads(&self, Heads { columns, norm }: Heads) -> arguments::Heads {
        arguments::Heads { rows: self.columns(columns), norm: self.norm(norm), step: columns.step as u32 }
    }

    pub(super) fn sink(&self, value: Value, rows: usize) -> arguments::Sink {
        let place = self.fused.places[value.index];
        let is_tiled = place.tiled.is_some() && !is_lone(rows, place.row_bytes, &self.fused.limits);
        arguments::Sink {
            start: self.address(value) + if is_tiled { place.row_bytes as u64 } else { 0 },
            row_bytes: place.row_bytes as u32,
            width: value.width as u32,
            dtype: place.tiled.unwrap_or(Dtype::F32) as u32,
            is_tiled: is_tiled.into(),
        }
    }

    pub(super) fn norm(&self, norm: Option<Norm>) -> arguments::Norm {
        let argument = |Norm { gain, epsilon }| arguments::Norm { gain: self.backend.vector(gain), epsilon };
        norm.map(argument).unwrap_or_default()
    }

    /// The address of a number in the memory that one step at a time has for itself.
    pub(super) fn scratch(&self, index: usize) -> u64 {
        address(&self.fused.scratch) + (index * size_of::<f32>()) as u64
    }
}
