//! Generates answers and scores them. The rewards work on the finished ones while the device makes the rest.

use std::ops::ControlFlow;
use std::sync::Arc;

use brood_corpus::Example;
use brood_models::engine::Decoder;
use brood_models::tune::{Rollout, Tuner};
use brood_models::{FinishReason, Sampling};
use brood_proto::wire::RolloutStats;
use brood_reward::{Failure, Pool, Score, TrainerState};

use super::prompts::{Prompts, TokenizedPrompt};
use super::rewards::from_reward;
use super::settings::{Generation, MAX_REWARD};
use crate::tasks::{TaskError, TaskResult};

/// Rollouts to run together.
pub(super) struct Batch<'a> {
    /// The first may be for a sample, and then has no example, gets no reward and counts nowhere.
    pub rollouts: Vec<Rollout>,
    pub examples: Vec<&'a Arc<Example>>,
    pub sampling: Sampling,
    pub prefix_tokens: usize,
    /// The text of so many first answers is kept.
    pub kept_texts: usize,
    pub trainer_state: TrainerState,
}

/// How far a batch is, between two forward passes or while it waits for rewards.
pub struct Pass<'a> {
    /// The rollouts that the device has begun.
    pub started: usize,
    /// Those that it has finished.
    pub finished: usize,
    /// The new tokens of all of them.
    pub tokens: u64,
    /// The rollouts to run. It may be lowered as far as `started`.
    pub wanted: &'a mut usize,
    /// For the caller's own slots.
    pub decoder: &'a mut dyn Decoder,
}

/// Hears of each [`Pass`], and ends the batch by failing.
pub type OnPass<'a> = dyn FnMut(Pass<'_>) -> TaskResult<()> + 'a;

/// What a batch gave.
pub struct Scored {
    /// In the order of the rollouts.
    pub scores: Vec<Score>,
    /// Those that were to be kept.
    pub texts: Vec<String>,
    /// The answer of a first rollout that had no example.
    pub sample: Option<String>,
    /// Of all but that one.
    pub stats: RolloutStats,
}

impl Scored {
    /// Of the rewards that were given.
    pub fn total(&self) -> f64 {
        self.scores.iter().filter_map(|score| score.total).sum()
    }

    /// How many answers were skipped, and why the first was.
    pub fn describe_skipped(&self) -> Option<String> {
        let failure = self.scores.iter().find_map(|score| score.skipped.as_ref())?;
        let RolloutStats { skipped, rollouts, .. } = self.stats;
        let Failure { reward, fault, answer, .. } = &**failure;
        let place = answer.example.place();
        let last_line = fault.traceback().lines().next_back().map(|line| format!(": {}", line.trim()));
        let first = format!("the reward {reward} {fault} on the answer to {place}{}", last_line.unwrap_or_default());
        Some(format!("skipped {skipped} of {rollouts} answers; {first}"))
    }
}

/// A reward's failure would be the same on any worker.
pub(super) fn reward_failure(error: brood_reward::Error) -> TaskError {
    match error {
        brood_reward::Error::Cancelled => TaskError::Cancelled,
        brood_reward::Error::Failed(_) => {
            TaskError::BadInput(format!("{error}\nMend the reward, or pass --on-reward-error skip."))
        }
        _ if error.is_usage() => TaskError::BadInput(error.to_string()),
        _ => TaskError::Worker(from_reward(error)),
    }
}

impl<'a> Batch<'a> {
    /// The model's own greedy answers to some prompts.
    pub fn greedy(prompts: &'a [TokenizedPrompt], sampling: Sampling, prefix_tokens: usize) -> Self {
        Self {
            rollouts: prompts.iter().map(TokenizedPrompt::unperturbed).collect(),
            examples: prompts.iter().map(|prompt| &prompt.example).collect(),
            sampling,
            prefix_tokens,
            kept_texts: 0,
            trainer_state: TrainerState::default(),
        }
    }

    pub fn run(&self, tuner: &mut Tuner, pool: &Pool, on_pass: &mut OnPass<'_>) -> TaskResult<Scored> {
        let unscored = self.rollouts.len() - self.examples.len();
        let mut wanted = self.examples.len();
        let mut job = pool.job(self.trainer_state);
        // The index of each answer's example, in the order in which they went to the rewards.
        let mut submitted = Vec::with_capacity(wanted);
        let mut texts = vec![String::new(); self.kept_texts.min(wanted)];
        let mut sample = None;
        let mut stats = RolloutStats::default();
        let mut outcome = Ok(());
        let _ =
            tuner.generate(&self.rollouts, &self.sampling, self.prefix_tokens, &mut |answers, queue, decoder| {
                let mut to_score = Vec::with_capacity(answers.len());
                for answer in answers {
                    let Some(index) = answer.index.checked_sub(unscored) else {
                        sample = Some(answer.text);
                        continue;
                    };
                    if let Some(text) = texts.get_mut(index) {
                        text.clone_from(&answer.text);
                    }
                    stats.tokens += answer.token_ids.len() as u64;
                    stats.truncated += u64::from(answer.finish_reason == FinishReason::Length);
                    submitted.push(index);
                    let example = self.examples[index].clone();
                    to_score.push(brood_reward::Answer {
                        example,
                        completion: answer.text,
                        token_ids: answer.token_ids,
                    });
                }
                let started = queue.started.saturating_sub(unscored);
                let pass =
                    Pass { started, finished: submitted.len(), tokens: queue.new_tokens, wanted: &mut wanted, decoder };
                outcome = job.submit(to_score).map_err(reward_failure).and_then(|()| on_pass(pass));
                queue.end = wanted + unscored;
                if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
        outcome?;

        let mut outcome = Ok(());
        let all = submitted.len();
        let collected = job.collect(|| {
            outcome = on_pass(Pass {
                started: all,
                finished: all,
                tokens: stats.tokens,
                wanted: &mut wanted,
                decoder: tuner.engine(),
            });
            outcome.is_err()
        });
        outcome?;
        let collected = collected.map_err(reward_failure)?;
        let mut scores = vec![Score::default(); all];
        for (index, mut score) in submitted.into_iter().zip(collected.answers) {
            score.total = score.total.filter(|total| !total.is_nan()).map(|total| total.clamp(-MAX_REWARD, MAX_REWARD));
            scores[index] = score;
        }
        count_scores(&mut stats, &scores, pool);
        for (name, mean) in collected.metrics {
            stats.add_to_mean(&format!("metrics/{name}"), mean * all as f64, all as u64);
        }
        texts.truncate(all);
        Ok(Scored { scores, texts, sample, stats })
    }
}

fn count_scores(stats: &mut RolloutStats, scores: &[Score], pool: &Pool) {
    stats.rollouts = scores.len() as u64;
    stats.scored = scores.iter().filter(|score| score.total.is_some()).count() as u64;
    stats.skipped = scores.iter().filter(|score| score.skipped.is_some()).count() as u64;
    for (index, reward) in pool.rewards().iter().enumerate() {
        let values = || scores.iter().filter(|score| score.skipped.is_none()).filter_map(|score| score.values[index]);
        stats.add_to_mean(&format!("rewards/{}", reward.name), values().sum(), values().count() as u64);
    }
}

/// The model's greedy answers to `prompts`, scored.
pub fn score_prompts(
    tuner: &mut Tuner,
    pool: &Pool,
    prompts: &Prompts,
    generation: &Generation,
    on_pass: &mut OnPass<'_>,
) -> TaskResult<Scored> {
    Batch::greedy(&prompts.all, generation.sampling(0.0), prompts.prefix_tokens).run(tuner, pool, on_pass)
}
