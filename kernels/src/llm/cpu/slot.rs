//! What a sequence keeps from one pass to the next, laid out to be multiplied.

use std::ops::Range;

use super::gemm::Panels;
use super::lanes::LANES;
use crate::llm::op::Memory;
use crate::llm::plan::Plan;
use crate::llm::{Dtype, KvCache};

/// One memory of one sequence. A state is one array. A cache has two for each head, so that each is read as one
/// stream and grows at its end: keys as `[places / LANES][head_dim][LANES]`, and values as `[places][padded head_dim]`.
#[derive(Clone, Default)]
pub(super) struct Arrays(Vec<Vec<Line>>);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([u8; 64]);

// SAFETY: it is bytes, with no padding.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Line {}

impl Arrays {
    /// Extends it with zeros to hold what the plan counts as `size` bytes. It fails if there is no memory left.
    pub(super) fn grow(&mut self, plan: &Plan, memory: &Memory, size: usize) -> Option<()> {
        let sizes = match memory {
            Memory::State(_) => vec![size],
            Memory::KvCache(cache) => {
                let bytes = plan.capacity.kv_dtype.bytes();
                let places = size / (2 * cache.width() * bytes);
                let keys = places.next_multiple_of(LANES) * cache.head_dim;
                [keys * bytes, places * padded(cache) * bytes].repeat(cache.heads)
            }
        };
        self.0.resize(sizes.len(), Vec::new());
        for (array, size) in self.0.iter_mut().zip(sizes) {
            let more = size.div_ceil(size_of::<Line>()).saturating_sub(array.len());
            array.try_reserve_exact(more).ok()?;
            array.resize(array.len() + more, Line([0; _]));
        }
        Some(())
    }

    /// A state's numbers, and perhaps a few more.
    pub(super) fn state(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0[0])
    }

    /// Puts all the heads of one token into a cache.
    pub(super) fn put(&mut self, cache: &KvCache, dtype: Dtype, place: usize, [keys, values]: [&[f32]; 2]) {
        let heads = keys.chunks(cache.head_dim).zip(values.chunks(cache.head_dim));
        for ([held_keys, held_values], (keys, values)) in self.0.as_chunks_mut().0.iter_mut().zip(heads) {
            let (held_keys, first) =
                (bytemuck::cast_slice_mut(held_keys), place / LANES * LANES * cache.head_dim + place % LANES);
            for (at, &key) in (first..).step_by(LANES).zip(keys) {
                dtype.write(held_keys, at, key);
            }
            let held_values = &mut bytemuck::cast_slice_mut(held_values)[place * padded(cache) * dtype.bytes()..];
            dtype.write_all(held_values, values.iter().copied());
        }
    }

    /// Some panels of a head's keys, in which a place is an output.
    pub(super) fn keys(&self, cache: &KvCache, dtype: Dtype, head: usize, panels: Range<usize>) -> Panels<'_> {
        Panels::packed(bytemuck::cast_slice(&self.0[2 * head]), dtype, cache.head_dim).part(panels, 0..cache.head_dim)
    }

    /// Some of a head's values, in which a place is an input.
    pub(super) fn values(&self, cache: &KvCache, dtype: Dtype, head: usize, places: Range<usize>) -> Panels<'_> {
        let (bytes, down) = (bytemuck::cast_slice(&self.0[2 * head + 1]), padded(cache));
        Panels { bytes, dtype, count: down / LANES, depth: places.end, across: LANES, down }
            .part(0..down / LANES, places)
    }
}

/// A head's numbers, in whole panels.
pub(super) fn padded(cache: &KvCache) -> usize {
    cache.head_dim.next_multiple_of(LANES)
}

/// A sequence's memories.
#[derive(Clone, Default)]
pub(super) struct Slot {
    pub(super) memories: Vec<Arrays>,
    /// Their size as the plan counts it, which leaves out the padding.
    pub(super) bytes: usize,
}
