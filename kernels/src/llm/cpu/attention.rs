//! Attention over a cache, as two multiplications with a softmax between them.
//!
//! Neighbouring tokens of a sequence attend together, to all that any of them sees. What one does not see gets a
//! weight of exactly 0, which changes no bit of its sums.

use std::iter::repeat;
use std::ops::Range;

use multiversion::multiversion;

use super::Cores;
use super::columns::Columns;
use super::gemm::Gemm;
use super::kv::{LayerBlocks, by_block};
use super::lanes::{LANES, Simd};
use super::rope::RopeTable;
use super::rows::reduce;
use crate::llm::exponential::exp;
use crate::llm::kv::{Placement, Ring, padded_head_dim};
use crate::llm::pass::Row;
use crate::llm::{Dtype, KvCache};

/// About this many queries share one reading of a head of the cache.
const QUERIES: usize = 24;

/// One operation's view of its cache.
pub(super) struct Attention<'a> {
    pub(super) cache: &'a KvCache,
    pub(super) dtype: Dtype,
    pub(super) ring: Ring,
    pub(super) rows: &'a [Row],
    pub(super) rope_table: &'a RopeTable,
    pub(super) block_tables: &'a [u64],
    pub(super) placement: Placement,
}

impl<'a> Attention<'a> {
    fn blocks(&self, row: usize) -> LayerBlocks<'a> {
        LayerBlocks { table: &self.block_tables[self.rows[row].table as usize..], placement: self.placement }
    }

    pub(super) fn store(&self, [keys, values]: [&[f32]; 2]) {
        let (width, mut rotated) = (self.cache.width(), keys.to_vec());
        for (index, (keys, values)) in rotated.chunks_mut(width).zip(values.chunks(width)).enumerate() {
            self.rope_table.rotate(Some(index), keys, self.cache.head_dim);
            let place = self.ring.place(self.rows[index].position);
            // SAFETY: operations run one at a time, and this one on one thread.
            unsafe { self.blocks(index).put(self.cache, self.dtype, place, [keys, values]) };
        }
    }

    pub(super) fn attend(&self, cores: &Cores, queries: &[f32], scale: f32, mut out: &mut [f32]) {
        let width = queries.len() / self.rows.len();
        let group = width / self.cache.width();
        // A group of query heads is cut up only to give every thread a job.
        let is_enough = |heads: &usize| self.rows.len() * self.cache.heads * (group / heads) >= cores.threads();
        let heads = (1..=group).rev().filter(|&heads| group.is_multiple_of(heads)).find(is_enough).unwrap_or(1);
        let (mut jobs, mut first, mut seen) = (Vec::new(), 0, 0);
        for rows in
            self.rows.chunk_by(|a, b| a.table == b.table).flat_map(|chunk| chunk.chunks(QUERIES.div_ceil(heads)))
        {
            let own = out.split_off_mut(..rows.len() * width).expect("there is an output for each row");
            let strips = Columns::split(own, width, repeat(heads * self.cache.head_dim));
            jobs.extend(strips.into_iter().map(|strip| (first..first + rows.len(), strip)));
            first += rows.len();
            seen += rows.len()
                * self.ring.visible(rows[0].position).into_iter().map(|(_, seen)| seen.count()).sum::<usize>();
        }
        // Later tokens see more, and the longest jobs should come first.
        jobs.reverse();
        cores.each(jobs, 4 * seen * width, &|(rows, out)| {
            let blocks = self.blocks(rows.start);
            let head = out.range.start / self.cache.head_dim / group;
            Tile { attention: self, simd: cores.simd, blocks, head, heads, rows }.run((queries, width), scale, out);
        });
    }
}

/// Some query heads of some rows of one sequence, which share a head of the cache.
struct Tile<'a> {
    attention: &'a Attention<'a>,
    simd: Simd,
    blocks: LayerBlocks<'a>,
    /// Of the cache.
    head: usize,
    /// Of the queries, in each row.
    heads: usize,
    rows: Range<usize>,
}

/// Tokens that are neighbours both in their sequence and in the cache.
struct Span {
    /// Which of [`Ring::visible`] they are from.
    part: usize,
    position: u64,
    places: Range<usize>,
    /// Where their scores are in a query's row of scores. These cover whole panels.
    columns: Range<usize>,
}

impl Span {
    /// The column of a position's score, or the nearest edge.
    fn column(&self, position: u64) -> usize {
        let within = position.saturating_sub(self.position).min(self.places.len() as u64);
        self.columns.start + self.places.start % LANES + within as usize
    }
}

