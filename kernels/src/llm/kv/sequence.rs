//! One sequence's block table, and snapshots of it for other sequences to start from.

use std::cell::Cell;
use std::sync::Arc;

use super::pool::Block;
use super::{KvLayout, KvPool, Limit};
use crate::error::Result;

/// Fills a block before its first use, as `BlockInit` in `staging.cu`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct BlockInit {
    pub(crate) to: u64,
    /// The block to copy, or 0 for zeros.
    pub(crate) from: u64,
    /// A multiple of 16.
    pub(crate) bytes: u64,
}

/// A block that is yet to be filled.
struct Unfilled {
    entry: usize,
    /// Holding it keeps its other holders from writing it in place.
    from: Option<Arc<Block>>,
}

#[derive(Default)]
pub(crate) struct SequenceKv {
    /// The tokens that it has read.
    pub(crate) position: usize,
    /// The block table, with 0 where there is no block.
    pub(crate) table: Vec<u64>,
    blocks: Vec<Option<Arc<Block>>>,
    unfilled: Vec<Unfilled>,
    /// Its tokens up to this position go to blocks that it alone holds. It spares most tokens a look at those.
    reserved_end: Cell<usize>,
}

/// The KV cache and the states of a sequence as they once stood. It holds their blocks, and costs nothing more.
#[derive(Clone)]
pub struct Prefix {
    tokens: usize,
    can_shorten: bool,
    pub(crate) weights_version: u64,
    blocks: Vec<Option<Arc<Block>>>,
}

impl Prefix {
    /// The tokens that the sequence had read.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Whether a sequence can start from fewer of them. It cannot if there is a recurrent state, or if a sliding window
    /// has dropped tokens.
    pub fn can_shorten(&self) -> bool {
        self.can_shorten
    }
}

/// Of `blocks`, those that hold the first `tokens`.
fn blocks_for(layout: &KvLayout, blocks: &[Option<Arc<Block>>], tokens: usize) -> Vec<Option<Arc<Block>>> {
    let counts: Vec<_> = layout.groups.iter().map(|group| layout.blocks(group, tokens)).collect();
    let entries = counts.iter().max().map_or(0, |most| most * counts.len());
    let is_needed = |entry: usize| entry / counts.len() < counts[entry % counts.len()];
    (0..entries).map(|entry| blocks[entry].clone().filter(|_| is_needed(entry))).collect()
}

impl SequenceKv {
    /// Starts after the first `tokens` of a prefix.
    pub(crate) fn from_prefix(layout: &KvLayout, prefix: &Prefix, tokens: usize) -> Self {
        assert!(tokens == prefix.tokens || (tokens < prefix.tokens && prefix.can_shorten));
        let blocks = blocks_for(layout, &prefix.blocks, tokens);
        let table = blocks.iter().map(|block| block.as_ref().map_or(0, |block| block.address)).collect();
        Self { position: tokens, table, blocks, ..Self::default() }
    }

    pub(crate) fn prefix(&self, layout: &KvLayout, weights_version: u64) -> Prefix {
        self.reserved_end.set(0);
        let mut blocks = blocks_for(layout, &self.blocks, self.position);
        for Unfilled { entry, from } in &self.unfilled {
            if let Some(block) = blocks.get_mut(*entry) {
                block.clone_from(from);
            }
        }
        Prefix { tokens: self.position, can_shorten: layout.holds_every_prefix(self.position), weights_version, blocks }
    }

    /// Makes the blocks that the next `tokens` are written to its own, and tells whether the pool had enough. If not,
    /// it keeps those that it got.
    pub(crate) fn reserve(&mut self, layout: &KvLayout, pool: &KvPool, tokens: usize, limit: Limit) -> Result<bool> {
        let end = self.position.saturating_add(tokens);
        if end <= self.reserved_end.get() {
            return Ok(true);
        }
        let groups = layout.groups.len();
        for (index, group) in layout.groups.iter().enumerate() {
            for block in layout.written_blocks(group, self.position..end) {
                let entry = block * groups + index;
                if matches!(self.blocks.get(entry), Some(Some(held)) if Arc::strong_count(held) == 1) {
                    continue;
                }
                let Some(own) = pool.take(index, limit)? else { return Ok(false) };
                let entries = self.table.len().max((block + 1) * groups);
                self.table.resize(entries, 0);
                self.blocks.resize(entries, None);
                self.table[entry] = own.address;
                let from = self.blocks[entry].replace(Arc::new(own));
                if from.is_some() || group.ring.is_none() {
                    self.unfilled.push(Unfilled { entry, from });
                }
            }
        }
        // The rest of the last block comes with it, unless a ring wraps before that ends.
        let block_end = end.checked_next_multiple_of(layout.block_tokens).unwrap_or(end);
        let has_whole_block = tokens > 0 && layout.holds_every_prefix(block_end);
        self.reserved_end.set(if has_whole_block { block_end } else { end });
        Ok(true)
    }

    /// What must be done to its blocks before it reads more tokens.
    pub(crate) fn block_inits(&self, layout: &KvLayout) -> impl Iterator<Item = BlockInit> {
        self.unfilled.iter().map(|Unfilled { entry, from }| BlockInit {
            to: self.table[*entry],
            from: from.as_ref().map_or(0, |from| from.address),
            bytes: layout.groups[entry % layout.groups.len()].block_bytes as u64,
        })
    }

    /// Call this once the device has been given the [`Self::block_inits`].
    pub(crate) fn mark_filled(&mut self) {
        self.unfilled.clear();
    }
}
