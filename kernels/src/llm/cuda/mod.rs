//! Runs a program on a GPU, as a few fused kernels to a layer.
//!
//! `fusion` groups the operations, `buffers` places their values, and `launcher` launches them. Each kind of fused
//! operation has a folder with its kernels, and what matches no pattern runs on those of `unfused`.
//!
//! A pass is copied to fixed addresses, so no launch's arguments change as sequences grow, join or leave. One sequence
//! loses its time between kernels, so a decoding pass is one CUDA graph, and from Hopper on each kernel starts early
//! and fetches its weights while it waits for the one before it.
#![allow(unsafe_code)]
#![allow(clippy::type_complexity, reason = "a kernel's type lists its parameters")]

mod arguments;
mod attention;
mod buffers;
mod delta_net;
mod fusion;
mod graph_cache;
mod kernels;
mod launcher;
mod linear;
mod memory;
mod sampler;
mod spread;
mod staging;
#[cfg(test)]
mod tests;
mod unfused;
mod update;

use std::sync::Arc;

use brood_es::Applied;
use cudarc::driver::{CudaSlice, CudaStream};

use self::attention::RopeTable;
use self::buffers::{Buffers, Location};
use self::fusion::{FusedOp, Schedule};
use self::graph_cache::GraphCache;
use self::kernels::{Kernels, Needs};
use self::launcher::{Launcher, PassShape};
use self::linear::packing::{self, LinearWeights, Packer};
use self::memory::{allocate, upload, zeros};
use self::staging::Staging;
use self::update::Updater;
use super::kv::BlockInit;
use super::pass::{Backend, OnInput, Pass, Sampled};
use super::plan::{DeviceMemory, PassSizes, Plan};
use super::{Capacity, Engine, MatrixId, Program, Update};
use crate::error::Result;
use crate::runtime::cpu::{ThreadPool, cores};
use crate::runtime::cuda::{Gpu, Limits, bind, download};

/// The tokens in a block of the KV pool.
const BLOCK_TOKENS: usize = 16;
/// A decoding pass of up to so many rows is a CUDA graph. A larger one takes longer than its launches do.
const MAX_GRAPH_ROWS: usize = 64;
const THREADS: usize = 256;
const WARPS: usize = THREADS / 32;

const H100: Limits =
    Limits { has_wgmma: true, multiprocessors: 132, shared_bytes: 227 << 10, memory_bytes: usize::MAX };

struct GpuBackend {
    plan: Arc<Plan>,
    stream: Arc<CudaStream>,
    limits: Limits,
    has_pdl: bool,
    ops: Vec<FusedOp>,
    kernels: Kernels,
    /// For each of `ops` that has a matrix.
    weights: Vec<Option<LinearWeights>>,
    vectors: Vec<CudaSlice<f32>>,
    /// For each RoPE of the program.
    ropes: Vec<RopeTable>,
    /// For each value.
    locations: Vec<Location>,
    buffers: Vec<CudaSlice<f32>>,
    /// Memory that one operation at a time has for itself.
    scratch: CudaSlice<f32>,
    staging: Staging,
    graphs: GraphCache,
    updater: Updater,
}

/// A pass is long enough for a prefill's GEMMs to fill the GPU, and longer where there are many sequences.
fn pass_sizes(program: &Program, capacity: &Capacity) -> PassSizes {
    const MAX_HEAD_LOGITS: usize = 64 << 20;
    let rows = if capacity.slots > 256 { 8192 } else { 2048 };
    let fitting = (MAX_HEAD_LOGITS / program.logits().width / 256).max(1) * 256;
    let head_rows = capacity.slots.next_multiple_of(64).min(fitting).min(rows);
    PassSizes { rows, chunk: 2048, logits_rows: rows, head_rows, block_tokens: BLOCK_TOKENS }
}

fn plan(program: Program, capacity: Capacity) -> Result<Plan> {
    let sizes = pass_sizes(&program, &capacity);
    Plan::new(program, capacity, sizes)
}

