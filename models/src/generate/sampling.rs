//! How a caller wants tokens drawn.

use brood_es::noise::split_mix;

use crate::engine::SamplingParams;
use crate::error::{Error, Result};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// How tokens are drawn, and when to stop. Start from the default and set fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens; 256 by default.
    pub max_tokens: usize,
    /// Divides the logits; 1 by default. At 0 the most probable token is taken, and the lowest id among equals.
    pub temperature: f64,
    /// Keeps only this many of the most probable tokens; 0, the default, keeps all.
    pub top_k: usize,
    /// Then keeps the fewest of the most probable tokens that hold this share of the probability; 1 by default.
    pub top_p: f64,
    /// Makes the draws repeatable. Without it each generation differs.
    pub seed: Option<u64>,
    /// The text ends before the first of these: at most 64 strings of 1 to 1,024 bytes.
    pub stop: Vec<String>,
    /// The text ends before any of these tokens, even under `ignore_eos`: at most 64.
    pub stop_ids: Vec<u32>,
    /// Goes on past the tokens with which the model ends its text.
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
            stop_ids: Vec::new(),
            ignore_eos: false,
        }
    }
}

impl Sampling {
    /// Refuses what no model could follow.
    pub(crate) fn check(&self) -> Result<()> {
        let problem = if !(0.0..f64::INFINITY).contains(&self.temperature) {
            format!("temperature is {}, but must be a finite number, 0 or more", self.temperature)
        } else if !(0.0..=1.0).contains(&self.top_p) {
            format!("top-p is {}, but must be from 0 to 1", self.top_p)
        } else if self.stop.len() > MAX_STOPS {
            format!("there are {} stop strings, but at most {MAX_STOPS} are allowed", self.stop.len())
        } else if self.stop_ids.len() > MAX_STOPS {
            format!("there are {} stop ids, but at most {MAX_STOPS} are allowed", self.stop_ids.len())
        } else if let Some(stop) = self.stop.iter().find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            format!("a stop string has {} bytes, but must have from 1 to {MAX_STOP_BYTES}", stop.len())
        } else {
            return Ok(());
        };
        Err(Error::Input(problem))
    }
}

/// The random choices of one sequence. They depend on its seed and their number alone, so not on the rest of a batch.
pub(super) struct Sampler {
    settings: SamplingParams,
    seed: u64,
}

impl Sampler {
    pub(super) fn new(sampling: &Sampling) -> Self {
        let settings = SamplingParams {
            temperature: (sampling.temperature as f32).min(f32::MAX),
            top_k: sampling.top_k.try_into().unwrap_or(0),
            top_p: sampling.top_p as f32,
            random: 0,
        };
        let seed = match sampling.seed {
            Some(seed) => split_mix(seed, 1),
            None => getrandom::u64().expect("the system has a source of randomness"),
        };
        Self { settings, seed }
    }

    /// How to sample the token that follows `made` tokens.
    pub(super) fn after(&self, made: usize) -> SamplingParams {
        SamplingParams { random: split_mix(self.seed, made as u64 + 1), ..self.settings }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
