//! How the forward kernels are cut to fit a width and a GPU.

use brood_egg::VOCABULARY;

use crate::runtime::cuda::{Limits, Source, source};

/// Pairs in a block of a forward kernel: eight warps of eight. At 255 registers a thread, that fills a multiprocessor.
pub(super) const BLOCK_PAIRS: usize = 64;

/// Tiles in the ring through which weights stream if they do not fit in shared memory.
const RING_TILES: usize = 4;

/// A slot's two barriers, on Hopper.
const BARRIER_BYTES: usize = 16;

/// The head's table of powers of two, with a copy for each lane.
const HEAD_TABLE_BYTES: usize = VOCABULARY * 32 * 4;

/// One forward kernel's cut. Channels count in groups of 32.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub(super) source: Source,
    hidden: usize,
    /// Groups of outputs that are accumulated at once.
    pub(super) chunk: usize,
    /// Slabs, of one group of inputs by a chunk of outputs, in a tile of the ring.
    tile_slabs: usize,
    /// Whether all of the kernel's weights stay in shared memory.
    resident: bool,
    /// The launch's dynamic shared memory.
    pub(super) shared_bytes: usize,
}

/// Up to this width a thread has registers for all that it needs, its noise too.
const WIDEST_NARROW: usize = 128;

impl Cut {
    fn new(source: Source, hidden: usize, tape_bytes: usize, room: usize) -> Self {
        let groups = hidden / 32;
        // A narrow model has two chunks in flight. A wide one pays for each tile and each pass over its inputs.
        let widest = if hidden <= WIDEST_NARROW { 2 } else { 4 };
        let chunk = [4, 2].into_iter().find(|&chunk| chunk <= widest && groups.is_multiple_of(chunk)).unwrap_or(1);
        let ring_bytes = |slabs: usize| RING_TILES * (slabs * chunk * 32 * 32 + BARRIER_BYTES);
        let fits = |&slabs: &usize| groups.is_multiple_of(slabs) && ring_bytes(slabs) <= room;
        let tile_slabs = (1..=16.min(32 / chunk)).rev().find(fits).unwrap_or(1);
        let resident = tape_bytes <= room;
        let shared_bytes = if resident { tape_bytes } else { ring_bytes(tile_slabs) };
        Self { source, hidden, chunk, tile_slabs, resident, shared_bytes }
    }

    pub(super) fn constants(&self) -> [(&'static str, usize); 7] {
        [
            ("HIDDEN", self.hidden),
            ("BLOCK_PAIRS", BLOCK_PAIRS),
            ("NARROW", (self.hidden <= WIDEST_NARROW).into()),
            ("CHUNK", self.chunk),
            ("TILE_SLABS", self.tile_slabs),
            ("RING_TILES", RING_TILES),
            ("RESIDENT", self.resident.into()),
        ]
    }
}

/// The cuts of all forward kernels.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub(super) embed: Cut,
    pub(super) gru: Cut,
    pub(super) mlp: Cut,
    pub(super) head: Cut,
}

impl Plan {
    pub(super) fn new(hidden: usize, limits: &Limits) -> Self {
        let room = limits.shared_bytes;
        Self {
            embed: Cut::new(source!("embed.cu"), hidden, 0, room),
            gru: Cut::new(source!("gru.cu"), hidden, 4 * hidden * hidden, room),
            mlp: Cut::new(source!("mlp.cu"), hidden, 8 * hidden * hidden, room),
            head: Cut::new(source!("head.cu"), hidden, VOCABULARY * hidden, room - HEAD_TABLE_BYTES),
        }
    }

    #[cfg(test)]
    pub(super) fn cuts(&self) -> [Cut; 4] {
        [self.embed, self.gru, self.mlp, self.head]
    }
}

/// How many pairs to run at once when each needs `pair_bytes` and `room` is there. It is whole waves of blocks if one
/// fits, and no more of them than 2 GiB holds, since more gain nothing.
pub(super) fn part_pairs(pair_bytes: usize, room: usize, limits: &Limits) -> usize {
    let wave = limits.multiprocessors * BLOCK_PAIRS;
    match room / pair_bytes {
        fit if fit < wave => (fit / BLOCK_PAIRS).max(1) * BLOCK_PAIRS,
        fit => (fit.min((2 << 30) / pair_bytes) / wave).max(1) * wave,
    }
}
