//! A simulated worker's jobs of rollouts: answers of unequal length in a continuous batch, and a reward that takes time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use brood_es::noise::split_mix;
use brood_proto::wire::{Done, Empty, JobProgress, RolloutStats, Shorten, Work, done, report, work};

use super::scenario::Rng;
use super::{SimEvent, Simulation};
use crate::machine::Seconds;

/// What rollouts cost a worker whose `step_time` is 1.
#[derive(Clone, Copy, Debug)]
pub(super) struct RolloutCosts {
    /// The pairs that fit its KV pool.
    pub slots: usize,
    /// For one prompt.
    pub prefill: Seconds,
    /// For a forward pass however small, and for each rollout in it.
    pub pass: Seconds,
    pub token: Seconds,
    /// Lengths are log-normal with this median and deviation of their logarithm, and are cut off at `max_tokens`.
    pub median_tokens: f64,
    pub spread: f64,
    pub max_tokens: u32,
    /// For one answer, on one of so many processes.
    pub reward: Seconds,
    pub reward_processes: u32,
    /// How often a job looks up to report its progress and to hear whether it is wanted.
    pub poll: Seconds,
}

/// When each pair of a job starts and finishes, counted from the job's start.
#[derive(Debug, Default)]
struct Timeline {
    starts: Vec<Seconds>,
    finishes: Vec<Seconds>,
    end: Seconds,
    tokens: u64,
}

impl RolloutCosts {
    /// For a step of so many `pairs` that takes about 1 in all.
    pub fn toy(pairs: u32) -> Self {
        let pair = 1.0 / f64::from(pairs);
        Self {
            slots: 2,
            prefill: 0.1 * pair,
            pass: 0.02 * pair,
            token: 0.03 * pair,
            median_tokens: 9.0,
            spread: 0.5,
            max_tokens: 30,
            reward: 0.02 * pair,
            reward_processes: 1,
            poll: 0.05,
        }
    }

    /// Both members get the same, which makes shards as unequal as they can be.
    fn length(&self, seed: u64, pair: u32) -> u32 {
        let mut rng = Rng(split_mix(seed, pair.into()));
        let radius = (-2.0 * rng.between(1e-12, 1.0).ln()).sqrt();
        let normal = radius * rng.between(0.0, std::f64::consts::TAU).cos();
        ((self.median_tokens * (self.spread * normal).exp()).ceil() as u32).min(self.max_tokens)
    }

    /// As a worker's trial would find them: the time of a pair, and what a shard costs besides in such pairs.
    pub fn speed(&self) -> (Seconds, f64) {
        let pair_time = 2.0 * (self.prefill + self.median_tokens * self.token);
        (pair_time, 2.0 * self.median_tokens * self.pass / pair_time)
    }

    fn timeline(&self, scale: f64, seed: u64, pairs: std::ops::Range<u32>) -> Timeline {
        let mut timeline = Timeline::default();
        let mut waiting = pairs.map(|pair| self.length(seed, pair));
        let mut last_passes = BinaryHeap::new();
        let (mut now, mut passes, mut rewards_done) = (0.0, 0, 0f64);
        loop {
            for length in waiting.by_ref().take(self.slots - last_passes.len()) {
                timeline.starts.push(now);
                timeline.tokens += 2 * u64::from(length);
                last_passes.push(Reverse(passes + length));
                now += scale * 2.0 * self.prefill;
            }
            let pass_time = scale * (self.pass + 2.0 * last_passes.len() as f64 * self.token);
            let Some(Reverse(last_pass)) = last_passes.pop() else { break };
            now += f64::from(last_pass - passes) * pass_time;
            passes = last_pass;
            timeline.finishes.push(now);
            rewards_done = rewards_done.max(now) + scale * 2.0 * self.reward / f64::from(self.reward_processes);
        }
        timeline.end = rewards_done.max(now + scale * self.reward);
        timeline
    }
}

/// A job that is under way.
pub(super) struct RolloutJob {
    work: Work,
    done: Done,
    began: Seconds,
    /// The worker's `step_time` when it began, with the luck of this job.
    scale: f64,
    timeline: Timeline,
}

fn seed_and_pairs(work: &Work) -> (u64, std::ops::Range<u32>) {
    match &work.job {
        Some(work::Job::Evaluate(shard)) => (shard.seed, shard.first..shard.first + shard.pairs),
        Some(work::Job::Score(score)) => (0, score.first..score.first + score.items.div_ceil(2)),
        _ => unreachable!("only shards have rollouts"),
    }
}

impl Simulation {
    /// Begins on an order's shard, once its update has taken `update_time`.
    pub(super) fn begin_rollouts(&mut self, index: usize, work: Work, done: Done, update_time: Seconds) {
        let scale = self.workers[index].step_time * self.rng.between(0.99, 1.01);
        let (seed, pairs) = seed_and_pairs(&work);
        let timeline = self.scenario.rollout_costs.timeline(scale, seed, pairs);
        let worker = &mut self.workers[index];
        let next_poll = update_time + timeline.end.min(self.scenario.rollout_costs.poll);
        worker.busy = true;
        worker.job = Some(RolloutJob { work, done, began: self.now + update_time, scale, timeline });
        let session = worker.session.unwrap();
        self.after(next_poll, SimEvent::Polled(session));
    }

    pub(super) fn poll_rollouts(&mut self, index: usize) {
        let costs = self.scenario.rollout_costs;
        let worker = &mut self.workers[index];
        let session = worker.session.unwrap();
        let mut job = worker.job.take().unwrap();
        let number = job.work.number;
        let elapsed = self.now - job.began + 1e-9;
        job.done.job_nanos = (elapsed * 1e9) as u64;
        if worker.cancelled.remove(&number) {
            self.cancelled_jobs += 1;
            return self.answer(index, 0.0, Done { result: Some(done::Result::Cancelled(Empty {})), ..job.done });
        }
        if elapsed >= job.timeline.end {
            let result = self.shard_result(index, &job.work, job.timeline.tokens);
            return self.answer(index, 0.0, Done { result: Some(result), ..job.done });
        }
        let [started, finished] = [&job.timeline.starts, &job.timeline.finishes]
            .map(|times| times.partition_point(|&it| it <= elapsed) as u32);
        let mut kept = None;
        if let Some(Shorten { pairs, .. }) = worker.shorten.take_if(|shorten| shorten.work == number)
            && let Some(work::Job::Evaluate(shard)) = &mut job.work.job
        {
            self.shortened_jobs += usize::from(pairs.max(started) < shard.pairs);
            shard.pairs = pairs.max(started).min(shard.pairs);
            kept = Some(shard.pairs);
            let (seed, pairs) = seed_and_pairs(&job.work);
            job.timeline = costs.timeline(job.scale, seed, pairs);
        }
        let next_poll = (job.timeline.end - elapsed + 1e-9).clamp(0.0, costs.poll);
        worker.job = Some(job);
        self.report(session, report::Kind::Progress(JobProgress { work: number, started, finished, kept, tokens: 0 }));
        self.after(next_poll, SimEvent::Polled(session));
    }
}

/// Of rollouts that all got a reward.
pub(super) fn stats(rollouts: u32, tokens: u64) -> RolloutStats {
    RolloutStats { rollouts: rollouts.into(), scored: rollouts.into(), tokens, ..RolloutStats::default() }
}
