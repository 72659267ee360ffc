//! The launch of each plain kernel. Only its grid and its count of rows depend on the pass.

use super::super::launch::{address, launch};
use super::kernels::THREADS;
use super::{GpuBackend, arguments};
use crate::decode::op::{Node, Op, VectorId};
use crate::decode::pass::Pass;
use crate::decode::{Cache, Delta, Value};
use crate::error::Result;

const WARPS: usize = THREADS / 32;

impl GpuBackend {
    pub(super) fn launch(&self, node: &Node, pass: &Pass) -> Result<()> {
        let (stream, kernels, program, tables) = (&self.stream, &self.kernels, &self.plan.program, &self.tables());
        let (out, width, rows) = (&self.value(node.out), &(node.out.width as u32), pass.height(node.picked));
        let (by_thread, by_warp) = (node.out.width.div_ceil(THREADS), node.out.width.div_ceil(WARPS));
        // SAFETY: the arguments are the kernels'. `Program` asserted the shapes, the plan sized each buffer for the
        // largest pass, and the engine checked the ids and reserved the memories.
        let launched = unsafe {
            match node.op {
                Op::Embed { .. } | Op::Product { .. } => unreachable!("every matrix is packed for a fused step"),
                Op::Norm { x, gain, epsilon } => {
                    let (x, len, gain) = (self.value(x), program.vectors[gain.0].len() as u32, self.vector(gain));
                    let blocks = (width / len).div_ceil(WARPS as u32) as usize;
                    launch!(stream, kernels.norm, [blocks, rows], out, width, &x, &gain, &len, &epsilon)
                }
                Op::Map { x, function, times } => {
                    let (x, times) = (self.value(x), times.map_or(0, |times| self.value(times)));
                    let (function, parameter) = arguments::function(function);
                    launch!(stream, kernels.map, [by_thread, rows], out, width, &x, &function, &parameter, &times)
                }
                Op::Add { x, y, scale } => {
                    let (x, y) = (self.value(x), self.value(y));
                    launch!(stream, kernels.add, [by_thread, rows], out, width, &x, &y, &scale)
                }
                Op::Select { x, start, len, stride } => {
                    let (x, [start, len, stride]) = (self.value(x), [start, len, stride].map(|size| size as u32));
                    launch!(stream, kernels.select, [by_thread, rows], out, width, &x, &start, &len, &stride)
                }
                Op::Store { keys, values, cache } => {
                    let (blocks, cache) = (cache.width().div_ceil(THREADS), self.cache(&cache));
                    let (keys, values) = (self.value(keys), self.value(values));
                    launch!(stream, kernels.store, [blocks, rows], tables, &cache, &keys, &values)
                }
                Op::Attend { queries, cache, scale } => {
                    let (heads, cache, queries) =
                        (queries.width / cache.head_dim, self.cache(&cache), self.value(queries));
                    launch!(stream, kernels.attend, [heads, rows], out, width, tables, &cache, &queries, &scale)
                }
                Op::Convolve { x, taps, memory } => {
                    let (grid, count) = ([by_thread, pass.runs.len()], program.vectors[taps.0].len() as u32 / width);
                    let (memory, x, taps) = (memory as u32, self.value(x), self.vector(taps));
                    launch!(stream, kernels.convolve, grid, out, width, tables, &memory, &x, &taps, &count)
                }
                Op::Delta { inputs, rates, memory } => {
                    let (memory, delta) = (memory as u32, self.delta(&inputs, rates));
                    launch!(stream, kernels.delta, [by_warp, pass.runs.len()], out, width, tables, &memory, &delta)
                }
                Op::Pick { x } => {
                    let x = self.value(x);
                    launch!(stream, kernels.pick, [by_thread, rows], out, width, tables, &x)
                }
            }
        };
        Ok(launched?)
    }

    fn value(&self, value: Value) -> u64 {
        address(&self.buffers[self.fused.home(value)])
    }

    pub(super) fn vector(&self, vector: VectorId) -> u64 {
        address(&self.vectors[vector.0])
    }

    pub(super) fn tables(&self) -> arguments::Pass {
        arguments::Pass {
            rows: address(&self.rows),
            runs: address(&self.runs),
            picks: address(&self.picks),
            memories: address(&self.memories),
            memories_per_slot: self.plan.program.memories.len() as u64,
        }
    }

    fn cache(&self, cache: &Cache) -> arguments::Cache {
        let rope = &self.plan.program.ropes[cache.rope];
        arguments::Cache {
            ring: self.plan.ring(cache),
            turns: address(&self.ropes[cache.rope]),
            pairs: rope.turns.len() as u32,
            gain: rope.gain,
            memory: cache.memory as u32,
            heads: cache.heads as u32,
            head_dim: cache.head_dim as u32,
        }
    }

    fn delta(&self, inputs: &Delta, rates: VectorId) -> arguments::Delta {
        let Delta { queries, keys, values, times, strengths, key_dim } = *inputs;
        arguments::Delta {
            inputs: [queries, keys, values, times, strengths].map(|value| self.value(value)),
            rates: self.vector(rates),
            heads: times.width as u32,
            key_heads: (keys.width / key_dim) as u32,
            key_dim: key_dim as u32,
        }
    }
}
