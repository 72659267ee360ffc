//! The DeltaNet kernels for one size of head.

use super::launcher::{Launcher, start};
use super::steps::DeltaNet;
use super::{Loader, THREADS, WARPS, arguments, source};
use crate::cuda::compile::Program;
use crate::cuda::launch::Kernel;
use crate::error::Result;

/// The rows that a warp convolves, and that the rule fetches at a time.
const PIECE: usize = 16;
const SCAN_THREADS: usize = 128;
const SCAN_COLUMNS: usize = SCAN_THREADS / 8;

pub(super) struct DeltaKernels {
    step: Kernel,
    inputs: Kernel,
    scan: Kernel,
    outputs: Kernel,
}

impl DeltaKernels {
    pub(super) fn program(dim: usize) -> Program {
        let constants = vec![("DIM", dim), ("THREADS", THREADS), ("SCAN_THREADS", SCAN_THREADS), ("PIECE", PIECE)];
        Program { source: source!("delta_net.cu"), constants }
    }

    pub(super) fn new(loader: &mut Loader, dim: usize) -> Result<Self> {
        let (module, line) = (loader.next(), 2 * dim + SCAN_COLUMNS + 4);
        Ok(Self {
            step: module.kernel("delta_step", THREADS, 0)?,
            inputs: module.kernel("delta_inputs", THREADS, 0)?,
            scan: module.kernel("delta_scan", SCAN_THREADS, 2 * PIECE * line * size_of::<f32>())?,
            outputs: module.kernel("delta_outputs", THREADS, 0)?,
        })
    }
}

/// The numbers in the heads and the answers of some rows.
pub(super) fn scratch_len(net: &DeltaNet, rows: usize) -> usize {
    rows * (net.mixed.width + 4 * net.times.width + net.out.width)
}

impl Launcher<'_> {
    pub(super) fn delta_net(&self, net: &DeltaNet) -> Result<()> {
        let (kernels, shape, tables) = (&self.fused.kernels.delta_nets[&net.dim], self.shape, self.backend.tables());
        let argument = arguments::DeltaNet {
            inputs: [net.mixed, net.times, net.strengths, net.gates].map(|value| self.source(value)),
            taps: self.backend.vector(net.taps),
            rates: self.backend.vector(net.rates),
            heads: self.scratch(shape.rows * net.out.width),
            answers: self.scratch(0),
            norms: net.norms.map(|norm| self.norm(Some(norm))),
            out: self.sink(net.out, shape.rows),
            activations: net.activations.map(Into::into),
            memories: net.memories.map(|memory| memory as u32),
            key_heads: net.key_heads as u32,
            group: (net.times.width / net.key_heads) as u32,
        };
        // SAFETY: as in `launch_all`.
        unsafe {
            if shape.is_step() {
                return start!(self, kernels.step, [net.key_heads, shape.runs], argument, tables);
            }
            let pieces = net.mixed.width / net.dim * shape.longest_run.div_ceil(PIECE);
            start!(self, kernels.inputs, [pieces.div_ceil(WARPS), shape.runs], argument, tables)?;
            start!(self, kernels.scan, [net.out.width / SCAN_COLUMNS, shape.runs], argument, tables)?;
            start!(self, kernels.outputs, [net.times.width.div_ceil(WARPS), shape.rows], argument)
        }
    }
}
