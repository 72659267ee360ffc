//! The DeltaNet kernels for one size of head.

use super::arguments::{Activation, InputRows, Norm, OutputRows, PassTables};
use super::fusion::DeltaNet;
use super::launcher::Launcher;
use super::{THREADS, WARPS};
use crate::error::Result;
use crate::llm::kv::Placement;
use crate::runtime::cuda::{Build, Kernel, Ptr, device_types, launch, source};

/// The rows that a warp convolves, and that the scan fetches at a time.
const PIECE: usize = 16;
const SCAN_THREADS: usize = 128;
const SCAN_COLUMNS: usize = SCAN_THREADS / 8;

/// `DeltaNet` in `delta_net.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Argument {
    mixed: InputRows,
    dt: InputRows,
    beta: InputRows,
    gates: InputRows,
    taps: Ptr<f32>,
    a: Ptr<f32>,
    heads: Ptr<f32>,
    outputs: Ptr<f32>,
    /// Of queries, keys and outputs.
    norms: [Norm; 3],
    out: OutputRows,
    /// Of the convolution and of the gates.
    activations: [Activation; 2],
    /// The convolution's past, and the state.
    placements: [Placement; 2],
    key_heads: u32,
    group: u32,
}

device_types!(Argument = "DeltaNet");

pub(super) struct DeltaNetKernels {
    decode: Kernel<(Argument, PassTables)>,
    inputs: Kernel<(Argument, PassTables)>,
    scan: Kernel<(Argument, PassTables)>,
    outputs: Kernel<(Argument,)>,
}

impl DeltaNetKernels {
    pub(super) fn declare(build: &mut Build, dim: usize) -> Self {
        let constants = [("DIM", dim), ("THREADS", THREADS), ("SCAN_THREADS", SCAN_THREADS), ("PIECE", PIECE)];
        let module = build.module(source!("delta_net.cu"), &constants);
        let line = 2 * dim + SCAN_COLUMNS + 4;
        Self {
            decode: module.kernel("delta_decode", THREADS, 0),
            inputs: module.kernel("delta_inputs", THREADS, 0),
            scan: module.kernel("delta_scan", SCAN_THREADS, 2 * PIECE * line * size_of::<f32>()),
            outputs: module.kernel("delta_outputs", THREADS, 0),
        }
    }
}

/// The numbers in the heads and the outputs of some rows.
pub(super) fn scratch_len(net: &DeltaNet, rows: usize) -> usize {
    rows * (net.mixed.width + 4 * net.dt.width + net.out.width)
}

impl Launcher<'_> {
    pub(super) fn delta_net(&self, net: &DeltaNet) -> Result<()> {
        let kernels = &self.kernels.delta_net[&net.dim];
        let (shape, tables) = (self.shape, self.tables);
        let argument = Argument {
            mixed: self.input(net.mixed),
            dt: self.input(net.dt),
            beta: self.input(net.beta),
            gates: self.input(net.gates),
            taps: self.vector(net.taps),
            a: self.vector(net.a),
            heads: self.scratch(shape.rows * net.out.width),
            outputs: self.scratch(0),
            norms: net.norms.map(|norm| self.norm(Some(norm))),
            out: self.output(net.out, shape.rows),
            activations: net.activations.map(Into::into),
            placements: net.memories.map(|memory| self.plan.kv.placements[memory]),
            key_heads: net.key_heads as u32,
            group: (net.dt.width / net.key_heads) as u32,
        };
        // SAFETY: see `Launcher`.
        unsafe {
            if shape.is_decode() && !self.plan.capacity.is_batch_invariant {
                return launch!(self, kernels.decode, [net.key_heads, shape.chunks], argument, tables);
            }
            let pieces = net.mixed.width / net.dim * shape.longest_chunk.div_ceil(PIECE);
            launch!(self, kernels.inputs, [pieces.div_ceil(WARPS), shape.chunks], argument, tables)?;
            launch!(self, kernels.scan, [net.out.width / SCAN_COLUMNS, shape.chunks], argument, tables)?;
            launch!(self, kernels.outputs, [net.dt.width.div_ceil(WARPS), shape.rows], argument)
        }
    }
}
