//! Seeded runs through any faults, and what single faults may cost.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::faults::Fault;
use super::scenario::{Rng, Scenario};
use super::{SimEvent, Simulation};
use crate::event::Event;
use crate::machine::Seconds;
use crate::options::UpdateMode;

/// What a thousand seeds must all have led to, or they test less than they seem to.
const RARE_EVENTS: [&str; 12] = [
    "silent for",
    "connected again",
    "too slow",
    "starting with",
    "has wrong weights",
    "wrong again",
    "contradicts",
    "got the advantages",
    "got the votes",
    "gave wrong votes",
    "try once more",
    "a rank is overdue",
];

/// `SIMULATOR_SEEDS=FIRST..END` picks others.
pub(super) fn seeds() -> Option<Range<u64>> {
    let range = std::env::var("SIMULATOR_SEEDS").ok()?;
    let (first, end) = range.split_once("..").expect("SIMULATOR_SEEDS is FIRST..END");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

#[test]
fn every_seed_ends_on_the_undisturbed_state() {
    let mut unseen = BTreeSet::from(RARE_EVENTS);
    for seed in seeds().unwrap_or(0..1000) {
        let mut rng = Rng(seed);
        let mut simulation = Simulation::new(Scenario::random(&mut rng), rng);
        if catch_unwind(AssertUnwindSafe(|| simulation.finish())).is_err() {
            simulation.events.iter().take(200).for_each(|(time, event)| eprintln!("{time:8.3} {event:?}"));
            panic!(
                "seed {seed} failed; repeat it with SIMULATOR_SEEDS={seed}..{}\n{:?}",
                seed + 1,
                simulation.scenario
            );
        }
        unseen.retain(|words| !simulation.has_said(words));
    }
    assert!(unseen.is_empty() || seeds().is_some(), "no seed led to {unseen:?}");
}

impl Simulation {
    pub(super) fn healthy(scenario: Scenario) -> Self {
        Self::new(scenario, Rng(1))
    }

    pub(super) fn has_said(&self, words: &str) -> bool {
        let says = |event: &Event| matches!(event, Event::Warning(text) | Event::Left { reason: text, .. } if text.contains(words));
        self.events.iter().any(|(_, event)| says(event))
    }

    pub(super) fn run_to_step(&mut self, step: usize) {
        self.run_until(|simulation| simulation.disk.entries.len() >= step);
    }

    /// The longest of the steps from `first` on.
    pub(super) fn longest_step(&self, first: usize) -> Seconds {
        self.disk.entries[first..].iter().map(|entry| entry.cost.step).fold(0.0, f64::max)
    }

    pub(super) fn shares(&self) -> Vec<f64> {
        let mut workers = self.machine().status().workers;
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        workers.iter().map(|worker| worker.share).collect()
    }
}

#[test]
fn a_lost_shard_costs_little_whatever_the_heartbeats_say() {
    let faults = [Fault::Kill(0), Fault::Freeze(0, 30.0), Fault::Cut(0, [true; 2]), Fault::Slow(0, 30.0)];
    for (update, limit) in [(UpdateMode::Broadcast, 1.5), (UpdateMode::AllReduce, 7.0)] {
        for fault in faults {
            let mut scenario = Scenario::healthy(vec![0.3; 3], 300, 60);
            scenario.options.update = update;
            scenario.options.worker_timeout = Duration::from_secs(6);
            let mut simulation = Simulation::healthy(scenario);
            simulation.run_to_step(10);
            simulation.inject(fault);
            simulation.finish();
            let limit = if matches!(fault, Fault::Kill(_)) { 0.5 } else { limit };
            assert!(simulation.longest_step(10) < limit, "{update} {fault:?}: {}", simulation.longest_step(10));
        }
    }
}

#[test]
fn a_wait_for_the_only_worker_counts_in_the_runs_time_and_not_in_its_speed() {
    let mut scenario = Scenario::healthy(vec![0.1], 100, 30);
    scenario.restore_time = 0.7;
    let mut simulation = Simulation::healthy(scenario);
    simulation.run_to_step(10);
    simulation.inject(Fault::Freeze(0, 40.0));
    simulation.workers[0].name = None;
    simulation.finish();
    assert!(simulation.longest_step(10) < 0.2, "{}", simulation.longest_step(10));
    assert!(simulation.disk.summary.unwrap().seconds > 42.0);
}

#[test]
fn a_killed_workers_pairs_are_spread_over_the_rest() {
    let mut scenario = Scenario::healthy(vec![20.0; 10], 1000, 6);
    scenario.update_share = 0.001;
    let mut simulation = Simulation::healthy(scenario);
    simulation.run_to_step(3);
    simulation.after(1.9, SimEvent::Inject(Fault::Kill(4)));
    simulation.finish();
    assert!((2.1..2.5).contains(&simulation.longest_step(3)), "{}", simulation.longest_step(3));
}

#[test]
fn shares_follow_speeds() {
    let mut scenario = Scenario::healthy(vec![1.0, 1.0, 2.0], 1000, 100);
    scenario.update_share = 0.001;
    let mut simulation = Simulation::healthy(scenario);
    let near = |shares: Vec<f64>, expected: [f64; 3]| shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.02);
    simulation.run_to_step(10);
    assert!(near(simulation.shares(), [0.4, 0.4, 0.2]), "{:?}", simulation.shares());
    simulation.inject(Fault::Slow(0, 10.0));
    simulation.run_to_step(40);
    assert!(near(simulation.shares(), [0.0625, 0.625, 0.3125]), "{:?}", simulation.shares());
    simulation.inject(Fault::Slow(0, 1.0));
    simulation.run_to_step(70);
    assert!(near(simulation.shares(), [0.4, 0.4, 0.2]), "{:?}", simulation.shares());
}

