//! What a seed decides before a run starts.

use std::num::NonZeroU64;
use std::time::Duration;

use brood_es::Profile;
use brood_es::noise::split_mix;

use super::rollouts::RolloutCosts;
use crate::machine::{Plan, Seconds};
use crate::options::{FleetOptions, UpdateMode};
use crate::{RunOptions, toy};

#[derive(Debug)]
pub(super) struct Rng(pub u64);

impl Rng {
    pub fn next_u64(&mut self) -> u64 {
        self.0 = split_mix(self.0, 0);
        self.0
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next_u64() % bound as u64) as usize
    }

    pub fn between(&mut self, least: f64, most: f64) -> f64 {
        least + (most - least) * (self.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn chance(&mut self, share: f64) -> bool {
        self.between(0.0, 1.0) < share
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// How worker 0 goes wrong, now and then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Corruption {
    Weights,
    Advantages,
    /// Its part of an all-reduce, with a checksum to match.
    Votes,
    /// The same, behind the checksum of the right votes.
    HiddenVotes,
}

#[derive(Clone, Debug)]
pub(super) struct Scenario {
    pub plan: Plan,
    pub options: FleetOptions,
    /// For each worker, the time of a step that it takes alone.
    pub step_times: Vec<Seconds>,
    /// An update's share of that.
    pub update_share: f64,
    pub restore_time: Seconds,
    /// The coordinator's time for each order.
    pub order_time: Seconds,
    /// For a task with rollouts.
    pub rollout_costs: RolloutCosts,
    /// No two answers to a shard are the same, as with a random reward or devices of several kinds.
    pub answers_differ: bool,
    pub corruption: Option<Corruption>,
    pub nccl_missing: bool,
    /// What joining a group takes, with the all-reduce that connects its ranks.
    pub connect_time: Seconds,
    /// Crashes, freezes, cuts and slowdowns, which all come before `faults_end`.
    pub faults: usize,
    pub faults_end: Seconds,
}

impl Scenario {
    /// A fleet with nothing wrong.
    pub fn healthy(step_times: Vec<Seconds>, pairs: u32, steps: u64) -> Self {
        let run_options =
            RunOptions { workers: step_times.len() as u32, eval_every: Some(NonZeroU64::MAX), keep_every: None };
        let plan = Plan::new(toy::spec(toy::loss_profile(pairs, steps)), run_options);
        let options = FleetOptions { worker_timeout: Duration::from_millis(900), ..FleetOptions::default() };
        Self {
            plan,
            options,
            step_times,
            update_share: 0.05,
            restore_time: 0.005,
            order_time: 0.0,
            rollout_costs: RolloutCosts::toy(pairs),
            answers_differ: false,
            corruption: None,
            nccl_missing: false,
            connect_time: 0.01,
            faults: 0,
            faults_end: 0.0,
        }
    }

    /// The same fleet and faults, for the toy task that has a reward, and neither snapshots nor an all-reduce.
    pub fn for_reward(mut self) -> Self {
        let profile = &self.plan.spec.profile;
        self.plan = Plan::new(toy::spec(toy::reward_profile(profile.pairs, profile.steps)), self.plan.options);
        self.options.update = UpdateMode::Broadcast;
        self
    }

    /// The same, until its steps have taken so many `seconds`.
    pub fn with_time_budget(mut self, seconds: Seconds) -> Self {
        let profile = Profile { time_budget: Some(seconds), ..self.plan.spec.profile.clone() };
        self.plan = Plan::new(toy::spec(profile), self.plan.options);
        self
    }

    pub fn random(rng: &mut Rng) -> Self {
        let (fastest, most_steps) = rng.pick(&[(0.03, 50), (0.03, 50), (0.03, 50), (0.004, 150)]);
        let step_times =
            (0..=rng.below(5)).map(|_| rng.pick(&[fastest, fastest, 1.3 * fastest, 2.0 * fastest, 0.3])).collect();
        let mut scenario = Self::healthy(step_times, rng.pick(&[1, 2, 7, 16, 33]), 10 + rng.below(most_steps) as u64);
        let Self { plan, options, .. } = &mut scenario;
        plan.options.eval_every = NonZeroU64::new(rng.pick(&[0, 7, 20]));
        plan.options.keep_every = NonZeroU64::new(rng.pick(&[0, 0, 0, 5]));
        options.update = rng.pick(&[UpdateMode::Broadcast, UpdateMode::AllReduce]);
        options.audit = rng.pick(&[0.0, 0.0, 0.3, 1.0, 1.0]);
        options.snapshot_every = Duration::from_millis(rng.pick(&[100, 1000, 60_000]));
        options.sample_every = rng.chance(0.2).then_some(Duration::from_millis(300));
        options.start_timeout = rng.chance(0.3).then_some(Duration::from_millis(200));
        // Only a full audit promises to catch the first three.
        let corruptions: &[_] = match options.audit == 1.0 && plan.workers() > 1 {
            true => &[
                Some(Corruption::Advantages),
                Some(Corruption::Votes),
                Some(Corruption::Weights),
                Some(Corruption::HiddenVotes),
                None,
            ],
            false => &[Some(Corruption::Weights), Some(Corruption::HiddenVotes), None, None],
        };
        scenario.corruption = rng.pick(corruptions);
        scenario.update_share = rng.pick(&[0.02, 0.2, 0.6]);
        scenario.restore_time = rng.pick(&[0.005, 0.005, 0.1, 0.7]);
        scenario.nccl_missing = rng.chance(0.1);
        scenario.faults = rng.below(9);
        scenario.faults_end = rng.between(0.3, 2.5);
        scenario
    }
}
