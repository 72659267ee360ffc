//! Parts of the population, and what evaluating one gives.

use std::fmt;
use std::ops::Range;

use crate::fixed::Q16;
use crate::noise::StepSeed;
use crate::role::ByRole;

/// Consecutive pairs of one step, `start` included and `end` not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PairRange {
    /// The first pair.
    pub start: u32,
    /// The pair after the last.
    pub end: u32,
}

impl PairRange {
    /// The pairs from `start` up to `end`.
    pub const fn new(start: u32, end: u32) -> Self {
        Self { start, end }
    }

    /// The number of pairs.
    pub const fn len(self) -> usize {
        self.end.saturating_sub(self.start) as usize
    }

    /// Whether it holds no pair.
    pub const fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The pairs in order.
    pub const fn iter(self) -> Range<u32> {
        self.start..self.end
    }

    /// Consecutive parts of at most `most` pairs, which must not be 0.
    pub fn parts(self, most: usize) -> impl Iterator<Item = Self> {
        let end = move |start: u32| (start as usize).saturating_add(most).min(self.end as usize) as u32;
        self.iter().step_by(most).map(move |start| Self::new(start, end(start)))
    }
}

impl fmt::Display for PairRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.start, self.end)
    }
}

/// All that evaluating some pairs needs, besides the weights and the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// The step's seed.
    pub seed: StepSeed,
    /// The pairs to evaluate.
    pub pairs: PairRange,
    /// Bytes that each member predicts.
    pub seq_len: usize,
    /// The noise scales. `uf` and `uh` take those of `wf` and `wh`.
    pub noise: ByRole<Q16>,
}

impl Shard {
    /// The `seq_len + 1` bytes that both members of a pair read. `text` must be at least that long.
    pub fn window<'a>(&self, pair: u32, text: &'a [u8]) -> &'a [u8] {
        &text[self.seed.window_start(pair, text.len(), self.seq_len)..][..=self.seq_len]
    }
}

/// What a shard gives. Losses are in 1/4096 bit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Evaluation {
    /// Per pair, the − member's loss less the + member's.
    pub advantages: Vec<i32>,
    /// The sum over all members.
    pub loss: u64,
}

impl Evaluation {
    /// From each pair's losses, the + member's first.
    pub fn from_losses(losses: impl IntoIterator<Item = [u32; 2]>) -> Self {
        let mut loss = 0;
        let advantages = losses.into_iter().map(|[plus, minus]| {
            loss += u64::from(plus) + u64::from(minus);
            minus.wrapping_sub(plus) as i32
        });
        Self { advantages: advantages.collect(), loss }
    }
}
