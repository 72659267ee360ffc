//! Workers that die, freeze, lag, come late or never come.

use std::time::Duration;

use crate::faulty_worker::{DeviceFault, FaultyWorker};
use crate::fleet::Fleet;
use crate::proxy::Proxy;

/// So long that only a closed connection or an overdue shard can explain progress.
const NO_TIMEOUT: &str = "--worker-timeout 1000";

#[test]
fn a_killed_worker_is_replaced_and_with_none_left_the_coordinator_waits() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator(&format!("--workers 2 {NO_TIMEOUT}"));
    let [mut first, mut second] = ["first", "second"].map(|name| fleet.worker(name));
    fleet.wait_for_steps(5);
    first.signal("KILL");
    coordinator.wait_for_log("first left: its connection closed");
    fleet.wait_for_steps(5);
    second.signal("KILL");
    coordinator.wait_for_log("waiting for workers: 0 of 1");
    assert_eq!(fleet.status().phase, "waiting");
    fleet.finish(coordinator, [fleet.worker("third")]);
}

#[test]
fn a_frozen_worker_is_dropped_and_comes_back() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator("--workers 2 --worker-timeout 1.5");
    let [mut frozen, other] = ["frozen", "other"].map(|name| fleet.worker(name));
    fleet.wait_for_steps(5);
    frozen.signal("STOP");
    fleet.wait_for_steps(5);
    coordinator.wait_for_log("frozen left: silent for 1.5 s");
    frozen.signal("CONT");
    fleet.wait_for_worker("frozen", |worker| worker.pairs > 0);
    fleet.finish(coordinator, [frozen, other]);
}

#[test]
fn a_worker_cut_off_without_a_reset_is_dropped_and_comes_back() {
    let fleet = Fleet::new();
    let link = Proxy::new(fleet.sandbox.path("run/address"));
    let mut coordinator = fleet.coordinator("--workers 2 --worker-timeout 1.5");
    let workers = [fleet.worker_at("far", &link.address), fleet.worker("near")];
    fleet.wait_for_steps(5);
    link.set_cut(true);
    fleet.wait_for_steps(5);
    coordinator.wait_for_log("far left: silent for 1.5 s");
    link.set_cut(false);
    link.speed_up();
    fleet.wait_for_worker("far", |worker| worker.pairs > 0);
    fleet.finish(coordinator, workers);
}

#[test]
fn an_overdue_shard_goes_to_another_worker_whatever_the_heartbeats_say() {
    let fleet = Fleet::new();
    let (coordinator, other) = (fleet.coordinator(&format!("--workers 2 {NO_TIMEOUT}")), fleet.worker("other"));
    let hung = FaultyWorker::start(&fleet, "hung", DeviceFault::None);
    fleet.wait_for_steps(5);
    hung.set(DeviceFault::Hangs);
    fleet.wait_for_worker("hung", |worker| worker.health == "overdue");
    let ended = fleet.finish(coordinator, [other]);
    assert!(!ended.stderr.contains("hung left"), "{}", ended.stderr);
    hung.set(DeviceFault::None);
    hung.finishes();
}

#[test]
fn a_compile_or_a_shard_that_outlasts_the_timeout_is_not_taken_for_a_hang() {
    let fleet = Fleet::new();
    let coordinator = fleet.coordinator("--worker-timeout 3");
    let only = FaultyWorker::start(&fleet, "only", DeviceFault::Compiles);
    fleet.wait_for_worker("only", |worker| worker.health == "preparing");
    std::thread::sleep(Duration::from_secs(4));
    only.set(DeviceFault::None);
    fleet.wait_for_steps(5);
    only.set(DeviceFault::Hangs);
    std::thread::sleep(Duration::from_secs(4));
    only.set(DeviceFault::None);
    let ended = fleet.finish(coordinator, []);
    assert!(!ended.stderr.contains("only left"), "{}", ended.stderr);
    only.finishes();
}

#[test]
fn a_worker_ten_times_slower_gets_a_share_to_match() {
    let (fleet, pair_time) = (Fleet::new(), Duration::from_millis(1));
    let coordinator = fleet.coordinator("--workers 2");
    let [slow, fast] =
        ["slow", "fast"].map(|name| FaultyWorker::start(&fleet, name, DeviceFault::TakesPerPair(pair_time)));
    fleet.wait_for_worker("slow", |worker| (0.4..0.6).contains(&worker.share));
    slow.set(DeviceFault::TakesPerPair(10 * pair_time));
    fleet.wait_for_steps(15);
    fleet.wait_for_worker("slow", |worker| (0.03..0.15).contains(&worker.share));
    [&slow, &fast].into_iter().for_each(|worker| worker.set(DeviceFault::None));
    fleet.finish(coordinator, []);
    [slow, fast].into_iter().for_each(FaultyWorker::finishes);
}

#[test]
fn a_worker_that_cannot_keep_up_with_the_updates_is_shown_as_too_slow() {
    let fleet = Fleet::new();
    let (coordinator, other) = (fleet.coordinator("--workers 2"), fleet.worker("other"));
    let slow = FaultyWorker::start(&fleet, "slow", DeviceFault::TakesPerUpdate(Duration::from_millis(150)));
    fleet.wait_for_worker("slow", |worker| worker.health == "too slow" && worker.share == 0.0);
    fleet.finish(coordinator, [other]).says("slow is too slow");
    slow.finishes();
}

#[test]
fn after_the_start_timeout_a_run_starts_with_those_who_came_and_others_join_it() {
    let fleet = Fleet::new();
    let (coordinator, early) = (fleet.coordinator("--workers 3 --start-timeout 0.3"), fleet.worker("early"));
    fleet.wait_for_steps(30);
    let late = fleet.worker("late");
    fleet.wait_for_worker("late", |worker| worker.pairs > 0);
    fleet.finish(coordinator, [early, late]).says("starting with 1 of 3 workers");
}

#[test]
fn devices_with_different_granules_share_a_run() {
    let fleet = Fleet::new();
    let coordinator = fleet.coordinator("--workers 2");
    let workers = [("narrow", 5), ("wide", 48)]
        .map(|(name, pairs)| FaultyWorker::start(&fleet, name, DeviceFault::Granule(pairs)));
    ["narrow", "wide"].into_iter().for_each(|name| fleet.wait_for_worker(name, |worker| worker.pairs > 0));
    fleet.finish(coordinator, []);
    workers.into_iter().for_each(FaultyWorker::finishes);
}
