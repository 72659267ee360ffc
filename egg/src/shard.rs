//! The work of evaluating some antithetic pairs, and its result.

use brood_es::{COHORT_PAIRS, PairRange, Q16, StepSeed};

use crate::role::ByRole;

/// Which members read the same window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Windows {
    /// The two of a pair.
    ByPair,
    /// The + members of a cohort read one, and its − members another. A pair then tries its noise on twice the text at
    /// the same cost, and its cohort tells how hard each window is.
    ByCohort,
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
    /// Which members read the same.
    pub windows: Windows,
    /// The noise scales. `uf` and `uh` take those of `wf` and `wh`.
    pub noise: ByRole<Q16>,
}

impl Shard {
    /// The last of a pair's 2³² random words place windows; noise uses fewer than 2²⁸.
    const WINDOW_WORD: u32 = u32::MAX;

    /// Where the + and the − member's windows of `seq_len + 1` bytes start in a text of `text_len` bytes, which must
    /// hold one.
    pub fn window_starts(&self, pair: u32, text_len: usize) -> [usize; 2] {
        let start = |pair: u32, word: u32| {
            ((u128::from(self.seed.word(pair, word)) * (text_len - self.seq_len) as u128) >> 64) as usize
        };
        match self.windows {
            Windows::ByPair => [start(pair, Self::WINDOW_WORD); 2],
            Windows::ByCohort => [0, 1].map(|side| start(pair - pair % COHORT_PAIRS, Self::WINDOW_WORD - side)),
        }
    }

    /// The `seq_len + 1` bytes that the + and the − member of a pair read. `text` must be at least that long.
    pub fn windows<'a>(&self, pair: u32, text: &'a [u8]) -> [&'a [u8]; 2] {
        self.window_starts(pair, text.len()).map(|start| &text[start..][..=self.seq_len])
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

    fn starts(windows: Windows, pairs: u32, text_len: usize) -> Vec<[usize; 2]> {
        let pairs = PairRange::new(0, pairs);
        let shard = Shard { seed: StepSeed(7), pairs, seq_len: 8, windows, noise: Q16::ONE.into() };
        pairs.iter().map(|pair| shard.window_starts(pair, text_len)).collect()
    }

    #[test]
    fn windows_reach_every_place_and_stay_inside_the_text() {
        for windows in [Windows::ByPair, Windows::ByCohort] {
            let places = std::collections::BTreeSet::from_iter(starts(windows, 2000, 12).into_flattened());
            assert_eq!(Vec::from_iter(places), [0, 1, 2, 3]);
        }
    }

    #[test]
    fn a_cohort_has_two_windows_of_its_own() {
        let mut cohorts = starts(Windows::ByCohort, 3 * COHORT_PAIRS, 1 << 30);
        assert!(cohorts.chunks(COHORT_PAIRS as usize).all(|pairs| pairs.iter().all(|pair| *pair == pairs[0])));
        cohorts.dedup();
        assert_eq!(std::collections::BTreeSet::from_iter(cohorts.into_flattened()).len(), 6);
    }
}
