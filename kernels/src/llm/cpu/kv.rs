//! The CPU's view of the KV pool.
//!
//! Within a block, a head's keys are `[tokens / LANES][padded head_dim][LANES]` and its values are
//! `[tokens][padded head_dim]`, so that both are panels for the GEMM.

use std::ops::Range;

use memmap2::MmapRaw;

use super::gemm::Panels;
use super::lanes::LANES;
use crate::llm::kv::{BlockInit, Placement, Slab, padded_head_dim};
use crate::llm::{Dtype, KvCache};

/// Long enough for the GEMM's widest tile.
pub(super) const BLOCK_TOKENS: usize = 4 * LANES;

impl Slab for MmapRaw {
    fn address(&self) -> u64 {
        self.as_mut_ptr().expose_provenance() as u64
    }
}

fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// # Safety
/// Its blocks must be held, and nothing else may be using the one that it fills.
pub(super) unsafe fn init_block(&BlockInit { to, from, bytes }: &BlockInit) {
    // SAFETY: both are whole blocks of the pool, and not the same one.
    unsafe {
        match from {
            0 => pointer(to).write_bytes(0, bytes as usize),
            _ => pointer(to).copy_from_nonoverlapping(pointer(from), bytes as usize),
        }
    }
}

/// One layer's part of one sequence's blocks, for the length of a pass. The engine holds those blocks meanwhile, and
/// lets a sequence write only to blocks that it alone holds.
#[derive(Clone, Copy)]
pub(super) struct LayerBlocks<'a> {
    pub(super) table: &'a [u64],
    pub(super) placement: Placement,
}

impl<'a> LayerBlocks<'a> {
    /// A recurrent state of `len` numbers.
    ///
    /// # Safety
    /// It must be that long, and no other view of it may be in use.
    pub(super) unsafe fn state(self, len: usize) -> &'a mut [f32] {
        // SAFETY: the caller vouches, and a layer is aligned within its block.
        unsafe { std::slice::from_raw_parts_mut(pointer(self.placement.address(self.table, 0)).cast(), len) }
    }

    /// One head's keys (side 0) or values (side 1) in the block that has `place`.
    fn head(self, cache: &KvCache, dtype: Dtype, head: usize, side: usize, place: usize) -> *mut [u8] {
        assert!(head < cache.heads);
        let bytes = BLOCK_TOKENS * padded_head_dim(cache) * dtype.bytes();
        let layer = pointer(self.placement.address(self.table, place / BLOCK_TOKENS));
        std::ptr::slice_from_raw_parts_mut(layer.wrapping_add((2 * head + side) * bytes), bytes)
    }

    /// Puts all the heads of one token into a cache.
    ///
    /// # Safety
    /// No other view of this layer's blocks may be in use.
    pub(super) unsafe fn put(self, cache: &KvCache, dtype: Dtype, place: usize, [keys, values]: [&[f32]; 2]) {
        let (dim, within) = (padded_head_dim(cache), place % BLOCK_TOKENS);
        for (head, (keys, values)) in keys.chunks(cache.head_dim).zip(values.chunks(cache.head_dim)).enumerate() {
            // SAFETY: the two lie apart within a held block, and the caller vouches for the rest.
            let [held_keys, held_values] =
                [0, 1].map(|side| unsafe { &mut *self.head(cache, dtype, head, side, place) });
            let first = within / LANES * LANES * dim + within % LANES;
            for (at, &key) in (first..).step_by(LANES).zip(keys) {
                dtype.write(held_keys, at, key);
            }
            dtype.write_all(&mut held_values[within * dim * dtype.bytes()..], values.iter().copied());
        }
    }

    /// The panels of a head's keys that have some `places` of one block. In them a place is an output.
    pub(super) fn keys(self, cache: &KvCache, dtype: Dtype, head: usize, places: Range<usize>) -> Panels<'a> {
        // SAFETY: the block is held, and only `put` writes it.
        let bytes = unsafe { &*self.head(cache, dtype, head, 0, places.start) };
        let first = places.start % BLOCK_TOKENS;
        let panels = first / LANES..(first + places.len()).div_ceil(LANES);
        Panels::packed(bytes, dtype, padded_head_dim(cache)).part(panels, 0..cache.head_dim)
    }

    /// A head's values at some `places` of one block. In them a place is an input.
    pub(super) fn values(self, cache: &KvCache, dtype: Dtype, head: usize, places: Range<usize>) -> Panels<'a> {
        // SAFETY: as above.
        let bytes = unsafe { &*self.head(cache, dtype, head, 1, places.start) };
        let (first, down) = (places.start % BLOCK_TOKENS, padded_head_dim(cache));
        let all = Panels { bytes, dtype, count: down / LANES, depth: BLOCK_TOKENS, across: LANES, down };
        all.part(0..all.count, first..first + places.len())
    }
}

/// Cuts some places where their blocks end.
pub(super) fn by_block(places: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let blocks = places.start / BLOCK_TOKENS..places.end.div_ceil(BLOCK_TOKENS);
    blocks.map(move |block| places.start.max(block * BLOCK_TOKENS)..places.end.min((block + 1) * BLOCK_TOKENS))
}
