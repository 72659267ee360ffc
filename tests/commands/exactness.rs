//! The weights depend on the settings and the corpus, and on nothing else.

use crate::harness::{BROOD, Process, QUICK, Sandbox, wait_until};

#[test]
fn any_number_of_worker_processes_gives_the_same_weights() {
    let sandbox = Sandbox::new();
    let expected = sandbox.train("local", "--steps 20");
    assert_ne!(sandbox.train("other", "--steps 20 --seed 1"), expected);
    for count in 1..=3 {
        let out = format!("fleet-{count}");
        let coordinator = sandbox.start(&format!("coordinator {QUICK} --steps 20 --out {out} --workers {count}"));
        let worker = |threads| sandbox.start(&format!("worker --coordinator {out}/address --threads {threads}"));
        for worker in (1..=count).map(worker).collect::<Vec<_>>() {
            worker.wait().exits(0);
        }
        coordinator.wait().exits(0);
        assert_eq!(sandbox.weights_hash(&out), expected);
        assert!(sandbox.metrics(&out).iter().any(|line| line["workers"] == count), "all {count} computed pairs");
    }
}

#[test]
fn threads_local_workers_and_intervals_do_not_reach_the_weights() {
    let sandbox = Sandbox::new();
    for rule in ["accumulate", "threshold"] {
        let expected = sandbox.train(rule, &format!("--steps 12 --rule {rule} --threads 1"));
        let others = ["--threads 5", "--workers 2 --eval-every 1 --keep-every 5", "--workers 3 --update allreduce"];
        for (number, flags) in others.iter().enumerate() {
            assert_eq!(
                sandbox.train(&format!("{rule}{number}"), &format!("--steps 12 --rule {rule} {flags}")),
                expected
            );
        }
    }
    assert_ne!(sandbox.weights_hash("accumulate"), sandbox.weights_hash("threshold"));
}

#[test]
fn links_named_coordinator_and_worker_act_as_those_commands() {
    let sandbox = Sandbox::new();
    let start = |name: &str, arguments: &str| {
        std::os::unix::fs::symlink(BROOD, sandbox.path(name)).unwrap();
        let mut command = sandbox.command_as(&sandbox.path(name), arguments);
        command.envs([("BROOD_PORT", "tcp://brood:7447"), ("BROOD_COORDINATOR_SERVICE_HOST", "brood")]);
        Process::start(command.env("BROOD_TOKEN", "this-tests-secret"))
    };
    let worker = start("worker", "--coordinator run/address");
    let coordinator = start("coordinator", &format!("{QUICK} --steps 5 --out run")).wait();
    assert!(!coordinator.exits(0).stderr.contains("BROOD_") && !coordinator.stderr.contains("tests-secret"));
    worker.wait().exits(0);
    assert_eq!(sandbox.weights_hash("run"), sandbox.train("local", "--steps 5"));
}

const STEPS: u64 = 300;

/// Interrupts a run as it starts and then every so many steps, and checks where it ends. A slow test may miss a moment,
/// so it asks only that some of the interruptions land.
fn interrupt_and_resume(signals: &[(&str, i32)]) {
    let sandbox = Sandbox::new();
    let flags = format!("--steps {STEPS} --snapshot-every 0.02");
    let mut landed = 0;
    for (moment, &(signal, status)) in [0, 1, 30, 80, 150, 220, STEPS].into_iter().zip(signals.iter().cycle()) {
        let mut run = sandbox.start(&format!("train {QUICK} --out run {flags} --workers {}", 1 + moment % 3));
        wait_until("the moment", || {
            (sandbox.path("run").exists() && sandbox.steps("run") >= moment) || run.has_ended()
        });
        run.signal(signal);
        let ended = run.wait();
        if ended.status != 0 && !sandbox.path("run/summary.json").exists() {
            ended.exits(status);
            landed += 1;
        }
    }
    assert!(landed >= 2, "only {landed} interruptions landed");
    assert_eq!(sandbox.train("run", &flags), sandbox.train("undisturbed", &format!("--steps {STEPS}")));
    let losses = |out| {
        sandbox
            .metrics(out)
            .iter()
            .map(|line| format!("{} {}", line["step"], line["train_bits_per_byte"]))
            .collect::<Vec<_>>()
    };
    assert_eq!(losses("run"), losses("undisturbed"));
}

#[test]
fn a_run_that_is_killed_again_and_again_ends_on_the_same_weights() {
    interrupt_and_resume(&[("KILL", -9)]);
}

#[test]
fn a_run_that_is_stopped_again_and_again_ends_on_the_same_weights() {
    interrupt_and_resume(&[("INT", 130), ("TERM", 143)]);
}

#[test]
fn recipe_2_stores_its_prior_and_gives_the_same_weights_on_any_workers() {
    let sandbox = Sandbox::new();
    let expected = sandbox.train("one", "--steps 12");
    assert_eq!(sandbox.train("three", "--steps 12 --recipe 2 --workers 3 --update allreduce"), expected);
    assert_ne!(sandbox.train("plain", "--steps 12 --recipe 1"), expected);
    let has_prior = |out| std::fs::read_to_string(sandbox.path(out).join("run.json")).unwrap().contains("\"prior\"");
    assert_eq!(["one", "plain"].map(has_prior), [true, false]);
}
