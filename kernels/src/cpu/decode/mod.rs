//! Runs decoding programs on the CPU. Each operation here is the twin of a kernel in `cuda::decode`.

mod attention;
mod bandwidth;
mod columns;
mod crew;
mod lanes;
mod multiply;
mod operations;
mod product;
mod recurrent;
mod room;
mod rotation;
mod rows;
mod slot;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use self::crew::Crew;
use self::lanes::Simd;
use self::operations::Tokens;
use self::slot::Slot;
use self::weights::Weights;
use super::{Cpu, Team};
use crate::decode::op::{Node, Op, Value};
use crate::decode::pass::{Backend, Chosen, Pass, Pick};
use crate::decode::plan::Plan;
use crate::decode::{Engine, logprob};
use crate::error::{Error, Result};

/// Below about this many multiply-adds, sharing costs more than it saves.
const SHARED_WORK: usize = 1 << 15;

struct Cores {
    crew: Crew,
    simd: Simd,
}

impl Cores {
    fn threads(&self) -> usize {
        self.crew.len()
    }

    /// Does `jobs`, which hold about `work` multiply-adds in all.
    fn each<J: Send>(&self, jobs: Vec<J>, work: usize, job: &(dyn Fn(J) + Sync)) {
        if work < SHARED_WORK { jobs.into_iter().for_each(job) } else { self.crew.each(jobs, job) }
    }
}

struct CpuBackend {
    plan: Arc<Plan>,
    cores: Cores,
    weights: Weights,
    buffers: Vec<Vec<f32>>,
    slots: Vec<Slot>,
    /// The bytes that the weights leave for the slots.
    room: usize,
    /// The nodes up to the last that writes a memory. The rest matter only to the rows that are picked.
    body: usize,
    /// The values that the rest read from those nodes.
    carried: Vec<Value>,
}

impl Cpu {
    pub(crate) fn engine(&self, plan: Plan) -> Result<Engine> {
        self.engine_on(Simd::best(), plan)
    }

    fn engine_on(&self, simd: Simd, plan: Plan) -> Result<Engine> {
        let (plan, memory) = (Arc::new(plan), room::memory_bytes());
        plan.check_fit(plan.buffers.iter().sum::<usize>() * size_of::<f32>(), memory, "this machine")?;
        let (body, carried) = split(&plan.program.nodes);
        let backend = CpuBackend {
            weights: Weights::load(&Team::new(self.threads)?, &plan.program)?,
            buffers: plan.buffers.iter().map(|&len| vec![0.0; len]).collect(),
            slots: vec![Slot::default(); plan.capacity.slots],
            room: memory - plan.weight_bytes(),
            cores: Cores { crew: Crew::new(self.threads)?, simd },
            plan: plan.clone(),
            body,
            carried,
        };
        Ok(Engine::new(plan, Box::new(backend)))
    }
}

/// Finds [`CpuBackend::body`] and [`CpuBackend::carried`].
fn split(nodes: &[Node]) -> (usize, Vec<Value>) {
    let remembers = |node: &Node| matches!(node.op, Op::Store { .. } | Op::Convolve { .. } | Op::Delta { .. });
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
        let advice = "lower --context, or decode fewer sequences at once";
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

    fn run(&mut self, pass: &Pass) -> Result<Vec<Chosen>> {
        let plan = self.plan.clone();
        let (body, rest) = plan.program.nodes.split_at(self.body);
        self.compute_all(body, &Tokens::new(&plan, &pass.rows, &pass.runs));
        if pass.picks.is_empty() {
            return Ok(Vec::new());
        }
        self.keep_picked(&pass.picks);
        let picked: Vec<_> = pass.picks.iter().map(|pick| pass.rows[pick.row as usize]).collect();
        self.compute_all(rest, &Tokens::new(&plan, &picked, &[]));
        Ok(self.choose(&pass.picks))
    }

    fn logits(&mut self, pick: usize) -> Result<Vec<f32>> {
        let logits = self.plan.logits();
        Ok(self.buffers[self.plan.home(logits)][pick * logits.width..][..logits.width].to_vec())
    }
}

impl CpuBackend {
    /// Moves the picked rows to the top of each value. They are in order, so none is overwritten before it moves.
    fn keep_picked(&mut self, picks: &[Pick]) {
        for &x in &self.carried {
            for (index, pick) in picks.iter().enumerate() {
                let start = pick.row as usize * x.width;
                self.buffers[self.plan.home(x)].copy_within(start..start + x.width, index * x.width);
            }
        }
    }

    fn choose(&self, picks: &[Pick]) -> Vec<Chosen> {
        let (mut chosen, logits) = (vec![Chosen::default(); picks.len()], self.plan.logits());
        let jobs = chosen.iter_mut().zip(picks).zip(self.buffers[self.plan.home(logits)].chunks(logits.width));
        self.cores.each(jobs.collect(), 16 * picks.len() * logits.width, &|((chosen, pick), logits)| {
            let id = if pick.target == Pick::DRAWN { pick.draw.token(logits) } else { pick.target };
            *chosen = Chosen { id, logprob: logprob(logits, id) };
        });
        chosen
    }
}
