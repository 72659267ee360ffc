//! The noise, the learning rate and the decay of a tuning run, and their defaults.

use brood_es::{Fitness, StepSeed};
use serde::{Deserialize, Serialize};

use super::{MAX_PAIRS, Member, Update};
use crate::error::{Error, Result};

/// A run stores this, so later defaults do not change it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// Of the arithmetic and the schedule. See [`Self::VERSION`].
    pub version: u32,
    /// The deviation of a member's perturbation, as a share of its matrix's [scale](super::Base::scales). That leaves
    /// out the [direction](super::Directions), with which its effect on the task is four times as large.
    pub noise: f64,
    /// The deviation of a weight's first move, in the same unit. It falls linearly to 0.
    pub learning_rate: f64,
    /// Times a step's learning rate, it is the share of its distance from the base that a weight loses.
    pub weight_decay: f64,
}

impl Recipe {
    /// The only one so far.
    pub const VERSION: u32 = 1;

    /// The defaults for so many steps of so many pairs.
    pub fn new(pairs: u32, steps: u64) -> Self {
        // A few pairs need more noise for any of them to differ.
        let noise = if pairs < 256 { 0.0225 } else { 0.02 };
        // Most of a move is noise, which adds up as the root of the steps.
        let learning_rate = 0.015 * (60.0 / steps.max(60) as f64).sqrt();
        Self { version: Self::VERSION, noise, learning_rate, weight_decay: 2.0 }
    }

    /// Refuses a version that this release lacks, and values that the arithmetic cannot hold.
    pub fn check(&self) -> Result<()> {
        let Self { version, noise, learning_rate, weight_decay } = *self;
        let problem = if version != Self::VERSION {
            format!("the run has tuning recipe {version}, which needs a newer brood")
        } else if !(noise > 0.0 && noise <= 4.0) {
            format!("the noise is {noise} of a matrix's scale, but must be over 0 and at most 4")
        } else if !(0.0..=1.0).contains(&learning_rate) {
            format!("the learning rate is {learning_rate}, but must be from 0 to 1")
        } else if !(weight_decay >= 0.0 && weight_decay * learning_rate <= 1.0) {
            format!("the weight decay is {weight_decay}, but must be 0 or more, and at most 1 over the learning rate")
        } else {
            return Ok(());
        };
        Err(Error::Input(problem))
    }

    /// One member of a pair. A pair's advantage is its first member's reward less its second's.
    pub fn member(&self, seed: StepSeed, pair: u32, is_second: bool) -> Member {
        Member { seed, pair, noise: if is_second { -self.noise } else { self.noise } as f32 }
    }

    /// The learning rate when `progress`, from 0 to 1, of the run is behind it.
    pub fn learning_rate_at(&self, progress: f64) -> f64 {
        self.learning_rate * (1.0 - progress.clamp(0.0, 1.0))
    }

    /// The update of a step, which is `step / steps` into its run. A step in which no pair differs changes nothing.
    pub fn update(&self, progress: f64, seed: StepSeed, fitness: &Fitness) -> Update {
        assert!(fitness.len() <= MAX_PAIRS as usize);
        let voters: Vec<_> = (0..).zip(fitness.values()).filter(|&(_, fitness)| fitness != 0).collect();
        let learning_rate = if voters.is_empty() { 0.0 } else { self.learning_rate_at(progress) };
        Update { seed, voters, learning_rate, decay: learning_rate * self.weight_decay }
    }
}

/// The members of a step for one device. `rollouts` is how many the budget gives that device, if the budget is a time,
/// and `at_once` how many it runs together.
pub fn default_population(is_on_gpu: bool, rollouts: Option<f64>, at_once: usize) -> u32 {
    /// With fewer steps than this, a smaller population learns more in the same time.
    const MIN_STEPS: f64 = 100.0;
    let (least, most) = if is_on_gpu { (512, 4096) } else { (32, 32) };
    let affordable = rollouts.map_or(usize::MAX, |rollouts| (rollouts / MIN_STEPS) as usize);
    let members = affordable.min(at_once).clamp(least, most);
    (members / least.min(256) * least.min(256)) as u32
}
