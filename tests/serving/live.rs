//! The run in training, and a finished one, as the model `live`.

use std::time::Duration;

use serde_json::json;

use crate::fleet::{Api, endless, listen, question, sandbox};
use crate::harness::{QUICK, wait_until};

/// The step and the text of an answer, if `live` is served yet.
fn sample(api: &Api) -> Option<(u64, String)> {
    let answer = Some(api.complete(&question(json!({ "model": "live" })))).filter(|answer| answer.status != 503)?;
    Some((answer.json()["step"].as_u64().unwrap(), answer.text()))
}

#[test]
fn an_answer_is_that_of_the_step_that_it_names_and_asking_changes_no_weight() {
    let sandbox = sandbox();
    let run = |out: &str| {
        format!("train {QUICK} --out {out} --steps 1e6 --keep-every 1 --worker-timeout 1000 --drain-timeout 1000")
    };
    let (mut asked, api) = listen(&mut sandbox.command(&run("asked")));
    let mut samples = Vec::new();
    wait_until("two later steps", || {
        samples.extend(sample(&api).filter(|(step, _)| *step > 0));
        samples.dedup();
        samples.len() == 2
    });
    let last = samples[1].0;
    assert!(samples[0].0 < last);
    wait_until("its model", || sandbox.steps("asked") > last + 1);
    // A signal ends the training at once, and lets an answer finish.
    let held = api.follow(&endless("live"));
    asked.signal("TERM");
    asked.wait_for_log("draining");
    held.goes_on();
    held.leave();
    asked.wait().exits(143);

    let mut undisturbed = sandbox.start(&run("undisturbed"));
    wait_until("the same step", || sandbox.steps("undisturbed") > last + 1);
    undisturbed.signal("TERM");
    undisturbed.wait().exits(143);
    for (step, text) in samples {
        let kept = |out: &str| format!("{out}/kept/model-{step:08}.safetensors");
        let [asked, undisturbed] = ["asked", "undisturbed"].map(|out| std::fs::read(sandbox.path(&kept(out))).unwrap());
        assert!(asked == undisturbed);
        let mut local =
            sandbox.command(&format!("generate --model {} --seed 1 --max-tokens 12 --prompt", kept("asked")));
        assert_eq!(local.arg("It was").output().unwrap().stdout, text.as_bytes());
    }
}

#[test]
fn a_finished_run_stays_served_and_is_served_again_after_a_restart() {
    let sandbox = sandbox();
    let command = format!("coordinator {QUICK} --out run --steps 5 --keep-serving --worker-timeout 1000");
    for has_worker in [true, false] {
        let (mut coordinator, api) = listen(&mut sandbox.command(&command));
        if has_worker {
            sandbox.run("worker --coordinator run/address --threads 1").exits(0);
        }
        wait_until("the last step", || sample(&api).is_some_and(|(step, _)| step == 5));
        let generate =
            |flags| sandbox.run(&format!("generate {flags} --prompt a --seed 2 --max-tokens 20 --json")).json();
        let mut expected = generate("--model run");
        expected["step"] = json!(5);
        assert_eq!(generate("--model live --server run/address"), expected);
        assert_eq!(sandbox.run("status --server run --json").json()["models"], json!(["live"]));
        coordinator.signal("TERM");
        coordinator.wait().exits(0);
    }
}

#[test]
fn a_decode_worker_serves_beside_a_run_and_ends_with_it() {
    let sandbox = sandbox();
    let command = format!("coordinator {QUICK} --out run --steps 5 --worker-timeout 1000");
    let (coordinator, api) = listen(&mut sandbox.command(&command));
    let decoder = api.worker(&sandbox, "decoder", "");
    api.complete(&question(json!({}))).json();
    let status = sandbox.run("status --server run --json").json();
    assert_eq!((&status["phase"], &status["models"]), (&json!("waiting"), &json!(["egg"])));
    let trainer = sandbox.start("worker --coordinator run/address --threads 1");
    for process in [coordinator, trainer, decoder] {
        process.wait().exits(0);
    }
}

#[test]
fn the_end_of_a_run_lets_open_requests_finish() {
    let sandbox = sandbox();
    let flags = "--steps 5 --workers 2 --audit 1 --worker-timeout 1000 --drain-timeout 1000";
    let (mut coordinator, api) = listen(&mut sandbox.command(&format!("coordinator {QUICK} --out run {flags}")));
    let worker = |name: &str| sandbox.start(&format!("worker --coordinator {} --threads 1 --name {name}", api.address));
    // Every shard needs two answers, so a stopped worker holds the run at its first step.
    let mut idle = worker("idle");
    api.wait_for("idle", |worker| worker.health != "preparing");
    idle.freeze();
    let busy = worker("busy");
    wait_until("live", || sample(&api).is_some());
    let held = api.follow(&endless("live"));
    idle.signal("CONT");
    idle.wait().exits(0);
    coordinator.wait_for_log("draining");
    // Longer than any wait that is not the drain's. A slow machine only makes it longer still.
    std::thread::sleep(Duration::from_millis(2500));
    held.goes_on();
    held.leave();
    busy.wait().exits(0);
    coordinator.wait().exits(0);
}

#[test]
fn a_resumed_run_is_not_served_from_the_steps_that_are_replayed() {
    let sandbox = sandbox();
    let flags = format!("{QUICK} --out run --steps 1e6 --snapshot-every 1000 --worker-timeout 1000");
    let mut first = sandbox.start(&format!("train {flags}"));
    wait_until("steps to replay", || sandbox.steps("run") > 100);
    // Metrics are written just before their part of the journal.
    let written = sandbox.steps("run");
    wait_until("their journal", || sandbox.steps("run") > written + 1);
    first.signal("KILL");
    first.wait();
    let (_coordinator, api) = listen(&mut sandbox.command(&format!("coordinator {flags}")));
    let resumed = sandbox.run(&format!("status --server {} --json", api.address)).json()["step"].as_u64().unwrap();
    assert!(resumed > 0);
    let _worker = sandbox.start(&format!("worker --coordinator {} --threads 1", api.address));
    wait_until("an answer", || sample(&api).inspect(|(step, _)| assert!(*step >= resumed, "{step}")).is_some());
}
