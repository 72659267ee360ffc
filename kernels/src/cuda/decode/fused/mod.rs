//! Runs a program as a few fused kernels to a layer, on the tensor cores. `device/decode/fused/` holds them.
//!
//! `patterns` groups the operations into `steps`, `places` gives their values buffers, and `packs` lays out the
//! weights. One sequence loses its time between kernels, so a step is one CUDA graph, and from Hopper on each kernel
//! starts early and fetches its weights while it waits for the one before it.

mod arguments;
mod attention;
mod delta_net;
mod graph;
mod kernels;
mod launcher;
mod mailbox;
mod packs;
mod patterns;
mod places;
mod products;
mod replay;
mod row_product;
mod spread;
mod steps;
mod survey;
#[cfg(test)]
mod tests;
mod tilings;

use std::cell::RefCell;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, sys};

use self::attention::Geometry;
use self::kernels::{Kernels, Loader, Needs};
use self::launcher::Launcher;
use self::mailbox::Mailbox;
use self::packs::{Packer, Weights};
use self::patterns::Schedule;
use self::places::{Place, Places};
use self::replay::Replays;
use self::steps::{Attention, Step};
use super::{FOR_MODEL, GpuBackend, allocate};
use crate::cpu::Team;
use crate::cuda::Gpu;
use crate::cuda::plan::Limits;
use crate::decode::pass::{Chosen, PASS_PICKS, Pass};
use crate::decode::plan::Plan;
use crate::decode::{Cache, Capacity, Value};
use crate::error::Result;

macro_rules! source {
    ($name:literal) => {
        crate::cuda::compile::embed!("decode/fused/", $name)
    };
}
use source;

/// The most tokens in a pass: enough for a prompt's products to fill the GPU.
pub(super) const ROWS: usize = 2048;
const THREADS: usize = 256;
const WARPS: usize = THREADS / 32;
/// Freed memory that stays with the process.
const KEPT_BYTES: u64 = 2 << 30;

const H100: Limits =
    Limits { warpgroups: true, multiprocessors: 132, shared_bytes: 227 << 10, memory_bytes: usize::MAX };

/// All of a pass that its launches depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    rows: usize,
    runs: usize,
    longest_run: usize,
    picks: usize,
    /// No token sees more tokens than this. It grows by doubling, so that few shapes arise.
    reach: usize,
    has_temperature: bool,
}

impl Shape {
    fn of(pass: &Pass, context: usize) -> Self {
        let last = pass.rows.iter().map(|row| row.position).max().unwrap_or(0);
        Self {
            rows: pass.rows.len(),
            runs: pass.runs.len(),
            longest_run: pass.runs.iter().map(|run| run.len as usize).max().unwrap_or(0),
            picks: pass.picks.len(),
            reach: (last.min(context as u64) as usize + 1).next_power_of_two().max(64).min(context),
            has_temperature: pass.picks.iter().any(|pick| pick.draw.temperature > 0.0),
        }
    }

    /// Whether every sequence has one token.
    fn is_step(&self) -> bool {
        self.longest_run == 1
    }
}

fn schedule(plan: &Plan, limits: &Limits) -> Schedule {
    Schedule::new(plan, |cache| {
        Geometry::new(cache.head_dim, plan.capacity.cache, limits).is_some()
            && plan.program.ropes[cache.rope].turns.len().is_multiple_of(4)
    })
}

/// How many of a plan's operations no fused kernel takes.
fn plain_operations(plan: &Plan, limits: &Limits) -> usize {
    schedule(plan, limits).steps.iter().filter(|step| matches!(step, Step::Plain(_))).count()
}

impl crate::decode::Program {
    /// How many of its operations an H100 could not fuse. Each such one stops the kernels around it from overlapping.
    pub fn unfused_operations(self, capacity: Capacity) -> Result<usize> {
        Ok(plain_operations(&Plan::new(self, capacity)?, &H100))
    }
}

