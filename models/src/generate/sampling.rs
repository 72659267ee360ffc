//! How a caller wants tokens drawn.

use std::sync::Arc;

use brood_es::noise::split_mix;

use super::Grammar;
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
    /// For brood's own crates.
    #[doc(hidden)]
    pub extra: ExtraSampling,
}

/// The settings that the server and the command line have besides those of [`Sampling`]. Those that steer the choice of
/// a token bring the sequence's logits to the host.
#[derive(Clone, Debug, PartialEq)]
pub struct ExtraSampling {
    /// Taken from the logit of each token that has been made; from -2 to 2.
    pub presence_penalty: f64,
    /// The same, for each time that it has been made.
    pub frequency_penalty: f64,
    /// Divides the positive logits of the tokens that are in the prompt or have been made, and multiplies the negative.
    pub repetition_penalty: f64,
    /// Drops the tokens whose probability after temperature is below this share of the greatest.
    pub min_p: f64,
    /// Ids, each with what is added to its logit; from -100 to 100.
    pub logit_bias: Arc<[(u32, f64)]>,
    /// No EOS token, stop id or stop string ends the text before it has this many tokens.
    pub min_tokens: usize,
    /// The text is JSON of this schema, and ends when that is complete.
    pub grammar: Option<Grammar>,
    /// Leaves special tokens out of the text.
    pub skip_special_tokens: bool,
    /// Tells the log-probabilities of the prompt too, which is then read whole, whatever is cached.
    pub scores_prompt: bool,
}

impl Default for ExtraSampling {
    fn default() -> Self {
        Self {
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            min_p: 0.0,
            logit_bias: Arc::default(),
            min_tokens: 0,
            grammar: None,
            skip_special_tokens: true,
            scores_prompt: false,
        }
    }
}

impl ExtraSampling {
    /// Whether it changes the logits of every token.
    pub(super) fn steers_every_token(&self) -> bool {
        let has_penalty =
            self.presence_penalty != 0.0 || self.frequency_penalty != 0.0 || self.repetition_penalty != 1.0;
        has_penalty || self.min_p > 0.0 || !self.logit_bias.is_empty() || self.grammar.is_some()
    }

    fn check(&self, max_tokens: usize) -> Result<()> {
        let biases = self.logit_bias.iter().map(|&(_, bias)| ("a logit bias", bias, -100.0..=100.0));
        let others = [
            ("the presence penalty", self.presence_penalty, -2.0..=2.0),
            ("the frequency penalty", self.frequency_penalty, -2.0..=2.0),
            ("the repetition penalty", self.repetition_penalty, 0.001..=1000.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("min-tokens", self.min_tokens as f64, 0.0..=max_tokens as f64),
        ];
        match biases.chain(others).find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => {
                Err(Error::Input(format!("{name} is {value}, but must be from {} to {}", range.start(), range.end())))
            }
            None => Ok(()),
        }
    }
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
            extra: ExtraSampling::default(),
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
            return self.extra.check(self.max_tokens);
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

    /// Makes its choices independent of those that it would have made.
    pub(super) fn reseed(&mut self) {
        self.seed = split_mix(self.seed, 0);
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
