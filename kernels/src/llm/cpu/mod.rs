//! Runs decoding programs on the CPU. Each operation here is the reference for a kernel in `cuda`.
#![allow(unsafe_code)]

mod attention;
mod bandwidth;
mod columns;
mod gemm;
mod lanes;
mod linear;
mod operations;
mod recurrent;
mod rope;
mod rows;
mod slot;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use self::lanes::Simd;
use self::operations::Tokens;
use self::slot::Slot;
use self::weights::Weights;
use super::buffers::BufferPlanner;
use crate::error::{Error, OptionName, Result};
use crate::llm::op::{Node, Op, Value};
use crate::llm::pass::{Backend, LogitsRow, MAX_LOGITS_ROWS, Pass, Sampled};
use crate::llm::plan::Plan;
use crate::llm::{Engine, logprob};
use crate::runtime::cpu::{Cpu, SpinPool, ThreadPool, memory};

/// Below about this many multiply-adds, sharing costs more than it saves.
const SHARED_WORK: usize = 1 << 15;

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
    buffers: Vec<Vec<f32>>,
    /// The buffer of each value.
    homes: Vec<usize>,
    slots: Vec<Slot>,
    /// The bytes that the weights leave for the slots.
    room: usize,
    /// The nodes up to the last that writes a memory. The rest matter only to the rows whose logits are wanted.
    body: usize,
    /// The values that the rest read from those nodes.
    carried: Vec<Value>,
}

impl Cpu {
    pub(crate) fn engine(&self, plan: Plan) -> Result<Engine> {
        self.engine_on(Simd::best(), plan)
    }

    fn engine_on(&self, simd: Simd, plan: Plan) -> Result<Engine> {
        let plan = Arc::new(plan);
        let memory = memory::memory_bytes();
        let (homes, buffer_bytes) = assign_buffers(&plan);
        plan.check_fit(buffer_bytes.iter().sum(), memory, "this machine")?;
        let (body, carried) = split(&plan.program.nodes);
        let backend = CpuBackend {
            weights: Weights::load(&ThreadPool::new(self.threads)?, &plan.program)?,
            buffers: buffer_bytes.iter().map(|bytes| vec![0.0; bytes / size_of::<f32>()]).collect(),
            homes,
            slots: vec![Slot::default(); plan.capacity.slots],
            room: memory - plan.weight_bytes(),
            cores: Cores { pool: SpinPool::new(self.threads)?, simd },
            plan: plan.clone(),
            body,
            carried,
        };
        Ok(Engine::new(plan, Box::new(backend)))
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
        let rows = if node.in_head { MAX_LOGITS_ROWS } else { plan.rows };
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
    fn reserve(&mut self, slot: usize, sizes: &[usize]) -> Result<()> {
        let (bytes, held) = (sizes.iter().sum::<usize>(), self.slots[slot].bytes);
        if bytes <= held && self.slots[slot].memories.len() == sizes.len() {
            return Ok(());
        }
        let advice = format!("lower {}, or decode fewer sequences at once", OptionName("context"));
        let refusal = || Error::Usage(format!("this machine has no memory left for the cache; {advice}"));
        if self.reserved_bytes() - held + bytes > self.room {
            return Err(refusal());
        }
        let slot = &mut self.slots[slot];
        slot.memories.resize_with(sizes.len(), Default::default);
        for ((arrays, memory), &size) in slot.memories.iter_mut().zip(&self.plan.program.memories).zip(sizes) {
            arrays.grow(&self.plan, memory, size).ok_or_else(refusal)?;
        }
        slot.bytes = bytes;
        Ok(())
    }

    fn release(&mut self, slot: usize) {
        self.slots[slot] = Slot::default();
    }

    fn reserved_bytes(&self) -> usize {
        self.slots.iter().map(|slot| slot.bytes).sum()
    }

    fn run(&mut self, pass: &Pass) -> Result<Vec<Sampled>> {
        let plan = self.plan.clone();
        let (body, rest) = plan.program.nodes.split_at(self.body);
        self.compute_all(body, &Tokens::new(&plan, &pass.rows, &pass.chunks));
        if pass.logits_rows.is_empty() {
            return Ok(Vec::new());
        }
        self.gather_logits_rows(&pass.logits_rows);
        let in_head: Vec<_> = pass.logits_rows.iter().map(|pick| pass.rows[pick.row as usize]).collect();
        self.compute_all(rest, &Tokens::new(&plan, &in_head, &[]));
        Ok(self.choose(&pass.logits_rows))
    }

    fn logits(&mut self, pick: usize) -> Result<Vec<f32>> {
        let logits = self.plan.logits();
        Ok(self.buffers[self.homes[logits.index]][pick * logits.width..][..logits.width].to_vec())
    }
}

impl CpuBackend {
    /// Moves the rows whose logits are wanted to the top of each value. They are in order, so none is overwritten
    /// before it moves.
    fn gather_logits_rows(&mut self, logits_rows: &[LogitsRow]) {
        for &x in &self.carried {
            for (index, pick) in logits_rows.iter().enumerate() {
                let start = pick.row as usize * x.width;
                self.buffers[self.homes[x.index]].copy_within(start..start + x.width, index * x.width);
            }
        }
    }

    fn choose(&self, logits_rows: &[LogitsRow]) -> Vec<Sampled> {
        let (mut sampled, logits) = (vec![Sampled::default(); logits_rows.len()], self.plan.logits());
        let jobs = sampled.iter_mut().zip(logits_rows).zip(self.buffers[self.homes[logits.index]].chunks(logits.width));
        self.cores.each(jobs.collect(), 16 * logits_rows.len() * logits.width, &|((sampled, pick), logits)| {
            let id = if pick.target == LogitsRow::SAMPLE { pick.sampling.token(logits) } else { pick.target };
            *sampled = Sampled { id, logprob: logprob(logits, id) };
        });
        sampled
    }
}
