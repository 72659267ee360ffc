//! Times whole steps of tuning, on random prompts with a trivial reward.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use brood_es::{Fitness, Shaping, StepSeed};

use super::{Recipe, Rollout, Traffic, Tuner};
use crate::bench::random_prompt;
use crate::error::Result;
use crate::generate::Sampling;

/// One step: prompts with no common start, and answers that never stop early.
#[derive(Clone, Copy, Debug)]
pub struct StepWorkload {
    /// Half of the population.
    pub pairs: u32,
    /// In each prompt.
    pub prompt_tokens: usize,
    /// In each answer.
    pub new_tokens: usize,
}

/// How long a step took.
#[derive(Clone, Copy, Debug)]
pub struct StepTiming {
    /// For the rollouts and their rewards.
    pub rollout_seconds: f64,
    /// For the fitness and the update.
    pub update_seconds: f64,
    /// That of an answer's middle token.
    pub traffic: Traffic,
}

impl Tuner {
    /// Without `is_tuning` it is plain generation of the same batch: no noise and no update.
    pub fn time_step(&mut self, workload: StepWorkload, step: u64, is_tuning: bool) -> Result<StepTiming> {
        let StepWorkload { pairs, prompt_tokens, new_tokens } = workload;
        let (recipe, seed) = (Recipe::new(pairs, 1000), StepSeed::of_step(0, step));
        let start = Instant::now();
        let mut rollouts = Vec::new();
        for pair in 0..pairs {
            let prompt: Arc<[u32]> = random_prompt(seed.word(pair, 0), prompt_tokens, self.engine.vocabulary()).into();
            for is_second in [false, true] {
                let member = is_tuning.then(|| recipe.member(seed, pair, is_second));
                rollouts.push(Rollout { prompt: prompt.clone(), member, seed: 0 });
            }
        }
        let sampling = Sampling { max_tokens: new_tokens, temperature: 0.0, ignore_eos: true, ..Sampling::default() };
        // The reward is the sum of an answer's ids. The first member's also gets 1, so that nearly every pair votes.
        let mut advantages = vec![1; pairs as usize];
        let _ = self.generate(&rollouts, &sampling, 0, &mut |answers, _, _| {
            for answer in answers {
                let reward = answer.token_ids.iter().fold(0, |sum: i32, &id| sum.wrapping_add(id as i32)) % 1000;
                advantages[answer.index / 2] += if answer.index % 2 == 0 { reward } else { -reward };
            }
            ControlFlow::Continue(())
        })?;
        let rollout_seconds = start.elapsed().as_secs_f64();
        if is_tuning {
            self.apply(&recipe.update(0.0, seed, &Fitness::shape(Shaping::Sign, &advantages)))?;
        }
        let update_seconds = start.elapsed().as_secs_f64() - rollout_seconds;
        Ok(StepTiming { rollout_seconds, update_seconds, traffic: self.engine.traffic(prompt_tokens + new_tokens / 2) })
    }
}
