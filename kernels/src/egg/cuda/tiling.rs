//! How the forward kernels' GEMMs are tiled for a model's width and a GPU.

use brood_egg::VOCABULARY;

use crate::runtime::cuda::{Limits, Source, source};

/// Pairs in a block of a forward kernel: eight warps of eight. At 255 registers a thread, that fills a multiprocessor.
pub(super) const BLOCK_PAIRS: usize = 64;

/// Stages in the pipeline through which weights stream if they do not fit in shared memory.
const STAGES: usize = 4;

/// A stage's two mbarriers, on Hopper.
const BARRIER_BYTES: usize = 16;

/// The head's table of powers of two, with a copy for each lane.
const HEAD_TABLE_BYTES: usize = VOCABULARY * 32 * 4;

/// Up to this width a thread has registers for all that it needs, its noise too.
const MAX_NARROW_HIDDEN: usize = 128;

/// A micro-batch's residual stream takes no more than this, since a larger one is no faster.
const MAX_RESIDUAL_BYTES: usize = 2 << 30;

/// One forward kernel's tiling. Channels count in groups of 32, and one group of inputs is a K step.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub(super) source: Source,
    hidden: usize,
    /// Groups of outputs in an N tile, which is what a warp accumulates at once.
    pub(super) tile_groups: usize,
    /// K steps in a stage of the pipeline.
    stage_k_steps: usize,
    /// Whether all of the kernel's weights stay in shared memory.
    is_resident: bool,
    /// The launch's dynamic shared memory.
    pub(super) shared_bytes: usize,
}

impl Tiling {
    fn new(source: Source, hidden: usize, weight_bytes: usize, max_shared_bytes: usize) -> Self {
        let groups = hidden / 32;
        // A narrow model has two N tiles in flight, which limits their size. A wide one pays for each stage and for
        // each pass over its inputs, so it takes the largest tile that divides its width.
        let tile_groups = if hidden > MAX_NARROW_HIDDEN && groups.is_multiple_of(4) {
            4
        } else if groups.is_multiple_of(2) {
            2
        } else {
            1
        };

        let pipeline_bytes = |k_steps: usize| STAGES * (k_steps * tile_groups * 32 * 32 + BARRIER_BYTES);
        let fits = |k_steps: usize| groups.is_multiple_of(k_steps) && pipeline_bytes(k_steps) <= max_shared_bytes;
        let mut stage_k_steps = 16.min(32 / tile_groups);
        while stage_k_steps > 1 && !fits(stage_k_steps) {
            stage_k_steps -= 1;
        }

        let is_resident = weight_bytes <= max_shared_bytes;
        let shared_bytes = if is_resident { weight_bytes } else { pipeline_bytes(stage_k_steps) };
        Self { source, hidden, tile_groups, stage_k_steps, is_resident, shared_bytes }
    }

    pub(super) fn constants(&self) -> [(&'static str, usize); 7] {
        [
            ("HIDDEN", self.hidden),
            ("BLOCK_PAIRS", BLOCK_PAIRS),
            ("IS_NARROW", (self.hidden <= MAX_NARROW_HIDDEN).into()),
            ("TILE_GROUPS", self.tile_groups),
            ("STAGE_K_STEPS", self.stage_k_steps),
            ("STAGES", STAGES),
            ("IS_RESIDENT", self.is_resident.into()),
        ]
    }
}

/// The tilings of all forward kernels.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tilings {
    pub(super) embed: Tiling,
    pub(super) gru: Tiling,
    pub(super) mlp: Tiling,
    pub(super) head: Tiling,
}

impl Tilings {
    pub(super) fn new(hidden: usize, limits: &Limits) -> Self {
        let shared_bytes = limits.shared_bytes;
        Self {
            embed: Tiling::new(source!("embed.cu"), hidden, 0, shared_bytes),
            gru: Tiling::new(source!("gru.cu"), hidden, 4 * hidden * hidden, shared_bytes),
            mlp: Tiling::new(source!("mlp.cu"), hidden, 8 * hidden * hidden, shared_bytes),
            head: Tiling::new(source!("head.cu"), hidden, VOCABULARY * hidden, shared_bytes - HEAD_TABLE_BYTES),
        }
    }

    #[cfg(test)]
    pub(super) fn all(&self) -> [Tiling; 4] {
        [self.embed, self.gru, self.mlp, self.head]
    }
}

/// How many pairs to run at once when each needs `pair_bytes` of `budget_bytes`: whole waves of blocks if one wave
/// fits, and otherwise whole blocks.
pub(super) fn micro_batch_pairs(pair_bytes: usize, budget_bytes: usize, limits: &Limits) -> usize {
    let wave = limits.multiprocessors * BLOCK_PAIRS;
    let fitting = budget_bytes / pair_bytes;
    if fitting < wave {
        return (fitting / BLOCK_PAIRS).max(1) * BLOCK_PAIRS;
    }
    let useful = fitting.min(MAX_RESIDUAL_BYTES / pair_bytes);
    (useful / wave).max(1) * wave
}
