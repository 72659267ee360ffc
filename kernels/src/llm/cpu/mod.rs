//! Runs decoding programs on the CPU. Each operation here is the reference for a kernel in `cuda`.
#![allow(unsafe_code)]

mod attention;
mod bandwidth;
mod columns;
mod gemm;
mod kv;
mod lanes;
mod linear;
mod operations;
mod perturbation;
mod recurrent;
mod rope;
mod rows;
#[cfg(test)]
mod tests;
mod update;
mod weights;

use std::sync::Arc;

use brood_es::Applied;
use memmap2::MmapRaw;

use self::lanes::Simd;
use self::operations::Tokens;
use self::weights::Weights;
use super::buffers::BufferPlanner;
use crate::error::Result;
use crate::llm::kv::{BlockInit, Slab};
use crate::llm::op::{Node, Op, Value};
use crate::llm::pass::{Backend, LogitsRow, OnInput, Pass, Sampled};
use crate::llm::plan::{DeviceMemory, PassSizes, Plan};
use crate::llm::{Capacity, Engine, MatrixId, Program, Update, logprob};
use crate::runtime::cpu::{Cpu, SpinPool, ThreadPool, memory};

/// Below about this many multiply-adds, sharing costs more than it saves.
const SHARED_WORK: usize = 1 << 15;

/// What an error calls this device.
pub(super) const NAME: &str = "this machine";

const SIZES: PassSizes =
    PassSizes { rows: 256, chunk: 256, logits_rows: 64, head_rows: 64, block_tokens: kv::BLOCK_TOKENS };

struct Cores {
    pool: SpinPool,
    simd: Simd,
}

impl Cores {
    fn threads(&self) -> usize {
        self.pool.len()
    }

    /// Does `jobs`, which hold about `work` multiply-adds in all.
    fn each<J: Send>(&self, jobs: Vec<J>, work: usize, job: &(dyn Fn(J) + Sync)) {
        if work < SHARED_WORK { jobs.into_iter().for_each(job) } else { self.pool.each(jobs, job) }
    }
}

struct CpuBackend {
    plan: Arc<Plan>,
    cores: Cores,
    weights: Weights,
    /// Of all tuned inputs.
    directions: Vec<i8>,
    buffers: Vec<Vec<f32>>,
    /// The buffer of each value.
    homes: Vec<usize>,
    /// The nodes up to the last that writes a memory. The rest matter only to the rows whose logits are wanted.
    body: usize,
    /// The values that the rest read from those nodes.
    carried: Vec<Value>,
}

impl Cpu {
    pub(crate) fn engine(&self, program: Program, capacity: Capacity) -> Result<Engine> {
        self.engine_on(Simd::best(), program, capacity)
    }

    fn engine_on(&self, simd: Simd, program: Program, capacity: Capacity) -> Result<Engine> {
        let plan = Arc::new(Plan::new(program, capacity, SIZES)?);
        let (homes, buffer_bytes) = assign_buffers(&plan);
        let memory = DeviceMemory { limit: memory::limit_bytes(), available: memory::available_bytes() };
        let pool = plan.kv_pool(buffer_bytes.iter().sum(), memory, NAME, |bytes| {
            let slab = weights::allocate(bytes, "the KV cache").ok();
            Ok(slab.map(|slab| Box::new(MmapRaw::from(slab)) as Box<dyn Slab>))
        })?;
        let (body, carried) = split(&plan.program.nodes);
        let backend = CpuBackend {
            weights: Weights::load(&ThreadPool::new(self.threads)?, &plan)?,
            directions: vec![0; plan.directions_len()],
            buffers: buffer_bytes.iter().map(|bytes| vec![0.0; bytes / size_of::<f32>()]).collect(),
            homes,
            cores: Cores { pool: SpinPool::new(self.threads)?, simd },
            plan: plan.clone(),
            body,
            carried,
        };
        Ok(Engine::new(plan, Box::new(backend), pool))
    }
}

/// The buffer of each value, and the bytes in each buffer.
fn assign_buffers(plan: &Plan) -> (Vec<usize>, Vec<usize>) {
    let nodes = &plan.program.nodes;
    let mut last_reads = vec![0; nodes.len()];
    for (index, node) in nodes.iter().enumerate() {
        for input in node.op.inputs() {
            last_reads[input.index] = index;
        }
    }
    let mut planner = BufferPlanner::new();
    let mut homes = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let rows = plan.max_rows(node.in_head);
        homes.push(planner.assign((), rows * node.out.width * size_of::<f32>(), index..=last_reads[index]));
    }
    (homes, planner.sizes())
}

