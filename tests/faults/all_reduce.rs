//! `--update allreduce`, over CPU ranks behind the interface that NCCL has.

use crate::faulty_worker::{DeviceFault, FaultyWorker};
use crate::fleet::Fleet;
use crate::harness::{Process, wait_until};

/// A coordinator, and three ranks that have all-reduced some steps.
fn reducing(fleet: &Fleet, flags: &str) -> (Process, [FaultyWorker; 3]) {
    let mut coordinator = fleet.coordinator(&format!("--workers 3 --update allreduce {flags}"));
    let ranks = ["a", "b", "c"].map(|name| FaultyWorker::start(fleet, name, DeviceFault::None));
    coordinator.wait_for_log("all-reduce over 3 ranks");
    fleet.wait_for_steps(5);
    assert_eq!(fleet.status().update, "allreduce");
    (coordinator, ranks)
}

#[test]
fn a_lost_rank_costs_the_group_and_the_rest_form_another() {
    let fleet = Fleet::new();
    let (mut coordinator, [a, b, c]) = reducing(&fleet, "");
    drop(b);
    coordinator.wait_for_log("every worker sums all the votes for now");
    wait_until("a new group", || {
        coordinator.log().split("for now").nth(1).unwrap().contains("all-reduce over 2 ranks")
    });
    fleet.finish(coordinator, []);
    [a, c].into_iter().for_each(FaultyWorker::finishes);
}

#[test]
fn the_watchdog_frees_the_ranks_that_wait_for_a_frozen_one() {
    let fleet = Fleet::new();
    let (mut coordinator, [a, b, c]) = reducing(&fleet, "--worker-timeout 2");
    b.set(DeviceFault::HangsInUpdate);
    coordinator.wait_for_log("no all-reduce (a rank is overdue)");
    fleet.finish(coordinator, []);
    [a, c].into_iter().for_each(FaultyWorker::finishes);
}

#[test]
fn a_rank_with_wrong_votes_is_dropped_and_the_others_restore() {
    let fleet = Fleet::new();
    let (mut coordinator, [a, bad, c]) = reducing(&fleet, "--audit 1");
    bad.set(DeviceFault::WrongVotes);
    coordinator.wait_for_log("b left: dropped, because it got the votes of pairs");
    fleet.finish(coordinator, []);
    [a, c].into_iter().for_each(FaultyWorker::finishes);
}

#[test]
fn workers_that_cannot_form_a_group_go_on_by_the_default() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator("--workers 2 --update allreduce");
    let workers = ["a", "b"].map(|name| fleet.worker(name));
    coordinator.wait_for_log("only with CPU workers of its own process");
    assert_eq!(fleet.status().update, "broadcast");
    fleet.finish(coordinator, workers);
}
