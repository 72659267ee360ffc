//! A fleet whose parts fail, or do not belong to it.

use crate::fleet::Fleet;
use crate::harness::wait_until;
use crate::task::CALM;

#[test]
fn killed_frozen_late_and_slow_workers_end_on_the_calm_hash() {
    let fleet = Fleet::new("gated");
    let sandbox = &fleet.sandbox;
    let mut coordinator = fleet.coordinator("--workers 3 --worker-timeout 1.5");
    let [mut killed, mut frozen, slow] = ["killed", "frozen", "slow"].map(|name| fleet.worker(name));
    sandbox.advance_to(2);
    killed.signal("KILL");
    sandbox.advance_to(4);
    frozen.freeze();
    sandbox.advance_to(6);
    coordinator.wait_for_log("frozen left: silent");
    frozen.signal("CONT");
    let late = fleet.worker("late");
    ["frozen", "late"].into_iter().for_each(|name| fleet.wait_for_worker(name));
    sandbox.write("pace-slow", "0.02");
    assert_eq!(fleet.finish(coordinator, [frozen, slow, late]).1, *CALM);
    assert!(sandbox.calls("late").iter().min() >= Some(&6), "it replays without the reward, and then takes part");
}

#[test]
fn workers_outlive_a_killed_coordinator() {
    let fleet = Fleet::new("gated");
    let mut coordinator = fleet.coordinator("--workers 2");
    let workers = ["a", "b"].map(|name| fleet.worker(name));
    fleet.sandbox.advance_to(5);
    coordinator.signal("KILL");
    coordinator.wait();
    let coordinator = fleet.coordinator("--workers 2");
    ["a", "b"].into_iter().for_each(|name| fleet.wait_for_worker(name));
    assert_eq!(fleet.finish(coordinator, workers).1, *CALM);
}

#[test]
fn a_shard_that_another_worker_has_answered_is_cancelled() {
    let fleet = Fleet::new("gated");
    let sandbox = &fleet.sandbox;
    sandbox.write("gate-stuck", "1");
    let coordinator = fleet.coordinator("--workers 2 --worker-timeout 1000");
    let workers = ["stuck", "other"].map(|name| fleet.worker(name));
    sandbox.advance_to(4);
    // Its reward has answered nothing since step 1, so it is at this step only if it has dropped those jobs.
    wait_until("a later shard", || sandbox.calls("stuck").iter().any(|&step| step > 1));
    let (log, hash) = fleet.finish(coordinator, workers);
    assert!(hash == *CALM && !log.contains("stuck left"), "{log}");
}

#[test]
fn a_random_reward_runs_to_the_end_with_equal_replicas_and_nobody_is_blamed() {
    let fleet = Fleet::new("noisy");
    // Its shards are always late, so others answer them too.
    fleet.sandbox.write("pace-slow", "0.03");
    let coordinator = fleet.coordinator("--workers 3 --worker-timeout 1000");
    let workers = ["a", "b", "slow"].map(|name| fleet.worker(name));
    let (log, hash) = fleet.finish(coordinator, workers);
    assert!(hash != *CALM && !log.contains(" left:") && !log.contains("restore"), "{log}");
}

#[test]
fn a_worker_with_another_base_or_reward_or_none_is_refused_by_name() {
    let fleet = Fleet::new("gated");
    let sandbox = &fleet.sandbox;
    let (mut coordinator, worker) = (fleet.coordinator(""), fleet.worker("a"));
    sandbox.advance_to(2);
    sandbox.export("--model run --out other");
    sandbox.write("edited/rewards.py", sandbox.read("rewards.py") + "# edited\n");
    for (name, flags, complaint) in [
        ("other-base", "--reward rewards.py:gated --model other", "but the run's base has"),
        ("other-function", "--reward rewards.py:low", "this worker's reward is low"),
        ("other-file", "--reward edited/rewards.py:gated", "give both the same --reward"),
        ("no-reward", "", "--reward"),
    ] {
        sandbox.run(&format!("worker --coordinator run/address --name {name} {flags}")).exits(2).says(complaint);
        coordinator.wait_for_log(&format!("{name} left"));
    }
    assert_eq!(fleet.finish(coordinator, [worker]).1, *CALM);
}

#[test]
fn within_a_long_step_progress_shows_and_a_signal_stops_the_run() {
    let fleet = Fleet::new("gated");
    let (mut coordinator, mut worker) = (fleet.coordinator("--log-format json"), fleet.worker("a"));
    fleet.sandbox.advance_to(1);
    fleet.wait_for_status("progress", |status| status.round.is_some_and(|it| (it.finished, it.rollouts) == (32, 32)));
    coordinator.wait_for_log("in step 2: 32 of 32 answers");
    fleet.sandbox.run("status --server run/address").exits(0).stdout.find("in step 2: 32 of 32").unwrap();
    coordinator.signal("TERM");
    coordinator.wait().exits(143).says("stopped and saved after step 1");
    worker.wait_for_log("has no coordinator");
}
