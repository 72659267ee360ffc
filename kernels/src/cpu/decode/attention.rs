//! Rotary positions, the cache of keys and values, and attention over it.

use super::lanes::{Job, LANES, Lanes};
use super::product::multiply;
use super::rows::{exp, reduce};
use super::{Cores, Slot};
use crate::decode::pass::Row;
use crate::decode::plan::Plan;
use crate::decode::{Cache, Dtype, Rope};

/// Turns each of `heads` to `position`.
fn turn(rope: &Rope, position: u64, heads: &mut [f32], head_dim: usize) {
    const RADIANS: f64 = std::f64::consts::TAU / (1u128 << 64) as f64;
    let pairs = rope.turns.len();
    for (pair, turns) in rope.turns.iter().enumerate() {
        let (sin, cos) = ((turns.wrapping_mul(position) as i64 as f64 * RADIANS) as f32).sin_cos();
        for head in heads.chunks_mut(head_dim) {
            let (a, b) = (head[pair] * rope.gain, head[pair + pairs] * rope.gain);
            (head[pair], head[pair + pairs]) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
}

pub(super) fn store(plan: &Plan, cache: &Cache, rows: &[Row], [keys, values]: [&[f32]; 2], slots: &mut [Slot]) {
    let (ring, width, dtype) = (plan.ring(cache), cache.width(), plan.capacity.cache);
    let mut turned = vec![0.0; width];
    for ((row, keys), values) in rows.iter().zip(keys.chunks(width)).zip(values.chunks(width)) {
        turned.copy_from_slice(keys);
        turn(&plan.program.ropes[cache.rope], row.position, &mut turned, cache.head_dim);
        let bytes = bytemuck::cast_slice_mut(&mut slots[row.slot as usize][cache.memory]);
        for (index, &value) in (ring.place(row.position) * 2 * width..).zip(turned.iter().chain(values)) {
            dtype.write(bytes, index, value);
        }
    }
}

/// One operation's view of its cache.
pub(super) struct Attention<'a> {
    pub(super) plan: &'a Plan,
    pub(super) cache: &'a Cache,
    pub(super) slots: &'a [Slot],
    pub(super) scale: f32,
}

impl Attention<'_> {
    pub(super) fn attend(&self, cores: &Cores, rows: &[Row], queries: &[f32], out: &mut [f32]) {
        let (heads, width) = (self.cache.heads, queries.len() / rows.len());
        let seen = rows.iter().map(|row| (row.position as usize + 1).min(self.plan.capacity.context)).sum::<usize>();
        let groups = queries.chunks(width / heads).zip(out.chunks_mut(width / heads)).enumerate();
        cores.each(groups.collect(), 4 * seen * width, &|(index, (queries, out))| {
            let group = Group { attention: self, row: rows[index / heads], head: index % heads, queries, out };
            cores.simd.run(self.plan.capacity.cache, group);
        });
    }
}

/// The query heads of one row that share a head of the cache.
struct Group<'a> {
    attention: &'a Attention<'a>,
    row: Row,
    head: usize,
    queries: &'a [f32],
    out: &'a mut [f32],
}

impl Job for Group<'_> {
    #[inline(always)]
    fn run<L: Lanes>(self, dtype: Dtype) {
        let Attention { plan, cache, slots, scale } = *self.attention;
        let (ring, head_dim, half) = (plan.ring(cache), cache.head_dim, cache.width() * dtype.bytes());
        let keys: &[u8] = bytemuck::cast_slice(&slots[self.row.slot as usize][cache.memory]);
        let keys = &keys[self.head * head_dim * dtype.bytes()..];
        let parts = ring.visible(self.row.position);
        let places = ring.places_of(parts[0].1.clone()).chain(ring.places_of(parts[1].1.clone()));
        let starts: Vec<usize> = places.map(|place| place * 2 * half).collect();
        // [query heads][starts]
        let mut scores = vec![0.0; self.queries.len() / head_dim * starts.len()];
        let mut first = 0;
        for (position, seen) in parts.into_iter().filter(|(_, seen)| !seen.is_empty()) {
            let (mut turned, count) = (self.queries.to_vec(), (seen.end - seen.start) as usize);
            turn(&plan.program.ropes[cache.rope], position, &mut turned, head_dim);
            let key = |index: usize| &keys[starts[first + index]..];
            multiply::<L>(dtype, &turned, head_dim, count, key, |query, index, score| {
                scores[query * starts.len() + first + index] = score * scale;
            });
            first += count;
        }
        for (scores, out) in scores.chunks_mut(starts.len()).zip(self.out.chunks_mut(head_dim)) {
            softmax(scores);
            mix::<L>(dtype, scores, &keys[half..], &starts, out);
        }
    }
}

#[inline(always)]
fn softmax(scores: &mut [f32]) {
    let top = reduce([scores, scores], f32::NEG_INFINITY, |a, _| a, |a, b| if a > b { a } else { b });
    for score in scores.iter_mut() {
        *score = exp(*score - top);
    }
    let share = reduce([scores, scores], 0.0, |a, _| a, |a, b| a + b).recip();
    for score in scores {
        *score *= share;
    }
}

/// The weighted sum of the heads at `starts` in `values`.
#[inline(always)]
fn mix<L: Lanes>(dtype: Dtype, weights: &[f32], values: &[u8], starts: &[usize], out: &mut [f32]) {
    let mut at = 0;
    while at < out.len() {
        let (values, out) = (&values[at * dtype.bytes()..], &mut out[at..]);
        at += match out.len() / LANES {
            8.. => mix_registers::<L, 8>(dtype, weights, values, starts, out),
            1.. => mix_registers::<L, 1>(dtype, weights, values, starts, out),
            0 => {
                let term = |(weight, &start): (&f32, &usize)| weight * dtype.read(&values[start..], 0);
                out[0] = weights.iter().zip(starts).map(term).sum();
                1
            }
        };
    }
}

/// Does [`mix`] for the first `REGISTERS` registers of `out`, and says how many numbers that is.
#[inline(always)]
fn mix_registers<L: Lanes, const REGISTERS: usize>(
    dtype: Dtype,
    weights: &[f32],
    values: &[u8],
    starts: &[usize],
    out: &mut [f32],
) -> usize {
    let (mut sums, bytes) = ([L::splat(0.0); REGISTERS], LANES * dtype.bytes());
    for (&weight, &start) in weights.iter().zip(starts) {
        let head = &values[start..][..REGISTERS * bytes];
        for (index, sum) in sums.iter_mut().enumerate() {
            // SAFETY: `head` holds this many registers.
            *sum = sum.add_product(L::splat(weight), unsafe { L::load(dtype, head.as_ptr().add(index * bytes)) });
        }
    }
    for (out, sum) in out.as_chunks_mut().0.iter_mut().zip(sums) {
        *out = sum.to_array();
    }
    REGISTERS * LANES
}
