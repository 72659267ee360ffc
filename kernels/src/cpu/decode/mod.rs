//! Runs decoding programs on the CPU. Each operation here is the twin of a kernel in `cuda::decode`.

mod attention;
mod bandwidth;
mod columns;
mod lanes;
mod product;
mod recurrent;
mod room;
mod rows;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use self::attention::Attention;
use self::lanes::Simd;
use self::recurrent::DeltaRows;
use self::weights::Weights;
use super::{Cpu, Team};
use crate::decode::op::{Node, Op};
use crate::decode::pass::{Backend, Chosen, Pass, Pick};
use crate::decode::plan::Plan;
use crate::decode::{Delta, Engine, Value, logprob};
use crate::error::{Error, Result};

/// Below about this many multiply-adds, waking a thread costs more than it saves.
const SHARED_WORK: usize = 1 << 16;
/// The numbers in one thread's job of an elementwise operation.
const PIECE: usize = 1 << 13;

/// A sequence's memories. Caches of 16-bit values are packed into the floats.
type Slot = Vec<Vec<f32>>;

struct Cores {
    team: Team,
    simd: Simd,
}

impl Cores {
    /// Does `jobs`, which hold about `work` multiply-adds in all.
    fn each<J: Send>(&self, jobs: Vec<J>, work: usize, job: &(dyn Fn(J) + Sync)) {
        if work < SHARED_WORK { jobs.into_iter().for_each(job) } else { self.team.for_each(jobs, job) }
    }
}

struct CpuBackend {
    plan: Arc<Plan>,
    cores: Cores,
    weights: Vec<Weights>,
    buffers: Vec<Vec<f32>>,
    slots: Vec<Slot>,
    /// The bytes that the weights leave for the slots.
    room: usize,
}

impl Cpu {
    pub(crate) fn engine(&self, plan: Plan) -> Result<Engine> {
        self.engine_on(Simd::best(), plan)
    }

    fn engine_on(&self, simd: Simd, plan: Plan) -> Result<Engine> {
        let (plan, memory) = (Arc::new(plan), room::memory_bytes());
        plan.check_fit(memory, "this machine")?;
        let team = Team::new(self.threads)?;
        let backend = CpuBackend {
            weights: plan.program.matrices.iter().map(|matrix| Weights::load(&team, matrix)).collect::<Result<_>>()?,
            buffers: plan.buffers.iter().map(|&len| vec![0.0; len]).collect(),
            slots: vec![Slot::new(); plan.capacity.slots],
            room: memory - plan.weight_bytes(),
            cores: Cores { team, simd },
            plan: plan.clone(),
        };
        Ok(Engine::new(plan, Box::new(backend)))
    }
}

/// Extends `array` with zeros to at least `len`.
fn grow<T: Clone + Default>(array: &mut Vec<T>, len: usize, purpose: &str) -> Result<()> {
    if len > array.len() {
        let refused = |_| Error::Usage(format!("this machine has no memory left for {purpose}"));
        array.try_reserve_exact(len - array.len()).map_err(refused)?;
        array.resize(len, T::default());
    }
    Ok(())
}

impl Backend for CpuBackend {
    fn reserve(&mut self, slot: usize, sizes: &[usize]) -> Result<()> {
        const PURPOSE: &str = "the cache; lower --context, or decode fewer sequences at once";
        let held = self.slots[slot].iter().map(|memory| size_of_val(&memory[..])).sum::<usize>();
        let more = sizes.iter().sum::<usize>().saturating_sub(held);
        if more > 0 && self.reserved_bytes() + more > self.room {
            return Err(Error::Usage(format!("this machine has no memory left for {PURPOSE}")));
        }
        self.slots[slot].resize(sizes.len(), Vec::new());
        self.slots[slot].iter_mut().zip(sizes).try_for_each(|(memory, size)| grow(memory, size.div_ceil(4), PURPOSE))
    }

    fn release(&mut self, slot: usize) {
        self.slots[slot].clear();
    }

    fn reserved_bytes(&self) -> usize {
        self.slots.iter().flatten().map(|memory| size_of_val(&memory[..])).sum()
    }

