//! A few answers of the base, before any step. They give the device's speed, and are later shown beside the tuned ones.

use std::time::Instant;

use brood_es::StepSeed;
use brood_models::Sampling;
use brood_models::tune::{Answer, Base, Recipe, Rollout, Tuner};
use serde::{Deserialize, Serialize};

use super::prompts::{Prompts, TokenizedPrompt};
use super::settings::Generation;
use crate::tasks::{Speed, TaskResult};

/// The most held-out prompts that the base answers.
pub(super) const MAX_PROMPTS: usize = 8;

/// On a GPU a large batch is timed too: at most so many rollouts and tokens, with answers cut off at this length.
const MAX_TIMED_ROLLOUTS: usize = 4096;
const MAX_TIMED_TOKENS: usize = 1 << 18;
const TIMED_ANSWER_TOKENS: usize = 32;

/// A CPU's rollouts are too dear to time twice. Streaming the weights for each token takes it about as long as this
/// many pairs.
const CPU_OVERHEAD_PAIRS: f64 = 1.5;

/// What a worker tells the coordinator, which opens no model, so that it can settle a new run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Facts {
    /// The checkpoint's hash, its scales, and the directions that this worker has fitted.
    pub base: Base,
    /// The tokens that all prompts start with.
    pub prefix_tokens: usize,
    /// The mean length of the base's answers.
    pub answer_tokens: u64,
    /// Of the running weights, the base and the deltas.
    pub weight_bytes: usize,
    /// Whether its device is a GPU.
    pub is_on_gpu: bool,
    /// The rollouts that fit that device at once.
    pub rollouts_at_once: usize,
    /// What a shard takes for each of its pairs.
    pub seconds_per_pair: f64,
    /// What it takes besides.
    pub seconds_per_shard: f64,
}

impl Facts {
    pub(super) fn speed(&self) -> Speed {
        let seconds_per_pair = self.seconds_per_pair;
        Speed { seconds_per_pair, granule: 1, overhead_pairs: (self.seconds_per_shard / seconds_per_pair).min(1e5) }
    }
}

pub(super) struct Trial {
    /// To the first prompts, in their order.
    pub answers: Vec<Answer>,
    pub facts: Facts,
}

/// Some answers, and the time that they took.
struct Timed {
    answers: Vec<Answer>,
    seconds: f64,
}

impl Timed {
    fn run(tuner: &mut Tuner, rollouts: &[Rollout], sampling: &Sampling, prefix_tokens: usize) -> TaskResult<Self> {
        let began = Instant::now();
        let answers = tuner.answers(rollouts, sampling, prefix_tokens)?;
        Ok(Self { answers, seconds: began.elapsed().as_secs_f64().max(1e-9) })
    }

    fn passes(&self) -> f64 {
        self.answers.iter().map(|answer| answer.token_ids.len()).max().unwrap_or(0).max(1) as f64
    }

    fn mean_tokens(&self) -> f64 {
        self.answers.iter().map(|answer| answer.token_ids.len()).sum::<usize>() as f64 / self.answers.len() as f64
    }
}

impl Trial {
    /// Has the base answer the first `count` prompts.
    pub fn run(tuner: &mut Tuner, prompts: &Prompts, count: usize, generation: &Generation) -> TaskResult<Self> {
        let prefix_tokens = prompts.prefix_tokens;
        let prompt_tokens = prompts.mean_tokens();
        let rollouts_at_once = tuner.rollouts_at_once(prompt_tokens.saturating_add(generation.max_tokens));
        let mut large = None;
        if tuner.is_on_gpu() {
            let members = rollouts_at_once.min(MAX_TIMED_TOKENS / (prompt_tokens + TIMED_ANSWER_TOKENS));
            large = Some(time_members(tuner, prompts, members.clamp(2, MAX_TIMED_ROLLOUTS), generation)?);
        }
        let own = prompts.all[..count].iter().map(TokenizedPrompt::unperturbed);
        let small = Timed::run(tuner, &Vec::from_iter(own), &generation.sampling(0.0), prefix_tokens)?;
        let (seconds_per_pair, seconds_per_shard) = match large {
            // A GPU runs a few rollouts in the time of one. What a large batch takes beyond that goes with its tokens.
            Some(large) => {
                let tokens = |timed: &Timed| (prompt_tokens - prefix_tokens) as f64 + timed.mean_tokens();
                let fixed = (small.seconds * large.passes() / small.passes()).min(0.75 * large.seconds);
                let seconds_per_token = (large.seconds - fixed) / (large.answers.len() as f64 * tokens(&large));
                (2.0 * tokens(&small) * seconds_per_token, small.seconds)
            }
            None => {
                let seconds_per_pair = small.seconds / (count as f64 / 2.0 + CPU_OVERHEAD_PAIRS);
                (seconds_per_pair, CPU_OVERHEAD_PAIRS * seconds_per_pair)
            }
        };
        let facts = Facts {
            base: tuner.base().clone(),
            prefix_tokens,
            answer_tokens: small.mean_tokens().ceil() as u64,
            weight_bytes: tuner.engine().weight_bytes(),
            is_on_gpu: tuner.is_on_gpu(),
            rollouts_at_once,
            seconds_per_pair,
            seconds_per_shard,
        };
        Ok(Self { answers: small.answers, facts })
    }
}

/// Times short answers of so many `members`. A first batch compiles and warms up whatever a step will use, which keeps
/// that off the run's clock too.
fn time_members(tuner: &mut Tuner, prompts: &Prompts, members: usize, generation: &Generation) -> TaskResult<Timed> {
    let recipe = Recipe::new(members as u32 / 2, 1);
    let rollout = |member: usize| Rollout {
        prompt: prompts.all[member / 2 % prompts.all.len()].ids.clone(),
        member: Some(recipe.member(StepSeed(0), member as u32 / 2, member % 2 == 1)),
        seed: 0,
    };
    let rollouts: Vec<_> = (0..members).map(rollout).collect();
    let mut sampling = generation.sampling(generation.temperature);
    sampling.max_tokens = generation.max_tokens.min(TIMED_ANSWER_TOKENS);
    Timed::run(tuner, &rollouts, &sampling, prompts.prefix_tokens)?;
    Timed::run(tuner, &rollouts, &sampling, prompts.prefix_tokens)
}
