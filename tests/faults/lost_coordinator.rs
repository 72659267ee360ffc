//! A coordinator that dies, moves, comes late or has a rival.

use std::fs;

use crate::fleet::{Fleet, RUN};
use crate::proxy::Proxy;

#[test]
fn workers_outlive_a_coordinator_that_restarts_on_the_same_address() {
    let fleet = Fleet::new();
    let mut coordinator = fleet.coordinator("--workers 2");
    let workers = ["a", "b"].map(|name| fleet.worker(name));
    let address = fleet.address();
    for _ in 0..2 {
        fleet.wait_for_steps(8);
        coordinator.signal("KILL");
        coordinator.wait();
        coordinator = fleet.coordinator(&format!("--workers 2 --listen {address}"));
    }
    fleet.wait_for_steps(2);
    ["a", "b"].into_iter().for_each(|name| fleet.wait_for_worker(name, |_| true));
    fleet.finish(coordinator, workers);
}

#[test]
fn workers_ahead_of_the_journal_follow_the_address_file_to_a_new_coordinator() {
    let fleet = Fleet::new();
    fleet.sandbox.write("route", &fleet.proxy.address);
    let mut coordinator = fleet.coordinator("--workers 2 --snapshot-every 1000");
    let workers = ["a", "b"].map(|name| fleet.worker_at(name, "./route"));
    fleet.wait_for_steps(30);
    coordinator.signal("KILL");
    coordinator.wait();
    let journal = fs::read(fleet.sandbox.path("run/journal-00000000")).unwrap();
    fleet.sandbox.write("run/journal-00000000", &journal[..journal.len() / 3]);
    fs::remove_file(fleet.sandbox.path("run/address")).unwrap();

    let moved = Fleet { proxy: Proxy::new(fleet.sandbox.path("run/address")), sandbox: fleet.sandbox };
    drop(fleet.proxy);
    let coordinator = moved.coordinator("--workers 2");
    moved.address();
    moved.sandbox.write("route", &moved.proxy.address);
    ["a", "b"].into_iter().for_each(|name| moved.wait_for_worker(name, |worker| worker.pairs > 0));
    moved.finish(coordinator, workers);
}

#[test]
fn a_worker_waits_for_a_late_coordinator_and_leaves_a_finished_run_at_once() {
    let fleet = Fleet::new();
    let mut early = fleet.worker_at("early", "run/address");
    early.wait_for_log("keeps trying for 600 s");
    fleet.finish(fleet.coordinator(""), [early]);
    fleet.worker_at("late", "run/address").wait().exits(0);
}

#[test]
fn a_worker_gives_up_after_the_stated_time() {
    let ended = Fleet::new().sandbox.run("worker --coordinator run/address --connect-timeout 0.3");
    ended.exits(1).says("gave up on the coordinator at run/address after 0.3 s");
}

#[test]
fn a_second_coordinator_on_the_folder_is_refused() {
    let fleet = Fleet::new();
    let (coordinator, address) = (fleet.coordinator(""), fleet.address());
    fleet.sandbox.run(&format!("coordinator {RUN}")).exits(2).says("another coordinator is using run");
    assert_eq!(fleet.address(), address);
    fleet.finish(coordinator, [fleet.worker("a")]);
}
