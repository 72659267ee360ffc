//! Gives each operation its inputs, and shares it among the threads.

use std::ops::Range;

use super::attention::Attention;
use super::product::Product;
use super::recurrent::{self, DeltaRows};
use super::rotation::Rotations;
use super::{Cores, CpuBackend, rows};
use crate::decode::op::{Node, Op};
use crate::decode::pass::{Row, Run};
use crate::decode::plan::Plan;
use crate::decode::{Cache, Delta, Value};

/// About the numbers in one thread's job of an operation that treats each row alone.
const PIECE: usize = 1 << 13;

/// The rows that some operations work on.
pub(super) struct Tokens<'a> {
    rows: &'a [Row],
    runs: &'a [Run],
    /// For each rope.
    rotations: Vec<Rotations>,
}

impl<'a> Tokens<'a> {
    pub(super) fn new(plan: &Plan, rows: &'a [Row], runs: &'a [Run]) -> Self {
        let rotations = plan.program.ropes.iter().map(|rope| Rotations::new(rope, rows, plan.capacity.context));
        Self { rows, runs, rotations: rotations.collect() }
    }

    fn attention(&'a self, plan: &Plan, cache: &'a Cache) -> Attention<'a> {
        let (dtype, ring) = (plan.capacity.cache, plan.ring(cache));
        Attention { cache, dtype, ring, rows: self.rows, rotations: &self.rotations[cache.rope] }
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
            let mut out = std::mem::take(&mut self.buffers[self.plan.home(node.out)]);
            self.compute(node, tokens, &mut out[..tokens.rows.len() * node.out.width]);
            self.buffers[self.plan.home(node.out)] = out;
        }
    }

    fn compute(&mut self, node: &Node, tokens: &Tokens<'_>, out: &mut [f32]) {
        let Self { plan, cores, weights, buffers, slots, .. } = self;
        let (vectors, width) = (&plan.program.vectors, node.out.width);
        let part = |x: Value, rows: Range<usize>| &buffers[plan.home(x)][rows.start * x.width..rows.end * x.width];
        let all = |x: Value| part(x, 0..tokens.rows.len());
        match node.op {
            Op::Embed { table, scale } => {
                let rows = tokens.rows.iter().zip(out.chunks_mut(width)).collect();
                let work = 16 * tokens.rows.len() * width;
                cores.each(rows, work, &|(row, out)| weights.embed(table, row.id as usize, scale, out));
            }
            Op::Product { x, matrix, bias } => {
                let bias = bias.map(|bias| &vectors[bias.0][..]);
                Product { x: all(x), weights: weights.panels(matrix), scales: weights.scales(matrix), bias }
                    .run(cores, out);
            }
            Op::Norm { x, gain, epsilon } => {
                let gain = &vectors[gain.0];
                cores.each_piece(out, gain.len(), &|at, out| rows::norm(&all(x)[at..], gain, epsilon, out));
            }
            Op::Map { x, function, times } => {
                cores.each_piece(out, 1, &|at, out| {
                    rows::map(&all(x)[at..], function, times.map(|y| &all(y)[at..]), out)
                });
            }
            Op::Add { x, y, scale } => {
                cores.each_piece(out, 1, &|at, out| rows::add(&all(x)[at..], &all(y)[at..], scale, out))
            }
            Op::Select { x, start, len, stride } => {
                let groups = out.chunks_mut(len).zip(all(x).chunks(stride));
                groups.for_each(|(out, x)| out.copy_from_slice(&x[start..start + len]));
            }
            Op::Store { keys, values, cache } => tokens.attention(plan, &cache).store([keys, values].map(all), slots),
            Op::Attend { queries, cache, scale } => {
                tokens.attention(plan, &cache).attend(cores, all(queries), scale, slots, out);
            }
            Op::Convolve { x, taps, memory } => {
                for run in tokens.runs {
                    let (x, past) = (part(x, run.rows()), slots[run.slot as usize].memories[memory].state());
                    let (taps, out) = (&vectors[taps.0], &mut out[run.rows().start * width..][..x.len()]);
                    recurrent::convolve(cores, x, taps, &mut past[..taps.len() - width], out);
                }
            }
            Op::Delta { inputs: Delta { queries, keys, values, times, strengths, key_dim }, rates, memory } => {
                for run in tokens.runs {
                    let [queries, keys, values, times, strengths] =
                        [queries, keys, values, times, strengths].map(|x| part(x, run.rows()));
                    let (rates, out) = (&vectors[rates.0], &mut out[run.rows().start * width..][..values.len()]);
                    let state = &mut slots[run.slot as usize].memories[memory].state()[..width * key_dim];
                    DeltaRows { queries, keys, values, times, strengths, rates, key_dim }.run(cores, state, out);
                }
            }
            // The other rows were dropped at the end of the body.
            Op::Pick { x } => out.copy_from_slice(all(x)),
        }
    }
}
