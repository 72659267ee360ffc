//! What a block holds.
//!
//! Layers with the same sliding window form a *group*, and so do all the recurrent states. A block has `block_tokens`
//! places of every layer of one group, each layer as `[KV heads][keys, values][block_tokens × padded head_dim]`. Entry
//! `block · groups + group` of a block table is that block's address.

use std::ops::Range;

use super::Ring;
use crate::llm::Capacity;
use crate::llm::op::{KvCache, Memory};

/// Each layer starts at a multiple of this many bytes within its block.
const ALIGNMENT: usize = 256;

/// A head takes whole vectors of 16 numbers.
pub(crate) fn padded_head_dim(cache: &KvCache) -> usize {
    cache.head_dim.next_multiple_of(16)
}

/// Where one layer's KV cache or state lies, as `Placement` in `pass.cuh`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Placement {
    group: u32,
    groups: u32,
    /// Bytes from the start of a block.
    offset: u64,
}

impl Placement {
    /// The address of the layer's part of one of a sequence's blocks.
    pub(crate) fn address(&self, table: &[u64], block: usize) -> u64 {
        table[block * self.groups as usize + self.group as usize] + self.offset
    }
}

pub(super) struct Group {
    /// Recurrent states have none, and take one block.
    pub(super) ring: Option<Ring>,
    pub(super) block_bytes: usize,
}

pub(crate) struct KvLayout {
    pub(crate) block_tokens: usize,
    pub(super) groups: Vec<Group>,
    /// For each of the program's memories.
    pub(crate) placements: Vec<Placement>,
}

impl KvLayout {
    pub(crate) fn new(memories: &[Memory], capacity: &Capacity, block_tokens: usize, max_chunk: usize) -> Self {
        let mut groups = Vec::<Group>::new();
        let mut placements = Vec::new();
        for memory in memories {
            let (ring, bytes) = match memory {
                Memory::KvCache(cache) => {
                    let numbers = cache.heads * 2 * block_tokens * padded_head_dim(cache);
                    (Some(Ring::new(capacity, cache.window, max_chunk)), numbers * capacity.kv_dtype.bytes())
                }
                Memory::State(numbers) => (None, (*numbers).max(1) * size_of::<f32>()),
            };
            let group = groups.iter().position(|group| group.ring == ring).unwrap_or(groups.len());
            if group == groups.len() {
                groups.push(Group { ring, block_bytes: 0 });
            }
            placements.push(Placement { group: group as u32, groups: 0, offset: groups[group].block_bytes as u64 });
            groups[group].block_bytes += bytes.next_multiple_of(ALIGNMENT);
        }
        for placement in &mut placements {
            placement.groups = groups.len() as u32;
        }
        Self { block_tokens, groups, placements }
    }

    /// The blocks of a group that hold a sequence of so many tokens.
    pub(super) fn blocks(&self, group: &Group, tokens: usize) -> usize {
        match group.ring {
            Some(ring) => tokens.min(ring.places()).div_ceil(self.block_tokens),
            None => tokens.min(1),
        }
    }

    /// The blocks of a group that the tokens at `positions` are written to. One may come twice.
    pub(super) fn written_blocks(&self, group: &Group, positions: Range<usize>) -> impl Iterator<Item = usize> {
        let places = match group.ring {
            Some(ring) => ring.written_places(positions),
            None => [0..1, 0..0, 0..0],
        };
        let block_tokens = self.block_tokens;
        let places = places.into_iter().filter(|places| !places.is_empty());
        places.flat_map(move |places| places.start / block_tokens..places.end.div_ceil(block_tokens))
    }

    /// The bytes in the blocks of a sequence of so many tokens.
    pub(crate) fn sequence_bytes(&self, tokens: usize) -> usize {
        self.groups.iter().map(|group| self.blocks(group, tokens) * group.block_bytes).sum()
    }

    /// The most tokens of one sequence that `bytes` hold. There is no limit if all its rings fit.
    pub(crate) fn max_tokens(&self, bytes: usize) -> usize {
        if self.sequence_bytes(usize::MAX) <= bytes {
            return usize::MAX;
        }
        let (mut fits, mut too_many) = (0, usize::MAX);
        while too_many - fits > 1 {
            let middle = fits.midpoint(too_many);
            if self.sequence_bytes(middle) <= bytes {
                fits = middle;
            } else {
                too_many = middle;
            }
        }
        fits
    }

    /// Whether the blocks of a sequence of so many tokens still hold every shorter prefix of it. They do not if a ring
    /// has wrapped, or if there is a recurrent state.
    pub(super) fn holds_every_prefix(&self, tokens: usize) -> bool {
        self.groups.iter().all(|group| group.ring.is_some_and(|ring| tokens <= ring.places()))
    }
}