impl Tile<'_> {
    fn run(&self, (queries, width): (&[f32], usize), scale: f32, mut out: Columns<'_>) {
        let (cache, spans) = (self.attention.cache, self.spans());
        let (count, len) = (self.rows.len() * self.heads, spans.last().map_or(0, |span| span.columns.end));
        let mut scores = vec![0.0; count * len];
        for span in &spans {
            let own = self.rows.clone().map(|row| &queries[row * width..][out.range.clone()]);
            self.score(span, &self.rotated(span.part, own, scale), &mut scores);
        }
        let shares: Vec<_> = scores
            .chunks_mut(len)
            .enumerate()
            .map(|(query, scores)| {
                self.hide(self.rows.start + query / self.heads, &spans, scores);
                exponentiate(scores).recip()
            })
            .collect();
        let mut sums = vec![0.0; count * padded_head_dim(cache)];
        spans.iter().for_each(|span| self.mix(span, &scores, &mut sums));
        for (query, (sums, share)) in sums.chunks(padded_head_dim(cache)).zip(shares).enumerate() {
            let out = &mut out.row(query / self.heads)[query % self.heads * cache.head_dim..][..cache.head_dim];
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * share);
        }
    }

    fn visible(&self, row: usize) -> [(u64, Range<u64>); 2] {
        self.attention.ring.visible(self.attention.rows[row].position)
    }

    /// All that any of the rows sees, the oldest first.
    fn spans(&self) -> Vec<Span> {
        let (first, last, mut spans) = (self.visible(self.rows.start), self.visible(self.rows.end - 1), Vec::new());
        for part in 0..2 {
            let mut position = first[part].1.start;
            for places in self.attention.ring.places_of(position..last[part].1.end) {
                let (start, len) = (spans.last().map_or(0, |span: &Span| span.columns.end), places.len());
                let columns = start..start + (places.start % LANES + len).next_multiple_of(LANES);
                spans.push(Span { part, position, places, columns });
                position += len as u64;
            }
        }
        spans
    }

    /// `[rows][heads][head_dim]`, scaled, and rotated as they are for one part of what they see.
    fn rotated<'q>(&self, part: usize, queries: impl Iterator<Item = &'q [f32]>, scale: f32) -> Vec<f32> {
        let Attention { cache, rows, rope_table, .. } = *self.attention;
        let mut rotated = Vec::with_capacity(self.rows.len() * self.heads * cache.head_dim);
        for (row, queries) in self.rows.clone().zip(queries) {
            let (start, is_own) = (rotated.len(), self.visible(row)[part].0 == rows[row].position);
            rotated.extend(queries.iter().map(|query| query * scale));
            rope_table.rotate(is_own.then_some(row), &mut rotated[start..], cache.head_dim);
        }
        rotated
    }

    fn score(&self, span: &Span, queries: &[f32], scores: &mut [f32]) {
        let Attention { cache, dtype, .. } = *self.attention;
        let rows = self.rows.len() * self.heads;
        let len = scores.len() / rows;
        for places in by_block(span.places.clone()) {
            let column = span.columns.start + (places.start / LANES - span.places.start / LANES) * LANES;
            let weights = self.blocks.keys(cache, dtype, self.head, places);
            let sums = (&mut scores[column..], len);
            self.simd.gemm(Gemm { rows, x: (queries, cache.head_dim), sums, weights });
        }
    }

    /// Marks the scores of what a row does not see.
    fn hide(&self, row: usize, spans: &[Span], scores: &mut [f32]) {
        let visible = self.visible(row);
        for span in spans {
            let seen = &visible[span.part].1;
            scores[span.columns.start..span.column(seen.start)].fill(HIDDEN);
            scores[span.column(seen.end)..span.columns.end].fill(HIDDEN);
        }
    }

    fn mix(&self, span: &Span, scores: &[f32], sums: &mut [f32]) {
        let Attention { cache, dtype, .. } = *self.attention;
        let rows = self.rows.len() * self.heads;
        for places in by_block(span.places.clone()) {
            let x = (&scores[span.column(span.position) + places.start - span.places.start..], scores.len() / rows);
            let weights = self.blocks.values(cache, dtype, self.head, places);
            self.simd.gemm(Gemm { rows, x, sums: (sums, padded_head_dim(cache)), weights });
        }
    }
}

const HIDDEN: f32 = f32::NEG_INFINITY;

/// Turns scores into the weights of a softmax, but for their sum, which it gives. A place always falls in the same
/// lane, so the hidden scores around it do not change that sum's order.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn exponentiate(scores: &mut [f32]) -> f32 {
    let top = reduce([scores, scores], HIDDEN, |a, _| a, |a, b| if a > b { a } else { b });
    for score in scores.iter_mut() {
        *score = exp(*score - top);
    }
    reduce([scores, scores], 0.0, |a, _| a, |a, b| a + b)
}
