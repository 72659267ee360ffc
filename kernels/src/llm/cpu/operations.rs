//! Gives each operation its inputs, and shares it among the threads.

use std::ops::Range;

use super::attention::Attention;
use super::kv::LayerBlocks;
use super::linear::Linear;
use super::perturbation::perturb;
use super::recurrent::{self, DeltaRows};
use super::rope::RopeTable;
use super::{Cores, CpuBackend, rows};
use crate::llm::op::{Node, Op};
use crate::llm::pass::{Chunk, Pass};
use crate::llm::plan::Plan;
use crate::llm::{DeltaRule, KvCache, Value};

/// About the numbers in one thread's job of an operation that treats each row alone.
const PIECE: usize = 1 << 13;

/// The rows that some operations work on.
pub(super) struct Tokens<'a> {
    plan: &'a Plan,
    pass: &'a Pass,
    /// For each RoPE of the program.
    rope_tables: Vec<RopeTable>,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(plan: &'a Plan, pass: &'a Pass) -> Self {
        let tables = plan.program.ropes.iter().map(|rope| RopeTable::new(rope, &pass.rows, plan.capacity.context));
        Self { plan, pass, rope_tables: tables.collect() }
    }

    fn attention(&'a self, cache: &'a KvCache) -> Attention<'a> {
        Attention {
            cache,
            dtype: self.plan.capacity.kv_dtype,
            ring: self.plan.ring(cache),
            rows: &self.pass.rows,
            rope_table: &self.rope_tables[cache.rope],
            block_tables: &self.pass.block_tables,
            placement: self.plan.kv.placements[cache.memory],
        }
    }

    fn blocks(&self, chunk: &Chunk, memory: usize) -> LayerBlocks<'a> {
        LayerBlocks {
            table: &self.pass.block_tables[chunk.table as usize..],
            placement: self.plan.kv.placements[memory],
        }
    }
}

impl Cores {
    /// Gives `job` each piece of `out` with the index at which it starts. A piece is made of whole groups.
    fn each_piece(&self, out: &mut [f32], group: usize, job: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let (piece, work) = (PIECE.next_multiple_of(group), 4 * out.len());
        self.each(out.chunks_mut(piece).enumerate().collect(), work, &|(index, out)| job(index * piece, out));
    }
}

impl CpuBackend {
    pub(super) fn compute_all(&mut self, nodes: &[Node], tokens: &Tokens<'_>) {
        for node in nodes {
            let mut out = std::mem::take(&mut self.buffers[self.homes[node.out.index]]);
            self.compute(node, tokens, &mut out[..tokens.pass.rows.len() * node.out.width]);
            self.buffers[self.homes[node.out.index]] = out;
        }
    }

    fn compute(&mut self, node: &Node, tokens: &Tokens<'_>, out: &mut [f32]) {
        let Self { plan, cores, weights, directions, buffers, homes, .. } = self;
        let (vectors, width) = (&plan.program.vectors, node.out.width);
        let part = |x: Value, rows: Range<usize>| &buffers[homes[x.index]][rows.start * x.width..rows.end * x.width];
        let all = |x: Value| part(x, 0..tokens.pass.rows.len());
        match node.op {
            Op::Embed { table, scale } => {
                let rows = tokens.pass.rows.iter().zip(out.chunks_mut(width)).collect();
                let work = 16 * tokens.pass.rows.len() * width;
                cores.each(rows, work, &|(row, out)| weights.embed(table, row.id as usize, scale, out));
            }
            Op::Linear { x, matrix, bias } => {
                let bias = bias.map(|bias| &vectors[bias.0][..]);
                Linear { x: all(x), weights: weights.panels(matrix), scales: weights.scales(matrix), bias }
                    .run(cores, out);
                if let Some(tuned) = &plan.tuned[matrix.0] {
                    perturb(cores, tuned, directions, &tokens.pass.noise, all(x), out);
                }
            }
            Op::Norm { x, gain, epsilon } => {
                let gain = &vectors[gain.0];
                cores.each_piece(out, gain.len(), &|at, out| rows::norm(&all(x)[at..], gain, epsilon, out));
            }
            Op::Map { x, function, factor } => {
                cores.each_piece(out, 1, &|at, out| {
                    rows::map(&all(x)[at..], function, factor.map(|y| &all(y)[at..]), out)
                });
            }
            Op::Add { x, y, scale } => {
                cores.each_piece(out, 1, &|at, out| rows::add(&all(x)[at..], &all(y)[at..], scale, out))
            }
            Op::Select { x, start, len, stride } => {
                let groups = out.chunks_mut(len).zip(all(x).chunks(stride));
                groups.for_each(|(out, x)| out.copy_from_slice(&x[start..start + len]));
            }
            Op::StoreKv { keys, values, cache } => tokens.attention(&cache).store([keys, values].map(all)),
            Op::Attend { queries, cache, scale } => {
                tokens.attention(&cache).attend(cores, all(queries), scale, out);
            }
            Op::Convolve { x, taps, memory } => {
                for chunk in &tokens.pass.chunks {
                    let x = part(x, chunk.rows());
                    let (taps, out) = (&vectors[taps.0], &mut out[chunk.rows().start * width..][..x.len()]);
                    // SAFETY: the program gave the state this length, and only this operation uses it.
                    let past = unsafe { tokens.blocks(chunk, memory).state(taps.len() - width) };
                    recurrent::convolve(cores, x, taps, past, out);
                }
            }
            Op::DeltaRule { inputs: DeltaRule { queries, keys, values, dt, beta, key_dim }, a, memory } => {
                for chunk in &tokens.pass.chunks {
                    let [queries, keys, values, dt, beta] =
                        [queries, keys, values, dt, beta].map(|x| part(x, chunk.rows()));
                    let (a, out) = (&vectors[a.0], &mut out[chunk.rows().start * width..][..values.len()]);
                    // SAFETY: as above.
                    let state = unsafe { tokens.blocks(chunk, memory).state(width * key_dim) };
                    DeltaRows { queries, keys, values, dt, beta, a, key_dim }.run(cores, state, out);
                }
            }
            // The other rows were dropped at the end of the body.
            Op::GatherLogitsRows { x } => out.copy_from_slice(all(x)),
        }
    }
}