/// Finds [`CpuBackend::body`] and [`CpuBackend::carried`].
fn split(nodes: &[Node]) -> (usize, Vec<Value>) {
    let remembers = |node: &Node| matches!(node.op, Op::StoreKv { .. } | Op::Convolve { .. } | Op::DeltaRule { .. });
    let body = nodes.iter().rposition(remembers).map_or(0, |last| last + 1);
    let mut carried: Vec<_> =
        nodes[body..].iter().flat_map(|node| node.op.inputs()).filter(|x| x.index < body).collect();
    carried.sort_by_key(|x| x.index);
    carried.dedup_by_key(|x| x.index);
    (body, carried)
}

impl Backend for CpuBackend {
    fn init_blocks(&mut self, inits: &[BlockInit]) -> Result<()> {
        let work = inits.iter().map(|init| init.bytes as usize).sum();
        // SAFETY: the engine holds the blocks, each is filled once, and no pass is running.
        self.cores.each(inits.iter().collect(), work, &|init| unsafe { kv::init_block(init) });
        Ok(())
    }

    fn run(&mut self, pass: &Pass) -> Result<Vec<Sampled>> {
        let plan = self.plan.clone();
        let (body, rest) = plan.program.nodes.split_at(self.body);
        self.compute_all(body, &Tokens::new(&plan, pass));
        if pass.logits_rows.is_empty() {
            return Ok(Vec::new());
        }
        self.gather_logits_rows(&pass.logits_rows);
        let indices = pass.logits_rows.iter().map(|wanted| wanted.row as usize);
        let gathered = Pass {
            rows: indices.clone().map(|row| pass.rows[row]).collect(),
            noise: indices.filter_map(|row| pass.noise.get(row).copied()).collect(),
            block_tables: pass.block_tables.clone(),
            ..Pass::default()
        };
        self.compute_all(rest, &Tokens::new(&plan, &gathered));
        Ok(self.sample(&pass.logits_rows))
    }

    fn logits(&mut self, row: usize) -> Result<Vec<f32>> {
        let logits = self.plan.logits();
        Ok(self.buffers[self.homes[logits.index]][row * logits.width..][..logits.width].to_vec())
    }

    fn show_inputs(&mut self, pass: &Pass, on_input: &mut OnInput<'_>) -> Result<()> {
        let plan = self.plan.clone();
        let tokens = Tokens::new(&plan, pass);
        for node in plan.program.nodes.iter().filter(|node| !node.in_head) {
            self.compute_all(std::slice::from_ref(node), &tokens);
            if let Op::Linear { x, matrix, .. } = node.op
                && let Some(tuned) = &plan.tuned[matrix.0]
            {
                on_input(&tuned.input, &self.buffers[self.homes[x.index]][..pass.rows.len() * x.width]);
            }
        }
        Ok(())
    }

    fn set_directions(&mut self, directions: Vec<i8>) -> Result<()> {
        self.directions = directions;
        Ok(())
    }

    fn update(&mut self, update: &Update) -> Result<Applied> {
        let mut applied = Applied::default();
        for tuned in self.plan.tuned_matrices() {
            applied += self.weights.update(&self.cores, tuned, &self.directions, update);
        }
        Ok(applied)
    }

    fn deltas(&mut self, matrix: MatrixId) -> Result<Vec<i16>> {
        Ok(self.weights.deltas(matrix))
    }
}

impl CpuBackend {
    /// Moves the rows whose logits are wanted to the top of each value. They are in order, so none is overwritten
    /// before it moves.
    fn gather_logits_rows(&mut self, logits_rows: &[LogitsRow]) {
        for &x in &self.carried {
            for (index, wanted) in logits_rows.iter().enumerate() {
                let start = wanted.row as usize * x.width;
                self.buffers[self.homes[x.index]].copy_within(start..start + x.width, index * x.width);
            }
        }
    }

    fn sample(&self, logits_rows: &[LogitsRow]) -> Vec<Sampled> {
        let mut sampled = vec![Sampled::default(); logits_rows.len()];
        let logits = self.plan.logits();
        let jobs = sampled.iter_mut().zip(logits_rows).zip(self.buffers[self.homes[logits.index]].chunks(logits.width));
        self.cores.each(jobs.collect(), 16 * logits_rows.len() * logits.width, &|((sampled, wanted), logits)| {
            let id = if wanted.target == LogitsRow::SAMPLE { wanted.sampling.token(logits) } else { wanted.target };
            *sampled = Sampled { id, logprob: logprob(logits, id) };
        });
        sampled
    }
}
