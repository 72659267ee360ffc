//! `brood tune` on one machine, from its start to its model.

use serde_json::{Value, json};

use crate::harness::wait_until;
use crate::task::{CALM, STEPS, TASK, sandbox};

#[test]
fn the_reward_rises_and_the_exported_model_gets_it() {
    let sandbox = sandbox();
    let hash = sandbox.tune("run", "--steps 30 --population 128 --rate 0.1 --noise-scale 2 --weight-decay 0");
    let summary = sandbox.summary("run");
    let [base, tuned] = ["base_valid_reward", "valid_reward"].map(|key| summary[key].as_f64().unwrap());
    assert!(tuned > base + 0.2, "{summary}");
    assert!((sandbox.reward_of("base") - base).abs() < 1e-9 && (sandbox.reward_of("run") - tuned).abs() < 1e-9);
    assert_eq!((&summary["steps"], &summary["rollouts"]), (&30.into(), &(30 * 128).into()));
    assert!(summary["kl_from_base"].as_f64().unwrap() > 0.0);
    assert_eq!(sandbox.export("--model run --out again"), hash);
    let weights = |folder: &str| std::fs::read(sandbox.path(folder).join("model.safetensors")).unwrap();
    assert!(weights("again") == weights("run/model"));
}

#[test]
fn workers_threads_and_waves_leave_the_hash_as_it_is() {
    let sandbox = sandbox();
    assert_eq!(sandbox.tune("three", "--workers 3"), *CALM);
    assert_eq!(sandbox.tune("threads", "--threads 3 --eval-every 1 --sample-every 0.001"), *CALM);
    assert_eq!(sandbox.tune("audited", "--workers 2 --audit 1 --kv-cache-bytes 100000"), *CALM);
    assert_ne!(sandbox.tune("seed", "--seed 1"), *CALM);
}

#[test]
fn a_killed_or_stopped_run_resumes_to_the_same_weights() {
    let sandbox = sandbox();
    let command = format!("tune {TASK} --reward rewards.py:gated --steps {STEPS} --out run");
    for (step, signal, status) in [(0, "KILL", -9), (3, "KILL", -9), (7, "TERM", 143)] {
        sandbox.hold_at(step);
        let mut run = sandbox.start(&command);
        wait_until("the gate", || sandbox.calls("").contains(&step) && sandbox.steps("run") == step);
        run.signal(signal);
        run.wait().exits(status);
    }
    sandbox.open_gate();
    sandbox.run(&command).exits(0).says("resuming after step 7");
    assert_eq!(sandbox.weights_hash("run"), *CALM);
    let steps: Vec<Value> = sandbox.metrics("run").iter().map(|line| line["step"].clone()).collect();
    assert_eq!(json!(steps), json!(Vec::from_iter(1..=STEPS)));
    sandbox.run(&command).exits(0).says("has finished");
}

#[test]
fn a_resume_with_other_settings_or_another_base_is_refused_and_changes_nothing() {
    let sandbox = sandbox();
    sandbox.stop_at(2);
    let stored = sandbox.read("run/run.json");
    let resume = |flags| sandbox.run(&format!("tune {TASK} --reward rewards.py:low --steps {STEPS} --out run {flags}"));
    resume("--population 8").exits(2).says("population was not set and is now 8");
    resume("--max-tokens 7").exits(2).says("max-tokens was 6 and is now 7");
    sandbox.export("--model run --out other");
    resume("--model other").exits(2).says("but the run's base has");
    assert_eq!(sandbox.read("run/run.json"), stored);
    // The base goes by its hash, so it may move.
    std::fs::rename(sandbox.path("base"), sandbox.path("moved")).unwrap();
    resume("--model moved --population 32").exits(0);
    assert_eq!(sandbox.weights_hash("run"), *CALM);
}

#[test]
fn the_run_folder_and_the_log_tell_how_the_run_went() {
    let sandbox = sandbox();
    let command = format!("tune {TASK} --reward rewards.py:low --steps 4 --eval-every 2 --out run --json");
    let ended = sandbox.run(&command);
    let summary = ended.says("the base scores").says("% of pairs differ").says("answers of").says("KL").json();
    assert_eq!(summary, sandbox.summary("run"));
    assert_eq!(summary["settings"]["population"], 32);
    assert!(summary["settings"]["recipe"]["noise"].as_f64().unwrap() > 0.0);
    assert_eq!(summary["base_hash"], sandbox.export("--model run --step 0 --out unchanged"));

    let metrics = sandbox.metrics("run");
    let has = |key: &str| metrics.iter().map(|line| line[key].is_number()).collect::<Vec<_>>();
    for key in ["train_reward", "rewards/low", "rollouts_per_second", "tokens_per_second", "non_zero_fitness"] {
        assert_eq!(has(key), [true; 4], "{key}");
    }
    assert_eq!([has("valid_reward"), has("kl_from_base")], [[false, true, false, true]; 2]);
    assert_eq!(metrics[0]["base_valid_reward"], summary["base_valid_reward"]);

    let rollouts = sandbox.json_lines("run/rollouts.jsonl");
    assert!(rollouts.len() >= 4 && rollouts.last().unwrap()["step"] == 4);
    for line in rollouts {
        assert!(line["prompt"][0]["content"].as_str().unwrap().starts_with("Count to"), "{line}");
        assert!(line["completion"].is_string() && line["rewards"]["low"] == line["reward"], "{line}");
    }
}

#[test]
fn a_budget_in_minutes_decides_the_steps_and_its_journal_replays() {
    let sandbox = sandbox();
    let summary = sandbox.run(&format!("tune {TASK} --reward rewards.py:low --minutes 0.01 --out run --json")).json();
    let last = sandbox.metrics("run").pop().unwrap();
    assert_eq!([&last["step"], &last["steps"]], [&summary["steps"]; 2]);
    assert_eq!(summary["weights_hash"], sandbox.export("--model run --out again"));
}

#[test]
fn a_dry_run_gives_the_plan_and_writes_nothing() {
    let sandbox = sandbox();
    let plan = sandbox.run(&format!("tune {TASK} --reward rewards.py:constant --out run --dry-run --json")).json();
    assert_eq!([&plan["prompts"], &plan["valid_prompts"], &plan["steps"]], [60, 20, 100]);
    assert_eq!(plan["prefix_tokens"], "?UCount to ".len());
    assert!(plan["trial_rewards"][0] == 1.0 && !sandbox.path("run").exists());
}

#[test]
fn the_default_decay_gives_way_to_a_large_rate() {
    let sandbox = sandbox();
    sandbox.tune("run", "--steps 1 --rate 1");
    assert_eq!(sandbox.summary("run")["settings"]["recipe"]["weight_decay"], 1.0);
}

mod cuda {
    use brood_kernels::{Device, DeviceChoice, DeviceOptions};

    use super::*;
    use crate::clients::or_skip;

    #[test]
    fn a_journal_from_a_gpu_replays_to_the_same_hash_on_a_cpu() {
        let has_gpu = Device::open(DeviceChoice::Cuda(None), &DeviceOptions::default()).is_ok();
        if !or_skip(has_gpu, "BROOD_TEST_GPU", "no GPU") {
            return;
        }
        let sandbox = sandbox();
        let hash =
            sandbox.tune("run", "--device cuda --steps 2 --population 8 --noise-scale 4 --kv-cache-bytes 200000");
        assert_ne!(sandbox.summary("run")["base_hash"], hash);
        assert_eq!(sandbox.export("--model run --out replayed --device cpu"), hash);
    }
}