pub(super) struct Fused {
    schedule: Schedule,
    places: Vec<Place>,
    kernels: Kernels,
    /// For each step.
    weights: Vec<Option<Weights>>,
    /// For each rope, a cache that uses it, and its angles in this pass.
    angles: Vec<(Cache, CudaSlice<f32>)>,
    scratch: CudaSlice<f32>,
    limits: Limits,
    can_overlap: bool,
    mailbox: Mailbox,
    replays: RefCell<Replays>,
}

impl Fused {
    /// Also gives the bytes in each buffer that the values need.
    pub(super) fn new(gpu: &Gpu, plan: &Plan, stream: &Arc<CudaStream>, team: &Team) -> Result<(Self, Vec<usize>)> {
        let limits = gpu.limits;
        let schedule = schedule(plan, &limits);
        let Places { values: places, buffers } = Places::new(plan, &schedule);
        let scratch = scratch_len(plan, &schedule.steps, &limits);
        let working = buffers.iter().sum::<usize>() + scratch * size_of::<f32>() + packs::widening_bytes(plan);
        plan.check_fit(working, gpu.free_bytes()?, &gpu.name())?;
        let kernels = Kernels::load(gpu, &Needs::of(plan, &schedule.steps, &limits))?;
        let mut packer = Packer::new(plan, stream, team, &kernels.pack)?;
        let weights = schedule.steps.iter().map(|step| packer.weights(step)).collect::<Result<_>>()?;

        let mut angles = Vec::<(Cache, _)>::new();
        for step in &schedule.steps {
            if let Step::Attention(Attention { cache, .. }) = *step
                && angles.iter().all(|(known, _)| known.rope != cache.rope)
            {
                let len = plan.rows * 4 * plan.program.ropes[cache.rope].turns.len();
                angles.push((cache, allocate(stream, len, FOR_MODEL)?));
            }
        }
        keep_freed_memory(gpu)?;
        let (scratch, mailbox) = (allocate(stream, scratch, FOR_MODEL)?, Mailbox::new(stream)?);
        let (can_overlap, replays) = (gpu.overlaps, RefCell::default());
        let this = Self { schedule, places, kernels, weights, angles, scratch, limits, can_overlap, mailbox, replays };
        Ok((this, buffers))
    }

    /// The buffer that holds a value.
    pub(super) fn home(&self, value: Value) -> usize {
        self.places[value.index].buffer
    }

    /// Runs the program, and answers each pick.
    pub(super) fn run(&self, backend: &GpuBackend, pass: &Pass) -> Result<Vec<Chosen>> {
        let shape = Shape::of(pass, backend.plan.capacity.context);
        let launch = || Launcher::launch_all(backend, self, pass, shape);
        if shape.is_step() && shape.rows <= PASS_PICKS {
            self.mailbox.exchange(pass, || self.replays.borrow_mut().run(&backend.stream, shape, launch))
        } else {
            self.mailbox.exchange(pass, launch)
        }
    }
}

/// The numbers in the memory that one step at a time has for itself.
fn scratch_len(plan: &Plan, steps: &[Step], limits: &Limits) -> usize {
    let of_step = |step: &Step| match step {
        Step::Attention(attention) => attention::scratch_len(attention, limits),
        Step::DeltaNet(net) => delta_net::scratch_len(net, plan.rows),
        _ => 0,
    };
    steps.iter().map(of_step).fold(survey::scratch_len(plan.logits().width), usize::max)
}

/// Caches are allocated and freed as sequences come, grow and go. Left alone, the driver unmaps them at each wait.
fn keep_freed_memory(gpu: &Gpu) -> Result<()> {
    if gpu.context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
        return Ok(());
    }
    let (mut pool, mut bytes) = (std::ptr::null_mut(), KEPT_BYTES);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pointers are to live values, of the types that the driver documents.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, gpu.context.cu_device()).result()?;
        Ok(sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut bytes).cast()).result()?)
    }
}
