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

use std::cell::RefCell;
use std::sync::Arc;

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
use super::pass::{Backend, MAX_LOGITS_ROWS, Pass, Sampled};
use super::plan::Plan;
use super::{Capacity, Engine, Program};
use crate::error::Result;
use crate::runtime::cpu::{ThreadPool, cores};
use crate::runtime::cuda::{Gpu, Limits, Ptr, bind, download};

/// The most tokens in a pass: enough for a prefill's GEMMs to fill the GPU.
const ROWS: usize = 2048;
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
    graphs: RefCell<GraphCache>,
    /// Each slot's memories, and their addresses as `[slots][memories]`.
    slots: Vec<Vec<CudaSlice<u8>>>,
    memories: CudaSlice<u64>,
}

impl Gpu {
    pub(super) fn engine(&self, plan: Plan) -> Result<Engine> {
        let plan = Arc::new(plan.with_rows(ROWS));
        let limits = self.limits;
        let schedule = schedule(&plan, &limits);
        let Buffers { locations, sizes } = Buffers::new(&plan, &schedule);
        let ops = schedule.ops;
        let scratch_len = scratch_len(&plan, &ops, &limits);
        let working = sizes.iter().sum::<usize>() + scratch_len * size_of::<f32>() + packing::widening_bytes(&plan);
        plan.check_fit(working, self.free_bytes()?, &self.name())?;

        let (kernels, build) = Kernels::declare(&Needs::of(&plan, &ops), &limits);
        self.load(build)?;
        let stream = self.context.new_stream()?;
        let threads = ThreadPool::new(cores())?;
        let mut packer = Packer::new(&plan, &stream, &threads, &kernels.packing)?;
        let weights = ops.iter().map(|op| packer.weights(op)).collect::<Result<_>>()?;
        drop(packer);
        memory::keep_freed_memory(self)?;
        let program = &plan.program;
        let backend = GpuBackend {
            vectors: program.vectors.iter().map(|vector| upload(&stream, vector)).collect::<Result<_>>()?,
            ropes: program.ropes.iter().map(|rope| RopeTable::new(&stream, rope, plan.rows)).collect::<Result<_>>()?,
            buffers: sizes
                .iter()
                .map(|bytes| zeros(&stream, bytes.div_ceil(size_of::<f32>())))
                .collect::<Result<_>>()?,
            scratch: allocate(&stream, scratch_len)?,
            staging: Staging::new(&stream)?,
            graphs: RefCell::default(),
            slots: (0..plan.capacity.slots).map(|_| Vec::new()).collect(),
            memories: allocate(&stream, plan.capacity.slots * program.memories.len())?,
            plan: plan.clone(),
            has_pdl: self.has_pdl,
            stream,
            limits,
            ops,
            kernels,
            weights,
            locations,
        };
        Ok(Engine::new(plan, Box::new(backend)))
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
        Ok(unfused_operations(&Plan::new(self, capacity)?, &H100))
    }
}

/// The numbers in [`GpuBackend::scratch`].
fn scratch_len(plan: &Plan, ops: &[FusedOp], limits: &Limits) -> usize {
    let of_op = |op: &FusedOp| match op {
        FusedOp::Attention(attention) => attention::scratch_len(attention, limits),
        FusedOp::DeltaNet(net) => delta_net::scratch_len(net, plan.rows),
        _ => 0,
    };
    ops.iter().map(of_op).fold(sampler::scratch_len(plan), usize::max)
}

impl Drop for GpuBackend {
    fn drop(&mut self) {
        bind(&self.stream);
    }
}

impl Backend for GpuBackend {
    fn reserve(&mut self, slot: usize, sizes: &[usize]) -> Result<()> {
        let held = &mut self.slots[slot];
        for (index, &size) in sizes.iter().enumerate() {
            if held.get(index).is_some_and(|memory| memory.len() >= size) {
                continue;
            }
            let mut grown = zeros(&self.stream, size)?;
            let mut entry = self.memories.slice_mut(slot * sizes.len() + index..);
            self.stream.memcpy_htod(&[Ptr::to(&grown).address()], &mut entry)?;
            match held.get_mut(index) {
                Some(memory) => {
                    self.stream.memcpy_dtod(memory, &mut grown)?;
                    *memory = grown;
                }
                None => held.push(grown),
            }
        }
        Ok(())
    }

    fn release(&mut self, slot: usize) {
        bind(&self.stream);
        self.slots[slot].clear();
    }

    fn reserved_bytes(&self) -> usize {
        self.slots.iter().flatten().map(CudaSlice::len).sum()
    }

    fn run(&mut self, pass: &Pass) -> Result<Vec<Sampled>> {
        let shape = PassShape::of(pass, self.plan.capacity.context);
        let launch = || Launcher::new(self, shape).launch_pass();
        if shape.is_decode() && shape.rows <= MAX_LOGITS_ROWS {
            self.staging.exchange(pass, || self.graphs.borrow_mut().run(&self.stream, shape, launch))
        } else {
            self.staging.exchange(pass, launch)
        }
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        let logits = self.plan.logits();
        let buffer = &self.buffers[self.locations[logits.index].buffer];
        download(&self.stream, &buffer.slice(row * logits.width..(row + 1) * logits.width))
    }
}
