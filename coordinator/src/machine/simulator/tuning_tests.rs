//! The toy task with a reward and rollouts, through any faults.

use std::num::NonZeroU64;

use super::Simulation;
use super::faults::Fault;
use super::scenario::{Corruption, Rng, Scenario};
use super::tests::seeds;
use crate::event::Event;
use crate::toy;

#[test]
fn a_task_with_a_reward_and_no_snapshots_ends_on_the_undisturbed_state_too() {
    let (mut cancelled, mut shortened) = (0, 0);
    for seed in seeds().unwrap_or(0..300) {
        println!("seed {seed}");
        let mut rng = Rng(seed);
        let mut simulation = Simulation::new(Scenario::random(&mut rng).for_reward(), rng);
        simulation.finish();
        let disk = &simulation.disk;
        let reward = toy::term(&simulation.scenario.plan.spec.profile, *disk.truth.last().unwrap());
        assert!(reward < 0.0 && (disk.summary.as_ref().unwrap().valid == reward || disk.was_misled()));
        cancelled += simulation.cancelled_jobs;
        shortened += simulation.shortened_jobs;
    }
    assert!((cancelled > 0 && shortened > 0) || seeds().is_some(), "{cancelled} cancelled, {shortened} shortened");
}

#[test]
fn without_snapshots_a_late_worker_replays_the_whole_journal_in_steps_of_minutes() {
    let mut scenario = Scenario::healthy(vec![180.0; 2], 100, 40).for_reward();
    scenario.update_share = 0.01;
    let mut simulation = Simulation::healthy(scenario);
    simulation.stall_limit = 600.0;
    simulation.run_to_step(20);
    simulation.inject(Fault::Kill(1));
    simulation.run_to_step(30);
    assert!(simulation.shares().iter().all(|&share| share > 0.4), "{:?}", simulation.shares());
    let status = simulation.machine().status();
    let objective = status.any_objective();
    assert!(objective.maximize && objective.train.unwrap() < 0.0 && status.train_bits_per_byte.is_none());
    simulation.finish();
    assert_eq!(simulation.sessions.len(), 3, "only the killed worker connects again");
}

#[test]
fn workers_whose_answers_differ_end_on_the_state_of_the_journal_and_none_is_blamed() {
    for seed in seeds().unwrap_or(0..300) {
        println!("seed {seed}");
        let mut rng = Rng(seed);
        let mut scenario = Scenario::random(&mut rng).for_reward();
        if rng.chance(0.5) {
            scenario = scenario.with_time_budget(rng.between(0.1, 2.0));
        }
        scenario.answers_differ = true;
        scenario.options.audit = 0.0;
        scenario.corruption = scenario.corruption.filter(|&corruption| corruption == Corruption::Weights);
        let is_sound = scenario.corruption.is_none();
        let mut simulation = Simulation::new(scenario, rng);
        simulation.finish();
        assert!(!is_sound || !simulation.events.iter().any(|(_, event)| blames(event)));
    }
}

fn blames(event: &Event) -> bool {
    matches!(event, Event::Warning(text) if !text.starts_with("starting with"))
}

fn fleet(step_times: Vec<f64>, pairs: u32, steps: u64) -> Scenario {
    let mut scenario = Scenario::healthy(step_times, pairs, steps).for_reward();
    scenario.update_share = 0.001;
    scenario.rollout_costs.poll = 0.5;
    scenario
}

#[test]
fn a_time_budget_is_spent_on_steps_alone_whatever_becomes_of_their_speed() {
    for (fault, factor) in [(Fault::Slow(0, 3.0), 3.0), (Fault::Slow(0, 0.3), 1.0), (Fault::Kill(0), 1.0)] {
        let mut scenario = fleet(vec![0.25], 200, 7).with_time_budget(30.0);
        scenario.plan.options.eval_every = NonZeroU64::new(1);
        scenario.restore_time = 20.0;
        let mut simulation = Simulation::healthy(scenario);
        simulation.run_to_step(40);
        simulation.inject(fault);
        simulation.finish();
        let seconds = simulation.disk.summary.unwrap().seconds;
        assert!((seconds - 30.0).abs() < 0.25 * factor, "{fault:?}: {seconds}");
        assert!(simulation.now > 50.0 && simulation.disk.entries.len() > 60, "{fault:?}");
    }
}

#[test]
fn a_worker_that_slows_down_hands_over_the_pairs_that_it_has_not_started() {
    let mut simulation = Simulation::healthy(fleet(vec![240.0; 4], 400, 6));
    simulation.stall_limit = 600.0;
    simulation.run_to_step(2);
    let usual = simulation.longest_step(1);
    simulation.inject(Fault::Slow(0, 2.5));
    simulation.finish();
    // Left alone, its shard would take 2.5 times as long. With all four busy to the end, the step takes 4 / 3.4.
    assert!(simulation.longest_step(2) < 1.3 * usual, "{} against {usual}", simulation.longest_step(2));
    assert!(simulation.shortened_jobs > 0 && simulation.cancelled_jobs == 0);
}

#[test]
fn a_shard_that_another_worker_has_answered_is_cancelled_and_its_worker_gets_less() {
    let mut scenario = fleet(vec![60.0; 3], 90, 12);
    scenario.rollout_costs.slots = 90;
    let mut simulation = Simulation::healthy(scenario);
    simulation.stall_limit = 600.0;
    simulation.run_to_step(2);
    let usual = simulation.longest_step(1);
    simulation.inject(Fault::Slow(0, 50.0));
    simulation.finish();
    assert!(simulation.cancelled_jobs > 0 && simulation.sessions.len() == 3);
    assert!(simulation.longest_step(8) < 2.0 * usual, "{} against {usual}", simulation.longest_step(8));
}

#[test]
fn a_reward_far_slower_than_the_trial_gets_no_worker_dropped_and_its_progress_shows() {
    let mut scenario = fleet(vec![0.2; 2], 8, 3);
    scenario.rollout_costs.reward = 200.0;
    let mut simulation = Simulation::healthy(scenario);
    simulation.stall_limit = 3000.0;
    simulation.finish();
    assert_eq!(simulation.sessions.len(), 2);
    assert!(simulation.events.iter().any(|(_, event)| matches!(event, Event::Progress { step: 1, .. })));
}

#[test]
fn held_out_prompts_are_scored_between_the_ends_only_where_that_is_cheap() {
    let scorings = |pairs| {
        let mut scenario = fleet(vec![1.0], pairs, 40);
        scenario.plan.options.eval_every = None;
        let mut simulation = Simulation::healthy(scenario);
        simulation.finish();
        assert!(simulation.disk.entries[0].base_score.is_some());
        simulation.disk.scored_steps
    };
    assert_eq!(scorings(100), [4, 8, 12, 16, 20, 24, 28, 32, 36, 40]);
    assert!(scorings(1).len() <= 4, "{:?}", scorings(1));
}
