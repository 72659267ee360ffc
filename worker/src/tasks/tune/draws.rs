//! Draws each pair's prompt. A pair whose answers earn the same reward teaches nothing, so prompts on which pairs have
//! lately differed are drawn more often than those that every member gets right, or wrong.
//!
//! The draws follow from the run's journal alone, so every worker makes the same ones, also after a replay.

use brood_es::noise::split_mix;
use brood_es::{Fitness, StepSeed};

/// Keeps a pair's prompt and its sampling apart from its noise, which comes from the same seed.
const PROMPT_STREAM: u64 = u64::from_le_bytes(*b"prompts\0");

/// A chance of 1.
const CERTAIN: u16 = u16::MAX;
/// Every prompt keeps this chance, since the model may yet come to waver on it. It also bounds the tries of a draw.
const MIN_CHANCE: u16 = CERTAIN / 16;
/// A chance follows about so many of its prompt's latest pairs.
const MEMORY_PAIRS: u16 = 5;

/// What a pair is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Draw {
    /// Its place among the training prompts.
    pub prompt: usize,
    /// For both members' sampling.
    pub seed: u64,
}

pub(super) struct Draws {
    /// For each prompt, an estimate of the chance that a pair differs on it.
    chances: Vec<u16>,
}

impl Draws {
    /// Before the first step, among at least one prompt.
    pub fn new(prompts: usize) -> Self {
        Self { chances: vec![CERTAIN / 2; prompts] }
    }

    /// A prompt comes in proportion to its chance. Rejection sampling does that without a pass over all of them.
    pub fn draw(&self, seed: StepSeed, pair: u32) -> Draw {
        let mut bits = split_mix(seed.0 ^ PROMPT_STREAM, pair.into());
        loop {
            let prompt = (bits % self.chances.len() as u64) as usize;
            if split_mix(bits, 2) as u16 <= self.chances[prompt].max(MIN_CHANCE) {
                return Draw { prompt, seed: split_mix(bits, 1) };
            }
            bits = split_mix(bits, 3);
        }
    }

    /// Learns from the step that has just been drawn for.
    pub fn record(&mut self, seed: StepSeed, fitness: &Fitness) {
        let prompts: Vec<usize> = (0..fitness.len() as u32).map(|pair| self.draw(seed, pair).prompt).collect();
        for (prompt, fitness) in prompts.into_iter().zip(fitness.values()) {
            let chance = &mut self.chances[prompt];
            if fitness == 0 {
                *chance -= *chance / MEMORY_PAIRS;
            } else {
                *chance += (CERTAIN - *chance) / MEMORY_PAIRS;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAIRS: u32 = 4000;

    /// The share of each step's pairs that get one of the first 10 of 100 prompts.
    fn shares(steps: u64, differs: impl Fn(u64, usize) -> bool) -> Vec<f64> {
        let mut draws = Draws::new(100);
        let take_step = |step| {
            let prompts = Vec::from_iter((0..PAIRS).map(|pair| draws.draw(StepSeed(step), pair).prompt));
            let advantages = Vec::from_iter(prompts.iter().map(|&prompt| f32::from(differs(step, prompt))));
            draws.record(StepSeed(step), &Fitness::shape_floats(&advantages));
            prompts.iter().filter(|&&prompt| prompt < 10).count() as f64 / f64::from(PAIRS)
        };
        (0..steps).map(take_step).collect()
    }

    #[test]
    fn prompts_that_split_pairs_come_up_to_sixteen_times_as_often_until_they_stop() {
        let found = shares(4, |step, prompt| step < 2 && prompt < 10);
        let most = 10.0 / (10.0 + 90.0 / 16.0);
        for (share, expected) in found.iter().zip([0.1, most, most, 0.1]) {
            assert!((share - expected).abs() < 0.03, "{found:?}");
        }
    }

    #[test]
    fn draws_stay_even_when_every_pair_differs() {
        assert!(shares(3, |_, _| true).iter().all(|share| (share - 0.1).abs() < 0.02));
    }
}
