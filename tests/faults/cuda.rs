//! A node of several GPUs, with an NCCL that is slow or faulty. They are emulated, so these tests need
//! `kernels/emulator/run`.

use std::io::Write;
use std::sync::LazyLock;

use crate::harness::{Process, Sandbox, wait_until};

/// An emulated launch takes milliseconds, so the run is as small as one can be.
const RUN: &str = "--data text.txt --valid valid.txt --hidden 32 --layers 1 --population 32 --seq-len 2 --out run";

/// The hash of three steps on one GPU. That run also has the kernels compiled once, and not by every worker.
static EXPECTED: LazyLock<String> = LazyLock::new(|| {
    let [cpu, gpu] = ["cpu", "cuda"].map(|device| {
        let summary = start(&sandbox(), &format!("train {RUN} --steps 3 --device {device} --json"), "").wait().json();
        summary["weights_hash"].as_str().unwrap().to_owned()
    });
    assert_eq!(cpu, gpu);
    gpu
});

fn is_emulated() -> bool {
    let is_emulated = std::env::var_os("EMULATED_GPUS").is_some();
    if is_emulated {
        LazyLock::force(&EXPECTED);
    } else {
        // The test harness would capture `eprintln!`, and hide the skip.
        let mut stderr = std::io::stderr();
        let test = std::thread::current();
        writeln!(stderr, "SKIPPED {}: it needs kernels/emulator/run", test.name().unwrap()).unwrap();
    }
    is_emulated
}

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("valid.txt", "the egg");
    sandbox
}

/// `emulation` has the emulator's variables without their prefix, such as `GPUS=8 NCCL_INIT_MS=100`.
fn start(sandbox: &Sandbox, arguments: &str, emulation: &str) -> Process {
    let mut command = sandbox.command(arguments);
    for (name, value) in emulation.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
        command.env(format!("EMULATED_{name}"), value);
    }
    Process::start(command.env("BROOD_DEVICE", "auto").env("BROOD_WORKER_TIMEOUT", "600"))
}

#[test]
fn eight_gpus_of_one_worker_process_wait_for_a_slow_nccl_and_end_on_the_hash_of_one() {
    if !is_emulated() {
        return;
    }
    let sandbox = sandbox();
    let coordinator = start(&sandbox, &format!("coordinator {RUN} --steps 3 --workers 8 --update allreduce"), "");
    // Joining alone is too quick to be told of, so the first all-reduce must count as a part of it.
    let slow = "GPUS=8 NCCL_INIT_MS=200 NCCL_CONNECT_MS=2200";
    start(&sandbox, "worker --coordinator run/address --gpus 8 --name node", slow).wait().exits(0);
    let ended = coordinator.wait();
    ended.exits(0).says("for 8 ranks to connect").says("all-reduce over 8 ranks");
    assert!(!ended.stderr.contains("no all-reduce"), "{}", ended.stderr);
    assert_eq!(sandbox.weights_hash("run"), *EXPECTED);
    let workers = sandbox.summary("run")["workers"].to_string();
    assert!(workers.contains("node-7") && workers.contains("cuda:7"), "{workers}");
}

#[test]
fn a_failure_of_nccl_is_told_in_its_own_words_and_costs_only_the_group() {
    if !is_emulated() {
        return;
    }
    for (emulation, cause) in [
        ("GPUS=1", "NCCL 2.22.3 failed: invalid usage; its last error is: two ranks are on one GPU"),
        ("GPUS=2 NCCL_VERSION=21210", "found only NCCL 2.12.10, and needs 2.14.0 or later"),
    ] {
        let sandbox = sandbox();
        let train = format!("train {RUN} --steps 3 --workers 2 --update allreduce");
        start(&sandbox, &train, emulation).wait().exits(0).says(cause);
        assert_eq!(sandbox.weights_hash("run"), *EXPECTED);
    }
}

#[test]
fn a_worker_whose_abort_hangs_exits_and_the_run_goes_on() {
    if !is_emulated() {
        return;
    }
    let sandbox = sandbox();
    let mut coordinator = start(&sandbox, &format!("coordinator {RUN} --steps 1e6 --workers 2 --update allreduce"), "");
    let stuck = start(&sandbox, "worker --coordinator run/address --gpus 2", "GPUS=2 NCCL_ABORT_HANGS=1");
    coordinator.wait_for_log("all-reduce over 2 ranks");
    // A third worker makes a new group necessary.
    let _third = start(&sandbox, "worker --coordinator run/address --device cpu --threads 1", "");
    stuck.wait().exits(1).says("NCCL has not let go of cuda:");
    coordinator.wait_for_log("NCCL has not let go of cuda:");
    let steps = sandbox.steps("run");
    wait_until("more steps", || sandbox.steps("run") > steps + 2);
}

#[test]
fn gpus_that_are_not_there_or_not_wanted_are_refused() {
    if !is_emulated() {
        return;
    }
    let sandbox = sandbox();
    for (flags, cause) in [
        ("--gpus 3", "there is no GPU cuda:2"),
        ("--gpus 2 --device cpu", "both choose devices"),
        ("--gpus 2 --model text.txt", "start a decode worker for each GPU"),
    ] {
        start(&sandbox, &format!("worker --coordinator run/address {flags}"), "GPUS=2").wait().exits(2).says(cause);
    }
}
