//! Seeded runs through any faults, and what single faults may cost.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::faults::Fault;
use super::scenario::{Dice, Scenario};
use super::{Happening, World};
use crate::event::Event;
use crate::machine::Seconds;
use crate::options::UpdateMode;

/// What a thousand seeds must all have led to, or they test less than they seem to.
const RARE_TURNS: [&str; 12] = [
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
fn seeds() -> Option<Range<u64>> {
    let range = std::env::var("SIMULATOR_SEEDS").ok()?;
    let (first, end) = range.split_once("..").expect("SIMULATOR_SEEDS is FIRST..END");
    Some(first.parse().unwrap()..end.parse().unwrap())
}

#[test]
fn every_seed_ends_on_the_undisturbed_state() {
    let mut unseen = BTreeSet::from(RARE_TURNS);
    for seed in seeds().unwrap_or(0..1000) {
        let mut dice = Dice(seed);
        let mut world = World::new(Scenario::drawn(&mut dice), dice);
        if catch_unwind(AssertUnwindSafe(|| world.finish())).is_err() {
            world.events.iter().take(200).for_each(|(time, event)| eprintln!("{time:8.3} {event:?}"));
            panic!("seed {seed} failed; repeat it with SIMULATOR_SEEDS={seed}..{}\n{:?}", seed + 1, world.scenario);
        }
        unseen.retain(|turn| !world.has_said(turn));
    }
    assert!(unseen.is_empty() || seeds().is_some(), "no seed led to {unseen:?}");
}

impl World {
    fn sound(scenario: Scenario) -> Self {
        Self::new(scenario, Dice(1))
    }

    fn has_said(&self, words: &str) -> bool {
        let says = |event: &Event| matches!(event, Event::Warning(text) | Event::Left { reason: text, .. } if text.contains(words));
        self.events.iter().any(|(_, event)| says(event))
    }

    fn run_to_step(&mut self, step: usize) {
        self.run_until(|world| world.disk.entries.len() >= step);
    }

    /// The longest of the steps from `first` on.
    fn longest_step(&self, first: usize) -> Seconds {
        self.disk.entries[first..].iter().map(|entry| entry.cost.step).fold(0.0, f64::max)
    }

    fn shares(&self) -> Vec<f64> {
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
            let mut scenario = Scenario::sound(vec![0.3; 3], 300, 60);
            (scenario.options.update, scenario.options.worker_timeout) = (update, Duration::from_secs(6));
            let mut world = World::sound(scenario);
            world.run_to_step(10);
            world.strike(fault);
            world.finish();
            let limit = if matches!(fault, Fault::Kill(_)) { 0.5 } else { limit };
            assert!(world.longest_step(10) < limit, "{update} {fault:?}: {}", world.longest_step(10));
        }
    }
}

#[test]
fn a_killed_workers_pairs_are_spread_over_the_rest() {
    let mut scenario = Scenario::sound(vec![20.0; 10], 1000, 6);
    scenario.update_share = 0.001;
    let mut world = World::sound(scenario);
    world.run_to_step(3);
    world.after(1.9, Happening::Strike(Fault::Kill(4)));
    world.finish();
    assert!((2.1..2.5).contains(&world.longest_step(3)), "{}", world.longest_step(3));
}

#[test]
fn shares_follow_speeds() {
    let mut scenario = Scenario::sound(vec![1.0, 1.0, 2.0], 1000, 100);
    scenario.update_share = 0.001;
    let mut world = World::sound(scenario);
    let near = |shares: Vec<f64>, expected: [f64; 3]| shares.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.02);
    world.run_to_step(10);
    assert!(near(world.shares(), [0.4, 0.4, 0.2]), "{:?}", world.shares());
    world.strike(Fault::Slow(0, 10.0));
    world.run_to_step(40);
    assert!(near(world.shares(), [0.0625, 0.625, 0.3125]), "{:?}", world.shares());
    world.strike(Fault::Slow(0, 1.0));
    world.run_to_step(70);
    assert!(near(world.shares(), [0.4, 0.4, 0.2]), "{:?}", world.shares());
}

#[test]
fn a_long_shard_is_not_taken_for_a_hang() {
    let mut world = World::sound(Scenario::sound(vec![40.0; 2], 100, 5));
    world.finish();
    assert_eq!(world.sessions.len(), 2);
    assert_eq!(world.disk.summary.unwrap().workers.iter().map(|worker| worker.pairs).sum::<u64>(), 500);
}

#[test]
fn a_sound_all_reduce_sums_no_part_twice() {
    let mut scenario = Scenario::sound(vec![100.0; 8], 800, 10);
    scenario.options.update = UpdateMode::AllReduce;
    let mut world = World::sound(scenario);
    world.run_to_step(9);
    assert_eq!((world.machine().status().update.as_str(), world.checksums), ("allreduce", 0));
}

#[test]
fn a_worker_that_cannot_keep_up_gets_one_snapshot_and_holds_nobody_up() {
    let mut world = World::sound(Scenario::sound(vec![0.01, 1.0], 100, 500));
    world.run_to_step(400);
    assert_eq!(world.machine().status().workers.iter().filter(|worker| worker.health == "too slow").count(), 1);
    assert_eq!(world.disk.snapshots.len(), 2, "the first, and the one for the slow worker");
    assert!(world.longest_step(1) < 0.05, "{}", world.longest_step(1));
    world.strike(Fault::Kill(0));
    world.workers[0].finished = true;
    world.finish();
}

#[test]
fn a_joiner_whose_updates_outlast_a_step_gets_in_through_one_pause() {
    let mut scenario = Scenario::sound(vec![0.4; 16], 320, 200);
    (scenario.options.update, scenario.update_share) = (UpdateMode::AllReduce, 0.3);
    let mut world = World::sound(scenario);
    world.run_to_step(30);
    world.strike(Fault::Kill(3));
    world.run_to_step(190);
    assert_eq!(world.machine().status().update, "allreduce");
    assert!(world.shares().iter().filter(|&&share| share > 0.05).count() == 16, "{:?}", world.shares());
    assert!(world.disk.snapshots.len() <= 3 && world.longest_step(30) < 0.5);
    world.finish();
}

#[test]
fn a_joiner_gets_in_although_snapshots_come_faster_than_it_restores() {
    let mut scenario = Scenario::sound(vec![0.0004; 2], 20, 4000);
    (scenario.plan.keep_every, scenario.plan.workers) = (std::num::NonZeroU64::new(2), 1);
    scenario.restore_time = 0.1;
    let mut world = World::sound(scenario);
    world.run_to_step(50);
    world.strike(Fault::Kill(1));
    world.run_to_step(3900);
    assert!(world.machine().status().workers.iter().filter(|worker| worker.pairs > 0).count() == 2);
}

#[test]
fn a_thousand_workers_end_on_the_undisturbed_state() {
    for update in [UpdateMode::Broadcast, UpdateMode::AllReduce] {
        let mut scenario = Scenario::sound(vec![50.0; 1000], 2000, 8);
        (scenario.options.update, scenario.options.audit, scenario.update_share) = (update, 0.01, 0.0005);
        let mut world = World::sound(scenario);
        world.run_to_step(3);
        world.after(0.01, Happening::Strike(Fault::Kill(17)));
        world.after(0.02, Happening::Strike(Fault::Freeze(900, 1.0)));
        world.finish();
        assert!(world.disk.entries[2].cost.workers > 950 && world.has_said("connection closed"));
    }
}
