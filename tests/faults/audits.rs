//! Workers with wrong weights or wrong advantages.

use crate::faulty_worker::{DeviceFault, FaultyWorker};
use crate::fleet::Fleet;
use crate::harness::wait_until;

#[test]
fn digests_catch_wrong_weights_without_any_audit() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator("--workers 3 --snapshot-every 1000");
    let workers = ["a", "b"].map(|name| fleet.worker(name));
    let bad = FaultyWorker::start(&fleet, "bad", DeviceFault::None);
    fleet.wait_for_steps(5);
    bad.set(DeviceFault::FlipsOneBit);
    // On a loaded machine it can be a step's only witness, and then the run goes back to that step.
    wait_until("the wrong weights to be found", || {
        ["bad has wrong weights", "contradicts"].iter().any(|it| coordinator.log().contains(it))
    });
    fleet.wait_for_steps(5);
    fleet.wait_for_worker("bad", |worker| worker.health == "healthy");
    bad.set(DeviceFault::FlipsBits);
    coordinator.wait_for_log("bad left: dropped, because its weights were wrong again");
    assert!(bad.error().contains("weights were wrong"));
    fleet.finish(coordinator, workers);
}

#[test]
fn a_third_result_decides_and_the_bad_worker_is_dropped() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator("--workers 3 --audit 1");
    let workers = ["a", "b"].map(|name| fleet.worker(name));
    let bad = FaultyWorker::start(&fleet, "bad", DeviceFault::None);
    fleet.wait_for_steps(5);
    bad.set(DeviceFault::WrongAdvantages);
    coordinator.wait_for_log("bad left: dropped, because it got the advantages of pairs");
    assert!(bad.error().contains("as two other workers agree"));
    fleet.finish(coordinator, workers);
}

#[test]
fn a_sampled_audit_finds_a_worker_that_is_always_wrong() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator("--workers 3 --audit 0.2");
    let _workers = ["a", "b"].map(|name| fleet.worker(name));
    let _bad = FaultyWorker::start(&fleet, "bad", DeviceFault::WrongAdvantages);
    coordinator.wait_for_log("bad left: dropped, because it got the advantages of pairs");
}

#[test]
fn without_a_majority_the_run_stops_and_names_both_and_nothing_wrong_is_saved() {
    let fleet = Fleet::new();
    let (coordinator, good) = (fleet.coordinator("--workers 2 --audit 1"), fleet.worker("good"));
    let bad = FaultyWorker::start(&fleet, "bad", DeviceFault::None);
    fleet.wait_for_steps(5);
    bad.set(DeviceFault::WrongAdvantages);
    let ended = coordinator.wait();
    ended.exits(1).says("they restore and try once more");
    let last = ended.stderr.lines().last().unwrap();
    assert!(["good", "bad", "also after restoring"].iter().all(|words| last.contains(words)), "{last}");
    good.wait().exits(1).says("the run has stopped");
    fleet.resume();
}
