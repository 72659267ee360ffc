//! What the dashboard and Prometheus show of a tuning run.

use std::fs::File;
use std::time::SystemTime;

use serde_json::{Value, json};

use crate::browser::{has_browser, play};
use crate::harness::wait_until;
use crate::server::Server;
use crate::task::{STEPS, TASK, sandbox};

#[test]
fn a_finished_run_shows_its_base_each_reward_and_its_divergence() {
    let sandbox = sandbox();
    sandbox.tune("run", "--reward rewards.py:constant --eval-every 4");
    let server = Server::start(&mut sandbox.command("dashboard run"));
    let (summary, metrics) = (sandbox.summary("run"), sandbox.metrics("run"));
    assert_eq!(server.runs()[0]["tuning"]["base_valid"], summary["base_valid_reward"]);
    let series = server.json("/dashboard/runs/0/tuning");
    for key in ["rewards/low", "rewards/constant", "non_zero_fitness", "completion_tokens"] {
        assert_eq!(series[key]["mean"], metrics.iter().map(|line| line[key].clone()).collect::<Value>(), "{key}");
    }
    assert_eq!(series["kl_from_base"]["step"], json!([4, 8, 12]));
    if has_browser() {
        let shown = |key: &str| format!("{:.4}", summary[key].as_f64().unwrap());
        play("tuned", &server, &[&shown("base_valid_reward"), &shown("valid_reward"), &shown("kl_from_base")]);
    }
}

#[test]
fn a_long_step_shows_its_progress_and_is_not_taken_for_a_stopped_run() {
    let sandbox = sandbox();
    sandbox.hold_at(2);
    let run = Server::start(
        &mut sandbox.command(&format!("tune {TASK} --reward rewards.py:gated --steps {STEPS} --out run")),
    );
    sandbox.advance_to(2);
    wait_until("progress", || {
        let round = &run.json("/dashboard/state")["fleet"]["round"];
        round["finished"] == 32 && round["rollouts"] == 32 && round["tokens"].as_u64() > Some(32)
    });
    let (_, page) = run.fetch("/metrics", &[]);
    for name in ["run_train_reward", "run_valid_reward", "run_rollouts_per_second", "run_remaining_seconds"] {
        assert!(page.contains(&format!("\nbrood_{name} ")), "no {name} in:\n{page}");
    }

    for file in ["metrics.jsonl", "events.jsonl"] {
        let file = File::options().append(true).open(sandbox.path("run").join(file)).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    let seen = Server::start(&mut sandbox.command("dashboard run")).runs().remove(0);
    assert!(seen["phase"] == "training" && seen["seconds_left"].as_f64() > Some(0.0), "{seen}");
}
