//! The work of evaluating some antithetic pairs, and its result.

use brood_es::{PairRange, Q16, StepSeed};

use crate::role::ByRole;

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
    /// The last of a pair's 2³² random words places its window; noise uses fewer than 2²⁸.
    const WINDOW_WORD: u32 = u32::MAX;

    /// Where a pair's window of `seq_len + 1` bytes starts in a text of `text_len` bytes, which must hold one.
    pub fn window_start(&self, pair: u32, text_len: usize) -> usize {
        ((u128::from(self.seed.word(pair, Self::WINDOW_WORD)) * (text_len - self.seq_len) as u128) >> 64) as usize
    }

    /// The `seq_len + 1` bytes that both members of a pair read. `text` must be at least that long.
    pub fn window<'a>(&self, pair: u32, text: &'a [u8]) -> &'a [u8] {
        &text[self.window_start(pair, text.len())..][..=self.seq_len]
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_reach_every_place_and_stay_inside_the_text() {
        let shard = Shard { seed: StepSeed(7), pairs: PairRange::new(0, 200), seq_len: 8, noise: Q16::ONE.into() };
        let starts: std::collections::BTreeSet<_> =
            shard.pairs.iter().map(|pair| shard.window_start(pair, 12)).collect();
        assert_eq!(Vec::from_iter(starts), [0, 1, 2, 3]);
    }
}
