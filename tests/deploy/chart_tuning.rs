//! The Helm chart of a tuning run.

use std::fs;

use serde_json::json;

use crate::harness::{Process, wait_until};
use crate::release::{Release, has_helm, template};
use crate::task::{self, CALM, STEPS};

#[test]
fn the_rendered_pods_survive_eviction_and_end_with_the_exported_model() {
    if !has_helm() {
        return;
    }
    const RUN: &str = "brood-run/it's $(HOME)";
    let sandbox = task::sandbox();
    fs::create_dir(sandbox.path("books")).unwrap();
    for name in ["base", "train.jsonl", "valid.jsonl", "rewards.py"] {
        std::os::unix::fs::symlink(sandbox.path(name), sandbox.path("books").join(name)).unwrap();
    }
    let flags = "--model /data/base --data /data/train.jsonl --valid /data/valid.jsonl --max-tokens 6 --eval-every 99";
    let steps = STEPS.to_string();
    let run: Vec<&str> = flags.split(' ').chain(["--steps", &steps, "--out", "it's $(HOME)"]).collect();
    let on_the_cpu = json!({"PATH": std::env::var("PATH").unwrap(), "BROOD_DEVICE": "cpu", "BROOD_THREADS": 1});
    let values = json!({
        "run": run,
        "tune": {"rewards": ["/data/rewards.py:gated"]},
        "corpus": {"shared": true},
        "coordinator": {"env": on_the_cpu},
        "workers": {"count": 2, "env": on_the_cpu},
    });
    let release = Release::render("brood", values);
    assert_eq!(release.pod("export")["initContainers"], release.pod("workers")["containers"]);

    sandbox.hold_at(4);
    let start_coordinator =
        |pod, listen| Process::start(&mut release.command(&sandbox, "coordinator", pod, listen, ""));
    let mut coordinator = start_coordinator("first", "127.0.0.1:0");
    wait_until("the address", || coordinator.has_ended() || sandbox.path(RUN).join("address").exists());
    let address = sandbox.read(&format!("{RUN}/address")).trim().to_owned();
    let start = |role, pod| Process::start(&mut release.command(&sandbox, role, pod, "", &address));
    let (mut evicted, exporter) = (start("workers", "a"), start("workers", "exporter"));
    wait_until("the gate", || sandbox.steps(RUN) == 4);
    for pod in [&mut evicted, &mut coordinator] {
        pod.signal("TERM");
    }
    for pod in [evicted, coordinator] {
        pod.wait().exits(143);
    }

    sandbox.open_gate();
    let _coordinator = start_coordinator("second", &address);
    for worker in [start("workers", "b"), exporter] {
        worker.wait().exits(0);
    }
    start("export", "exporter").wait().exits(0);
    fs::rename(sandbox.path(RUN).join("model"), sandbox.path("exported")).unwrap();
    assert_eq!(sandbox.hash_of("exported"), *CALM);
}

#[test]
fn the_exporting_pod_is_one_of_the_workers_and_shares_the_runs_volume() {
    if !has_helm() {
        return;
    }
    for (count, export, pods, access) in
        [(8, true, json!([7, 1]), "Many"), (0, true, json!([0, 0]), "Many"), (8, false, json!([8, null]), "Once")]
    {
        let tune = json!({"rewards": ["a:f", "b:g"], "python": "py", "export": export});
        let decode = json!({"count": 1, "models": ["m"]});
        let release = Release::render("brood", json!({"tune": tune, "workers": {"count": count}, "decode": decode}));
        assert_eq!(json!(["workers", "export"].map(|role| Some(&release.role(role)?["spec"]["parallelism"]))), pods);
        let claim = release.of_kind("PersistentVolumeClaim").unwrap();
        assert_eq!(claim["spec"]["accessModes"], json!([format!("ReadWrite{access}")]));
        let has_rewards = |role| release.words(role).join(" ").contains("--reward=a:f --reward=b:g --python=py");
        assert_eq!(["coordinator", "workers", "decode"].map(has_rewards), [true, true, false]);
    }
}

#[test]
fn a_reward_that_workers_would_lack_is_refused() {
    if !has_helm() {
        return;
    }
    template("brood", "run: [--reward, 'a:f']").exits(1).says("tune.rewards");
    template("brood", "tune: {rewards: ['/data/a.py:f']}").exits(1).says("set corpus.shared");
}
