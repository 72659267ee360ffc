//! What a seed decides before a run starts.

use std::num::NonZeroU64;
use std::time::Duration;

use brood_egg::{Context, Request};
use brood_es::noise::split_mix;
use brood_proto::wire;

use crate::machine::{Plan, Seconds};
use crate::options::{FleetOptions, UpdateMode};

#[derive(Debug)]
pub(super) struct Dice(pub u64);

impl Dice {
    pub fn word(&mut self) -> u64 {
        self.0 = split_mix(self.0, 0);
        self.0
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }

    pub fn between(&mut self, least: f64, most: f64) -> f64 {
        least + (most - least) * (self.word() >> 11) as f64 / (1u64 << 53) as f64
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
pub(super) enum Flaw {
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
    pub flaw: Option<Flaw>,
    pub nccl_missing: bool,
    /// Crashes, freezes, cuts and slowdowns, which all strike before `calm`.
    pub faults: usize,
    pub calm: Seconds,
}

impl Scenario {
    /// A fleet with nothing wrong.
    pub fn sound(step_times: Vec<Seconds>, pairs: u64, steps: u64) -> Self {
        let request = Request {
            hidden: Some(32),
            layers: Some(1),
            population: Some(2 * pairs),
            steps: Some(steps),
            ..Request::default()
        };
        let plan = Plan {
            run: wire::Run { id: 7, ..wire::Run::default() },
            settings: request.resolve(&Context::default()).unwrap(),
            corpus_hash: String::new(),
            held_out_bytes: 1500,
            workers: step_times.len(),
            resumed: false,
            eval_every: Some(NonZeroU64::MAX),
            keep_every: None,
            trial: None,
            finished: None,
        };
        let options = FleetOptions { worker_timeout: Duration::from_millis(900), ..FleetOptions::default() };
        Self {
            plan,
            options,
            step_times,
            update_share: 0.05,
            restore_time: 0.005,
            flaw: None,
            nccl_missing: false,
            faults: 0,
            calm: 0.0,
        }
    }

    pub fn drawn(dice: &mut Dice) -> Self {
        let (fastest, most_steps) = dice.pick(&[(0.03, 50), (0.03, 50), (0.03, 50), (0.004, 150)]);
        let step_times =
            (0..=dice.below(5)).map(|_| dice.pick(&[fastest, fastest, 1.3 * fastest, 2.0 * fastest, 0.3])).collect();
        let mut scenario = Self::sound(step_times, dice.pick(&[1, 2, 7, 16, 33]), 10 + dice.below(most_steps) as u64);
        let Self { plan, options, .. } = &mut scenario;
        plan.eval_every = NonZeroU64::new(dice.pick(&[0, 7, 20]));
        plan.keep_every = NonZeroU64::new(dice.pick(&[0, 0, 0, 5]));
        options.update = dice.pick(&[UpdateMode::Broadcast, UpdateMode::AllReduce]);
        options.audit = dice.pick(&[0.0, 0.0, 0.3, 1.0, 1.0]);
        options.snapshot_every = Duration::from_millis(dice.pick(&[100, 1000, 60_000]));
        options.sample_every = dice.chance(0.2).then_some(Duration::from_millis(300));
        options.start_timeout = dice.chance(0.3).then_some(Duration::from_millis(200));
        // Only a full audit promises to catch the first three.
        let flaws: &[_] = match options.audit == 1.0 && plan.workers > 1 {
            true => &[Some(Flaw::Advantages), Some(Flaw::Votes), Some(Flaw::Weights), Some(Flaw::HiddenVotes), None],
            false => &[Some(Flaw::Weights), Some(Flaw::HiddenVotes), None, None],
        };
        scenario.flaw = dice.pick(flaws);
        scenario.update_share = dice.pick(&[0.02, 0.2, 0.6]);
        scenario.restore_time = dice.pick(&[0.005, 0.005, 0.1, 0.7]);
        scenario.nccl_missing = dice.chance(0.1);
        (scenario.faults, scenario.calm) = (dice.below(9), dice.between(0.3, 2.5));
        scenario
    }
}
