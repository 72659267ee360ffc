//! How the forward kernels' GEMMs are tiled for a model's width and a GPU.

use brood_egg::VOCABULARY;

use crate::runtime::cuda::{Limits, Source, source};

const WARPGROUP_THREADS: usize = 128;
const WARPGROUP_PAIRS: usize = 32;

/// Two warpgroups, which at 255 registers a thread fill a multiprocessor. A launch's pairs are padded to a multiple.
pub(super) const GRANULE_PAIRS: usize = 2 * WARPGROUP_PAIRS;

/// Stages in the pipeline through which weights stream if they do not fit in shared memory.
const STAGES: usize = 4;

/// A stage's two mbarriers, on Hopper.
const BARRIER_BYTES: usize = 16;

/// The head's table of powers of two, with a copy for each lane.
pub(super) const HEAD_TABLE_BYTES: usize = VOCABULARY * 32 * 4;

/// Up to this width a thread has room for all that it needs, its noise too.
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
    /// Whether noise, gains and biases lie there too: see `stash.cuh`.
    is_stashed: bool,
    /// A block's warpgroups with different pairs, and how often it repeats them for other positions.
    pair_warpgroups: usize,
    position_warpgroups: usize,
    /// The launch's dynamic shared memory.
    pub(super) shared_bytes: usize,
}

impl Tiling {
    fn new(source: Source, hidden: usize, weight_bytes: usize, max_shared_bytes: usize) -> Self {
        let groups = hidden / 32;
        // A narrow model's noise limits the registers for a tile. A wide one pays for each stage and for each pass over
        // its inputs, so it takes the largest tile that divides its width.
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
        Self {
            source,
            hidden,
            tile_groups,
            stage_k_steps,
            is_resident,
            is_stashed: false,
            pair_warpgroups: GRANULE_PAIRS / WARPGROUP_PAIRS,
            position_warpgroups: 1,
            shared_bytes,
        }
    }

    /// The same with a stash of `thread_bytes` for each thread, and the larger tile and block that this leaves
    /// registers for.
    fn stashed(
        self,
        tile_groups: usize,
        [pair_warpgroups, position_warpgroups]: [usize; 2],
        thread_bytes: usize,
    ) -> Self {
        let shared_bytes = self.shared_bytes + pair_warpgroups * WARPGROUP_THREADS * thread_bytes;
        Self { tile_groups, is_stashed: true, pair_warpgroups, position_warpgroups, shared_bytes, ..self }
    }

    pub(super) fn threads(&self) -> usize {
        WARPGROUP_THREADS * self.pair_warpgroups * self.position_warpgroups
    }

    /// The blocks for so many padded `pairs`, of which the GPU runs a `wave` at once. Where warpgroups can be left
    /// idle, the pairs are spread over whole waves.
    pub(super) fn blocks(&self, pairs: usize, wave: usize) -> usize {
        let warpgroups = pairs / WARPGROUP_PAIRS;
        let fewest = warpgroups.div_ceil(self.pair_warpgroups);
        if self.is_stashed { fewest.next_multiple_of(wave).min(warpgroups) } else { fewest }
    }

    /// The grid of a kernel without a recurrent state. It also spreads the positions over blocks, until they fill a wave.
    pub(super) fn spread_grid(&self, pairs: usize, seq_len: usize, wave: usize) -> [usize; 2] {
        let blocks = self.blocks(pairs, wave);
        [blocks, (wave / blocks).clamp(1, seq_len.div_ceil(self.position_warpgroups))]
    }

    pub(super) fn constants(&self) -> [(&'static str, usize); 9] {
        [
            ("HIDDEN", self.hidden),
            ("PAIR_WARPGROUPS", self.pair_warpgroups),
            ("POSITION_WARPGROUPS", self.position_warpgroups),
            ("IS_NARROW", (self.hidden <= MAX_NARROW_HIDDEN).into()),
            ("TILE_GROUPS", self.tile_groups),
            ("STAGE_K_STEPS", self.stage_k_steps),
            ("STAGES", STAGES),
            ("IS_RESIDENT", self.is_resident.into()),
            ("IS_STASHED", self.is_stashed.into()),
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
        let plain = Self {
            embed: Tiling::new(source!("embed.cu"), hidden, 0, shared_bytes),
            gru: Tiling::new(source!("gru.cu"), hidden, 4 * hidden * hidden, shared_bytes),
            mlp: Tiling::new(source!("mlp.cu"), hidden, 8 * hidden * hidden, shared_bytes),
            head: Tiling::new(source!("head.cu"), hidden, VOCABULARY * hidden, shared_bytes - HEAD_TABLE_BYTES),
        };
        // Only Hopper has the shared memory for every stash.
        if limits.has_wgmma && hidden <= MAX_NARROW_HIDDEN { plain.stashed(hidden / 32) } else { plain }
    }

    /// For a width of so many `groups`.
    fn stashed(self, groups: usize) -> Self {
        // A thread has 8 bytes of each group of a noise vector, and 16 of a gain's or a bias's.
        let noise_bytes = |groups: usize| (8 * groups).next_multiple_of(16);
        let vector_bytes = 16 * groups;
        // Four warpgroups have 128 registers a thread, and three have 168.
        let warpgroups = if groups < 4 { 4 } else { 3 };
        let gru_bytes = 6 * noise_bytes(groups) + 3 * vector_bytes;
        let mlp_bytes = 2 * noise_bytes(4 * groups) + 2 * noise_bytes(groups) + vector_bytes;
        let head_bytes = noise_bytes(VOCABULARY / 32) + noise_bytes(groups) + vector_bytes;
        Self {
            embed: self.embed,
            gru: self.gru.stashed(groups, [warpgroups, 1], gru_bytes),
            mlp: self.mlp.stashed(groups, [1, warpgroups], mlp_bytes),
            head: self.head.stashed(4, [2, 2], head_bytes),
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
    let wave = limits.multiprocessors * GRANULE_PAIRS;
    let fitting = budget_bytes / pair_bytes;
    if fitting < wave {
        return (fitting / GRANULE_PAIRS).max(1) * GRANULE_PAIRS;
    }
    let useful = fitting.min(MAX_RESIDUAL_BYTES / pair_bytes);
    (useful / wave).max(1) * wave
}
