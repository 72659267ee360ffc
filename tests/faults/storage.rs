//! A full disk, a torn journal, a damaged snapshot and a deleted folder.

use std::fs;
use std::path::{Path, PathBuf};

use crate::fleet::{Fleet, RUN};
use crate::harness::{BROOD, Process, QUICK, wait_until};

/// A run that was stopped some steps after its snapshots of steps 10 and 20, or of two later tens.
fn stopped() -> Fleet {
    let fleet = Fleet::new();
    let (mut coordinator, _worker) = (fleet.coordinator("--keep-every 10 --snapshot-every 1000"), fleet.worker("a"));
    fleet.wait_for_steps(23);
    coordinator.signal("TERM");
    coordinator.wait().exits(143);
    fleet
}

fn newest(fleet: &Fleet, prefix: &str) -> PathBuf {
    let paths = fs::read_dir(fleet.sandbox.path("run")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with(prefix)).max().unwrap()
}

fn edit(path: &Path, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    edit(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_torn_journal_tail_is_computed_again() {
    let fleet = stopped();
    edit(&newest(&fleet, "journal-"), |bytes| bytes.truncate(bytes.len() - 5));
    fleet.resume().says("the journal is torn");
}

#[test]
fn a_damaged_snapshot_falls_back_to_the_older_one() {
    let fleet = stopped();
    edit(&newest(&fleet, "snapshot-"), |bytes| bytes[5000] ^= 1);
    fleet.resume().says("is damaged; using an older state");
}

/// A limit on the size of files makes writes fail part of the way, as a full disk does, and needs no privilege.
fn run_out_of_room(fleet: &Fleet, limit_kib: u32, file: &str) {
    let mut shell = fleet.sandbox.command_as(Path::new("sh"), "-c");
    shell
        .arg(format!("trap '' XFSZ; ulimit -f {}; exec \"$0\" train {RUN} --snapshot-every 1000", 2 * limit_kib))
        .arg(BROOD);
    Process::start(&mut shell)
        .wait()
        .exits(1)
        .says(&format!("cannot write run/{file}"))
        .says("the same command resumes");
    assert!(!fleet.sandbox.path("run/.draft").exists());
}

#[test]
fn a_full_disk_stops_the_run_with_a_clear_error_and_loses_nothing() {
    let fleet = stopped();
    let steps = fleet.sandbox.steps("run");
    // The model takes 29 KiB, a snapshot 113, and the whole run's metrics a little more.
    run_out_of_room(&fleet, 20, "model.safetensors");
    run_out_of_room(&fleet, 60, "snapshot-");
    assert!(fleet.sandbox.steps("run") >= steps);
    run_out_of_room(&fleet, 114, "metrics.jsonl");
    fleet.resume();
}

#[test]
fn a_run_whose_folder_is_deleted_stops_and_leaves_the_next_run_there_alone() {
    let fleet = Fleet::new();
    let sandbox = &fleet.sandbox;
    let mut old = sandbox.start(&format!("train {QUICK} --out run --steps 1e6 --keep-every 2"));
    wait_until("a step", || sandbox.steps("run") > 0);
    old.freeze();
    fs::remove_dir_all(sandbox.path("run")).unwrap();
    let hash = sandbox.train("run", "--steps 3 --seed 7");
    let files = || fs::read_dir(sandbox.path("run")).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    let before: Vec<_> = files().collect();
    old.signal("CONT");
    old.wait().exits(1).says("run or its lock was deleted, moved or replaced");
    assert!(files().eq(before));
    assert_eq!(sandbox.train("run", "--steps 3 --seed 7"), hash);
}