impl Gpu {
    pub(super) fn engine(&self, program: Program, capacity: Capacity) -> Result<Engine> {
        let plan = Arc::new(plan(program, capacity)?);
        let limits = self.limits;
        let schedule = schedule(&plan, &limits);
        let Buffers { locations, sizes } = Buffers::new(&plan, &schedule);
        let ops = schedule.ops;
        let scratch_len = scratch_len(&plan, &ops, &limits);
        let working = sizes.iter().sum::<usize>() + scratch_len * size_of::<f32>() + packing::widening_bytes(&plan);
        let stream = self.context.new_stream()?;
        let free = self.free_bytes()?;
        let pool = plan.kv_pool(working, DeviceMemory { limit: free, available: free }, &self.name(), {
            let stream = stream.clone();
            move |bytes| memory::allocate_slab(&stream, bytes)
        })?;

        let (kernels, build) = Kernels::declare(&Needs::of(&plan, &ops), &limits);
        self.load(build)?;
        let threads = ThreadPool::new(cores())?;
        let mut packer = Packer::new(&plan, &stream, &threads, &kernels.packing)?;
        let weights = ops.iter().map(|op| packer.weights(op)).collect::<Result<_>>()?;
        let updater = Updater::new(&stream, &plan, packer.into_tuned())?;
        let (program, rows) = (&plan.program, plan.sizes.rows);
        let backend = GpuBackend {
            vectors: program.vectors.iter().map(|vector| upload(&stream, vector)).collect::<Result<_>>()?,
            ropes: program.ropes.iter().map(|rope| RopeTable::new(&stream, rope, rows)).collect::<Result<_>>()?,
            buffers: sizes
                .iter()
                .map(|bytes| zeros(&stream, bytes.div_ceil(size_of::<f32>())))
                .collect::<Result<_>>()?,
            scratch: allocate(&stream, scratch_len)?,
            staging: Staging::new(&stream, &plan.sizes)?,
            graphs: GraphCache::default(),
            plan: plan.clone(),
            has_pdl: self.has_pdl,
            stream,
            limits,
            ops,
            kernels,
            weights,
            locations,
            updater,
        };
        Ok(Engine::new(plan, Box::new(backend), pool))
    }
}

fn schedule(plan: &Plan, limits: &Limits) -> Schedule {
    Schedule::new(plan, |cache| attention::has_kernel(plan, cache, limits))
}

/// How many of a plan's operations no fused kernel takes.
fn unfused_operations(plan: &Plan, limits: &Limits) -> usize {
    schedule(plan, limits).ops.iter().filter(|op| matches!(op, FusedOp::Unfused(_))).count()
}

impl Program {
    /// How many of its operations an H100 could not fuse. Each such one stops the kernels around it from overlapping.
    pub fn unfused_operations(self, capacity: Capacity) -> Result<usize> {
        Ok(unfused_operations(&plan(self, capacity)?, &H100))
    }
}

/// The numbers in [`GpuBackend::scratch`].
fn scratch_len(plan: &Plan, ops: &[FusedOp], limits: &Limits) -> usize {
    let of_op = |op: &FusedOp| match op {
        FusedOp::Attention(attention) => attention::scratch_len(plan, attention, limits),
        FusedOp::DeltaNet(net) => delta_net::scratch_len(net, plan.sizes.rows),
        // The projections of the noise.
        FusedOp::Linear(_) => plan.sizes.rows,
        _ => 0,
    };
    ops.iter().map(of_op).fold(sampler::scratch_len(plan), usize::max)
}

impl GpuBackend {
    fn stage(&mut self, pass: &Pass) -> Result<PassShape> {
        let shape = PassShape::of(pass, self.plan.capacity.context);
        if self.staging.reserve_block_tables(shape.table_entries)? {
            self.graphs = GraphCache::default();
        }
        self.staging.stage(pass);
        Ok(shape)
    }
}

impl Drop for GpuBackend {
    fn drop(&mut self) {
        bind(&self.stream);
    }
}

impl Backend for GpuBackend {
    fn init_blocks(&mut self, inits: &[BlockInit]) -> Result<()> {
        self.staging.init_blocks(&self.kernels.staging, inits)
    }

    fn run(&mut self, pass: &Pass) -> Result<Vec<Sampled>> {
        let shape = self.stage(pass)?;
        let mut graphs = std::mem::take(&mut self.graphs);
        let launch = || Launcher::new(self, shape).launch_pass();
        let is_graph = shape.is_decode() && shape.rows <= MAX_GRAPH_ROWS && !shape.has_noise;
        let launched = if is_graph { graphs.run(&self.stream, shape, launch) } else { launch() };
        self.graphs = graphs;
        self.stream.synchronize()?;
        launched?;
        Ok(self.staging.sampled(shape.logits_rows))
    }

    fn show_inputs(&mut self, pass: &Pass, on_input: &mut OnInput<'_>) -> Result<()> {
        let shape = self.stage(pass)?;
        let launched = Launcher::new(self, shape).launch_body(Some(on_input));
        self.stream.synchronize()?;
        launched
    }

    fn set_directions(&mut self, directions: Vec<i8>) -> Result<()> {
        self.updater.set_directions(&directions)
    }

    fn update(&mut self, update: &Update) -> Result<Applied> {
        let Some(kernel) = &self.kernels.update else { return Ok(Applied::default()) };
        self.updater.update(&self.plan, kernel, update)
    }

    fn deltas(&mut self, matrix: MatrixId) -> Result<Vec<i16>> {
        self.updater.deltas(matrix)
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        let logits = self.plan.logits();
        let buffer = &self.buffers[self.locations[logits.index].buffer];
        download(&self.stream, &buffer.slice(row * logits.width..(row + 1) * logits.width))
    }
}
