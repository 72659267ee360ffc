//! Draws a token from logits.

use std::hash::{BuildHasher, RandomState};

use brood_es::noise::split_mix;

use crate::error::{Error, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// How tokens are drawn, and when to stop. Start from the default and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens; 256 by default.
    pub max_tokens: usize,
    /// Divides the logits; 1 by default. At 0 the likeliest token is taken, and the lowest id among equals.
    pub temperature: f64,
    /// Keeps only this many of the likeliest tokens; 0, the default, keeps all.
    pub top_k: usize,
    /// Then keeps the fewest of the likeliest tokens that hold this share of the probability; 1 by default.
    pub top_p: f64,
    /// Makes the draws repeatable. Without it each generation differs.
    pub seed: Option<u64>,
    /// The text ends before the first of these: at most 64 strings of 1 to 1,024 bytes.
    pub stop: Vec<String>,
    /// Goes on past the token with which the model ends its text.
    pub ignore_eos: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            max_tokens: 256,
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            seed: None,
            stop: Vec::new(),
            ignore_eos: false,
        }
    }
}

impl Sampling {
    pub(super) fn check(&self) -> Result<()> {
        let problem = if !(0.0..f64::INFINITY).contains(&self.temperature) {
            format!("temperature is {}, but must be a finite number, 0 or more", self.temperature)
        } else if !(0.0..=1.0).contains(&self.top_p) {
            format!("top-p is {}, but must be from 0 to 1", self.top_p)
        } else if self.stop.len() > MAX_STOPS {
            format!("there are {} stop strings, but at most {MAX_STOPS} are allowed", self.stop.len())
        } else if let Some(stop) = self.stop.iter().find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            format!("a stop string has {} bytes, but must have from 1 to {MAX_STOP_BYTES}", stop.len())
        } else {
            return Ok(());
        };
        Err(Error::Input(problem))
    }
}

pub(super) struct Sampler {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    seed: u64,
    draws: u64,
}

impl Sampler {
    pub(super) fn new(sampling: &Sampling) -> Self {
        let Sampling { temperature, top_k, top_p, seed, .. } = *sampling;
        let seed = seed.map_or_else(|| RandomState::new().hash_one(()), |seed| split_mix(seed, 1));
        Self { temperature, top_k: if temperature == 0.0 { 1 } else { top_k }, top_p, seed, draws: 0 }
    }

    /// A token, and its log-probability under the logits as they are.
    pub(super) fn draw(&mut self, logits: &[f32]) -> (u32, f64) {
        let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let below_top = |id: usize| f64::from(logits[id]) - f64::from(top);
        let temperature = self.temperature;
        let id = match self.candidates(logits)[..] {
            [only] => only,
            ref ids => ids[self.choose(ids.iter().map(|&id| (below_top(id) / temperature).exp()))],
        };
        let total: f64 = (0..logits.len()).map(|id| below_top(id).exp()).sum();
        (id as u32, below_top(id) - total.ln())
    }

    /// The tokens within top-k, the likeliest first.
    fn candidates(&self, logits: &[f32]) -> Vec<usize> {
        let likeliest_first = |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
        let mut ids: Vec<usize> = (0..logits.len()).collect();
        if (1..ids.len()).contains(&self.top_k) {
            ids.select_nth_unstable_by(self.top_k, likeliest_first);
            ids.truncate(self.top_k);
        }
        ids.sort_unstable_by(likeliest_first);
        ids
    }

    /// A place among falling weights, within top-p.
    fn choose(&mut self, weights: impl Iterator<Item = f64>) -> usize {
        let running_sum = |sum: &mut f64, weight| {
            *sum += weight;
            Some(*sum)
        };
        let sums: Vec<f64> = weights.scan(0.0, running_sum).collect();
        let wanted = self.top_p * sums[sums.len() - 1];
        let last = sums.partition_point(|&sum| sum < wanted);
        self.draws += 1;
        let uniform = (split_mix(self.seed, self.draws) >> 11) as f64 / (1u64 << 53) as f64;
        sums[..last].partition_point(|&sum| sum <= uniform * sums[last])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f64; 4] = [0.1, 0.4, 0.2, 0.3];

    fn assert_shares(temperature: f64, top_k: usize, top_p: f64, weights: [u32; 4]) {
        const DRAWS: u32 = 10_000;
        let mut sampler = Sampler::new(&Sampling { temperature, top_k, top_p, seed: Some(1), ..Sampling::default() });
        let mut counts = [0; 4];
        for _ in 0..DRAWS {
            let (id, logprob) = sampler.draw(&PROBABILITIES.map(|p| p.ln() as f32 + 3.0));
            assert!((logprob - PROBABILITIES[id as usize].ln()).abs() < 1e-6);
            counts[id as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let expected = DRAWS * weight / weights.iter().sum::<u32>();
            assert!(expected.abs_diff(count) <= 4 * expected.isqrt(), "{counts:?} against {weights:?}");
        }
    }

    #[test]
    fn draws_follow_temperature_then_top_k_then_top_p() {
        assert_shares(1.0, 0, 1.0, [1, 4, 2, 3]);
        assert_shares(0.5, 9, 1.0, [1, 16, 4, 9]);
        assert_shares(1.0, 3, 1.0, [0, 4, 2, 3]);
        assert_shares(1.0, 0, 0.75, [0, 4, 2, 3]);
        assert_shares(1.0, 3, 0.75, [0, 4, 0, 3]);
        assert_shares(1.0, 0, 0.0, [0, 1, 0, 0]);
        assert_shares(1e-320, 0, 1.0, [0, 1, 0, 0]);
        assert_shares(1e300, 0, 1.0, [1, 1, 1, 1]);
    }

    #[test]
    fn greedy_takes_the_lowest_of_equal_tokens() {
        let mut sampler = Sampler::new(&Sampling { temperature: 0.0, ..Sampling::default() });
        assert_eq!(sampler.draw(&[0.0, 2.0, 2.0, 1.0, 2.0]).0, 1);
    }

    #[test]
    fn senseless_settings_are_refused() {
        let default = Sampling::default;
        let temperatures = [-1.0, f64::NAN, f64::INFINITY].map(|temperature| Sampling { temperature, ..default() });
        let shares = [-0.1, 1.1, f64::NAN].map(|top_p| Sampling { top_p, ..default() });
        let stops = [vec![String::new()], vec!["x".repeat(1025)], vec!["x".into(); 65]];
        for sampling in temperatures.into_iter().chain(shares).chain(stops.map(|stop| Sampling { stop, ..default() })) {
            assert!(sampling.check().is_err(), "{sampling:?}");
        }
    }
}