#[test]
fn a_long_shard_is_not_taken_for_a_hang() {
    let mut simulation = Simulation::healthy(Scenario::healthy(vec![40.0; 2], 100, 5));
    simulation.finish();
    assert_eq!(simulation.sessions.len(), 2);
    assert_eq!(simulation.disk.summary.unwrap().workers.iter().map(|worker| worker.pairs).sum::<u64>(), 500);
}

#[test]
fn a_healthy_all_reduce_sums_no_part_twice() {
    let mut scenario = Scenario::healthy(vec![100.0; 8], 800, 10);
    scenario.options.update = UpdateMode::AllReduce;
    let mut simulation = Simulation::healthy(scenario);
    simulation.run_to_step(9);
    assert_eq!((simulation.machine().status().update.as_str(), simulation.checksums), ("allreduce", 0));
}

#[test]
fn a_worker_that_cannot_keep_up_gets_one_snapshot_and_holds_nobody_up() {
    let mut simulation = Simulation::healthy(Scenario::healthy(vec![0.01, 1.0], 100, 500));
    simulation.run_to_step(400);
    assert_eq!(simulation.machine().status().workers.iter().filter(|worker| worker.health == "too slow").count(), 1);
    assert_eq!(simulation.disk.snapshots.len(), 2, "the first, and the one for the slow worker");
    assert!(simulation.longest_step(1) < 0.05, "{}", simulation.longest_step(1));
    simulation.inject(Fault::Kill(0));
    simulation.workers[0].finished = true;
    simulation.finish();
}

#[test]
fn a_joiner_whose_updates_outlast_a_step_gets_in_through_one_pause() {
    let mut scenario = Scenario::healthy(vec![0.4; 16], 320, 200);
    scenario.options.update = UpdateMode::AllReduce;
    scenario.update_share = 0.3;
    let mut simulation = Simulation::healthy(scenario);
    simulation.run_to_step(30);
    simulation.inject(Fault::Kill(3));
    simulation.run_to_step(190);
    assert_eq!(simulation.machine().status().update, "allreduce");
    assert!(simulation.shares().iter().filter(|&&share| share > 0.05).count() == 16, "{:?}", simulation.shares());
    assert!(simulation.disk.snapshots.len() <= 3 && simulation.longest_step(30) < 0.5);
    simulation.finish();
}

#[test]
fn a_joiner_gets_in_although_snapshots_come_faster_than_it_restores() {
    let mut scenario = Scenario::healthy(vec![0.0004; 2], 20, 4000);
    scenario.plan.options.keep_every = std::num::NonZeroU64::new(2);
    scenario.plan.options.workers = 1;
    scenario.restore_time = 0.1;
    let mut simulation = Simulation::healthy(scenario);
    simulation.run_to_step(50);
    simulation.inject(Fault::Kill(1));
    simulation.run_to_step(3900);
    assert!(simulation.machine().status().workers.iter().filter(|worker| worker.pairs > 0).count() == 2);
}

#[test]
fn a_thousand_workers_end_on_the_undisturbed_state() {
    for update in [UpdateMode::Broadcast, UpdateMode::AllReduce] {
        let mut scenario = Scenario::healthy(vec![50.0; 1000], 2000, 8);
        scenario.options.update = update;
        scenario.options.audit = 0.01;
        scenario.update_share = 0.0005;
        let mut simulation = Simulation::healthy(scenario);
        simulation.run_to_step(3);
        simulation.after(0.01, SimEvent::Inject(Fault::Kill(17)));
        simulation.after(0.02, SimEvent::Inject(Fault::Freeze(900, 1.0)));
        simulation.finish();
        assert!(simulation.disk.entries[2].cost.workers > 950 && simulation.has_said("connection closed"));
    }
}
