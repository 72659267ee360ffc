//! Launches a pass's kernels, each allowed to start while those before it still run.

use std::cell::Cell;

use super::arguments::{self, InputRows, OutputRows, PassTables};
use super::buffers::Location;
use super::fusion::{Columns, FusedOp, Norm};
use super::kernels::Kernels;
use super::linear::gemv;
use super::spread::Spread;
use super::{GpuBackend, THREADS};
use crate::error::Result;
use crate::llm::op::VectorId;
use crate::llm::pass::{OnInput, Pass};
use crate::llm::plan::Plan;
use crate::llm::{Dtype, Value};
use crate::runtime::ProfilerRange;
use crate::runtime::cuda::{Arguments, Grid, Kernel, Launch, Limits, Ptr, download};

/// All of a pass that its launches depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct PassShape {
    pub(super) rows: usize,
    pub(super) chunks: usize,
    /// The first so many chunks have one token each.
    pub(super) decode_chunks: usize,
    pub(super) longest_chunk: usize,
    pub(super) logits_rows: usize,
    /// No token attends to more tokens than this. It grows by doubling, so that few shapes arise.
    pub(super) max_kv_len: usize,
    /// The entries of the block tables, rounded up in the same way.
    pub(super) table_entries: usize,
    pub(super) has_temperature: bool,
    pub(super) has_noise: bool,
}

impl PassShape {
    pub(super) fn of(pass: &Pass, context: usize) -> Self {
        let last = pass.rows.iter().map(|row| row.position).max().unwrap_or(0);
        Self {
            rows: pass.rows.len(),
            chunks: pass.chunks.len(),
            decode_chunks: pass.decode_chunks,
            table_entries: pass.block_tables.len().next_power_of_two().max(THREADS),
            has_noise: !pass.noise.is_empty(),
            longest_chunk: pass.chunks.iter().map(|chunk| chunk.len as usize).max().unwrap_or(0),
            logits_rows: pass.logits_rows.len(),
            max_kv_len: (last.min(context as u64) as usize + 1).next_power_of_two().max(64).min(context),
            has_temperature: pass.logits_rows.iter().any(|row| row.sampling.temperature > 0.0),
        }
    }

    /// Whether every sequence has one token.
    pub(super) fn is_decode(&self) -> bool {
        self.longest_chunk == 1
    }
}

/// Every launch through it is sound for the same reasons: `Program` asserted the shapes, `Buffers` sized each buffer
/// for the largest pass, and the engine checked the ids and reserved the KV caches.
pub(super) struct Launcher<'a> {
    pub(super) backend: &'a GpuBackend,
    pub(super) plan: &'a Plan,
    pub(super) kernels: &'a Kernels,
    pub(super) limits: &'a Limits,
    pub(super) shape: PassShape,
    pub(super) tables: PassTables,
    /// Whether the next kernel may start early. The first operation may not, so that all of them can take the pass's
    /// tables, and the KV caches and states of earlier passes, as constants.
    may_start_early: Cell<bool>,
    spread: Spread,
}

impl Launch for Launcher<'_> {
    unsafe fn launch<A: Arguments>(&self, kernel: &Kernel<A>, mut grid: Grid, arguments: A) -> Result<()> {
        if self.backend.has_pdl {
            let needed = grid.shared_bytes.unwrap_or(kernel.shared_bytes());
            grid.shared_bytes = Some(self.spread.next(grid.blocks[0] * grid.blocks[1], needed, self.limits));
            grid.starts_early = self.may_start_early.replace(true);
        }
        // SAFETY: the caller vouches.
        unsafe { self.backend.stream.launch(kernel, grid, arguments) }
    }
}

impl<'a> Launcher<'a> {
    pub(super) fn new(backend: &'a GpuBackend, shape: PassShape) -> Self {
        Self {
            backend,
            plan: &backend.plan,
            kernels: &backend.kernels,
            limits: &backend.limits,
            shape,
            tables: backend.staging.tables(false, shape.has_noise),
            may_start_early: Cell::new(false),
            spread: Spread::default(),
        }
    }

    pub(super) fn launch_pass(mut self) -> Result<()> {
        let _range = ProfilerRange::new(if self.shape.is_decode() { "decode" } else { "prefill" });
        self.launch_body(None)?;
        // The logits of thousands of rows would take gigabytes, so the head and the sampler take some at a time.
        let (logits_rows, table) = (self.shape.logits_rows, self.tables.logits_rows);
        for first in (0..logits_rows).step_by(self.plan.sizes.head_rows) {
            self.shape.logits_rows = self.plan.sizes.head_rows.min(logits_rows - first);
            self.tables.logits_rows = table.offset(first);
            self.launch_ops(true, None)?;
            self.sample(first)?;
        }
        Ok(())
    }