    fn run(&mut self, pass: &Pass) -> Result<Vec<Chosen>> {
        let plan = self.plan.clone();
        for node in plan.program.nodes.iter().filter(|node| pass.height(node.picked) > 0) {
            let mut out = std::mem::take(&mut self.buffers[plan.home(node.out)]);
            self.compute(node, pass, &mut out[..pass.height(node.picked) * node.out.width]);
            self.buffers[plan.home(node.out)] = out;
        }
        let (mut chosen, width) = (vec![Chosen::default(); pass.picks.len()], plan.logits().width);
        let jobs = chosen.iter_mut().zip(&pass.picks).zip(self.buffers[plan.home(plan.logits())].chunks(width));
        self.cores.each(jobs.collect(), 16 * pass.picks.len() * width, &|((chosen, pick), logits)| {
            let id = if pick.target == Pick::DRAWN { pick.draw.token(logits) } else { pick.target };
            *chosen = Chosen { id, logprob: logprob(logits, id) };
        });
        Ok(chosen)
    }

    fn logits(&mut self, pick: usize) -> Result<Vec<f32>> {
        let logits = self.plan.logits();
        Ok(self.buffers[self.plan.home(logits)][pick * logits.width..][..logits.width].to_vec())
    }
}

impl CpuBackend {
    fn compute(&mut self, node: &Node, pass: &Pass, out: &mut [f32]) {
        let Self { plan, cores, weights, buffers, slots, .. } = self;
        let (program, width, height) = (&plan.program, node.out.width, pass.height(node.picked));
        let part =
            |x: Value, rows: std::ops::Range<usize>| &buffers[plan.home(x)][rows.start * x.width..rows.end * x.width];
        let all = |x: Value| part(x, 0..height);
        match node.op {
            Op::Embed { table, scale } => {
                for (row, out) in pass.rows.iter().zip(out.chunks_mut(width)) {
                    weights[table.0].embed(row.id as usize, scale, out);
                }
            }
            Op::Product { x, matrix, bias } => {
                let bias = bias.map(|bias| &program.vectors[bias.0][..]);
                product::product(cores, all(x), &weights[matrix.0], bias, out);
            }
            Op::Norm { x, gain, epsilon } => rows::norm(all(x), &program.vectors[gain.0], epsilon, out),
            Op::Map { x, function, times } => {
                let (x, times) = (all(x), times.map(all));
                cores.each(out.chunks_mut(PIECE).enumerate().collect(), 8 * x.len(), &|(index, out)| {
                    rows::map(&x[index * PIECE..], function, times.map(|times| &times[index * PIECE..]), out);
                });
            }
            Op::Add { x, y, scale } => {
                out.iter_mut().zip(all(x)).zip(all(y)).for_each(|((out, x), y)| *out = (x + y) * scale);
            }
            Op::Select { x, start, len, stride } => {
                let groups = out.chunks_mut(len).zip(all(x).chunks(stride));
                groups.for_each(|(out, x)| out.copy_from_slice(&x[start..start + len]));
            }
            Op::Store { keys, values, cache } => {
                attention::store(plan, &cache, &pass.rows, [keys, values].map(all), slots)
            }
            Op::Attend { queries, cache, scale } => {
                Attention { plan, cache: &cache, slots, scale }.attend(cores, &pass.rows, all(queries), out);
            }
            Op::Convolve { x, taps, memory } => {
                for run in &pass.runs {
                    let (x, past) = (part(x, run.rows()), &mut slots[run.slot as usize][memory]);
                    let out = &mut out[run.rows().start * width..][..x.len()];
                    recurrent::convolve(x, width, &program.vectors[taps.0], past, out);
                }
            }
            Op::Delta { inputs: Delta { queries, keys, values, times, strengths, key_dim }, rates, memory } => {
                for run in &pass.runs {
                    let [queries, keys, values, times, strengths] =
                        [queries, keys, values, times, strengths].map(|x| part(x, run.rows()));
                    let (rates, out) =
                        (&program.vectors[rates.0], &mut out[run.rows().start * width..][..values.len()]);
                    let rows = DeltaRows { queries, keys, values, times, strengths, rates, key_dim };
                    rows.run(cores, &mut slots[run.slot as usize][memory], out);
                }
            }
            Op::Pick { x } => {
                for (pick, out) in pass.picks.iter().zip(out.chunks_mut(width)) {
                    out.copy_from_slice(part(x, pick.row as usize..pick.row as usize + 1));
                }
            }
        }
    }
}