    /// Launches a pass without its head. For `on_input` it fetches each tuned input, before that is overwritten.
    pub(super) fn launch_body(&self, on_input: Option<&mut OnInput<'_>>) -> Result<()> {
        self.receive_pass()?;
        self.fill_rope_tables()?;
        self.may_start_early.set(false);
        self.launch_ops(false, on_input)
    }

    /// Launches the operations of the body, or those of the head.
    fn launch_ops(&self, of_head: bool, mut on_input: Option<&mut OnInput<'_>>) -> Result<()> {
        // Into how many partial sums the latest GEMM was split.
        let mut k_splits = 1;
        for (op, weights) in
            self.backend.ops.iter().zip(&self.backend.weights).filter(|(op, _)| op.in_head() == of_head)
        {
            let _range = ProfilerRange::new(op.name(self.plan));
            let weights = || weights.as_ref().expect("every matrix was packed");
            match op {
                FusedOp::Embed { scale, out, .. } => self.embed(weights(), *scale, *out)?,
                FusedOp::Linear(linear) => {
                    k_splits = self.linear(linear, weights(), k_splits)?;
                    if let (Some(on_input), Some((_, input))) = (&mut on_input, &weights().noise) {
                        on_input(input, &self.download_operand(linear.operand)?);
                    }
                }
                FusedOp::Attention(attention) => self.attention(attention)?,
                FusedOp::DeltaNet(net) => self.delta_net(net)?,
                FusedOp::Unfused(node) => self.unfused(node)?,
            }
        }
        Ok(())
    }

    /// The rows of an operand of the body, which must be tiled as `operands.cuh` describes.
    fn download_operand(&self, operand: Value) -> Result<Vec<f32>> {
        let Location { buffer, row_bytes, operand_dtype, .. } = self.backend.locations[operand.index];
        let (rows, dtype) = (self.shape.rows, operand_dtype.expect("a linear layer reads it"));
        let words = row_bytes / size_of::<f32>();
        let tiled = self.backend.buffers[buffer].slice(words..(1 + rows.next_multiple_of(8)) * words);
        let tiled = download(&self.backend.stream, &tiled)?;
        let sixteens: &[[u8; 16]] = bytemuck::cast_slice(&tiled);
        let mut numbers = vec![0.0; rows * operand.width];
        for (row, numbers) in numbers.chunks_mut(operand.width).enumerate() {
            let own = sixteens[row / 8 * 8 * row_bytes / 16 + row % 8..].iter().step_by(8);
            let bytes: Vec<u8> = own.take(row_bytes / 16).flatten().copied().collect();
            dtype.read_all(&bytes, numbers);
        }
        Ok(numbers)
    }

    /// The rows that an operation of the body or of the head works on.
    pub(super) fn rows(&self, in_head: bool) -> usize {
        if in_head { self.shape.logits_rows } else { self.shape.rows }
    }

    pub(super) fn uses_gemv(&self, rows: usize, row_bytes: usize) -> bool {
        !self.plan.capacity.is_batch_invariant && gemv::takes(rows, row_bytes, self.limits)
    }

    pub(super) fn address(&self, value: Value) -> Ptr<f32> {
        let location = self.backend.locations[value.index];
        Ptr::to(&self.backend.buffers[location.buffer]).offset(location.first_column)
    }

    pub(super) fn input(&self, value: Value) -> InputRows {
        let stride = self.backend.locations[value.index].row_bytes / size_of::<f32>();
        InputRows { start: self.address(value), stride: stride as u32, width: value.width as u32 }
    }

    pub(super) fn columns(&self, Columns { of, start, step }: Columns) -> InputRows {
        let all = self.input(of);
        InputRows { start: all.start.offset(start), width: step.min(of.width - start) as u32, ..all }
    }

    pub(super) fn output(&self, value: Value, rows: usize) -> OutputRows {
        let location = self.backend.locations[value.index];
        let is_tiled = location.operand_dtype.is_some() && !self.uses_gemv(rows, location.row_bytes);
        OutputRows {
            start: self.address(value).cast().offset(if is_tiled { location.row_bytes } else { 0 }),
            row_bytes: location.row_bytes as u32,
            width: value.width as u32,
            dtype: location.operand_dtype.unwrap_or(Dtype::F32).into(),
            is_tiled: is_tiled.into(),
        }
    }

    pub(super) fn vector(&self, vector: VectorId) -> Ptr<f32> {
        Ptr::to(&self.backend.vectors[vector.0])
    }

    pub(super) fn norm(&self, norm: Option<Norm>) -> arguments::Norm {
        match norm {
            Some(Norm { gain, epsilon }) => arguments::Norm { gain: self.vector(gain), epsilon },
            None => arguments::Norm::default(),
        }
    }

    /// The address of a number in the memory that one operation at a time has for itself.
    pub(super) fn scratch(&self, index: usize) -> Ptr<f32> {
        Ptr::to(&self.backend.scratch).offset(index)
    }
}
