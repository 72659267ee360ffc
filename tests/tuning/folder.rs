//! A tuning run's folder that is damaged, deleted, or used after the run.

use std::fs;

use serde_json::{Value, json};

use crate::harness::wait_until;
use crate::task::{STEPS, TASK, sandbox};

const LOW: &str = "--reward rewards.py:low";

#[test]
fn a_damaged_export_is_rebuilt_and_a_missing_journal_reported() {
    let sandbox = sandbox();
    let tune = || sandbox.run(&format!("tune {TASK} {LOW} --steps 2 --out run"));
    tune().exits(0);
    let path = sandbox.path("run/model/model.safetensors");
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    *flipped.last_mut().unwrap() ^= 1;
    fs::write(&path, flipped).unwrap();
    tune().exits(0).says("run/model is damaged or replaced");
    assert!(fs::read(&path).unwrap() == whole);

    fs::remove_file(sandbox.path("run/journal-00000000")).unwrap();
    tune().exits(0).says("the journal in run is missing or damaged after step 0");
    let status = sandbox.run("status --server run --json").json();
    assert_eq!(status["objective"]["valid"], sandbox.summary("run")["valid_reward"]);
}

#[test]
fn a_changed_run_json_is_refused_and_costs_no_step() {
    let sandbox = sandbox();
    sandbox.stop_at(5);
    let (whole, journal) = (sandbox.read("run/run.json"), fs::read(sandbox.path("run/journal-00000000")).unwrap());
    let resume = || sandbox.run(&format!("tune {TASK} {LOW} --steps {STEPS} --out run"));
    let edits = [
        ("/base/directions", json!([])),
        ("/base/scales/0", json!(0.5)),
        ("/settings/seed", json!(7)),
        ("/settings/recipe/learning_rate", json!(0.1)),
    ];
    for (place, value) in edits {
        let mut edited: Value = serde_json::from_str(&whole).unwrap();
        *edited.pointer_mut(place).unwrap() = value;
        sandbox.write("run/run.json", edited.to_string());
        resume().exits(2).says("run.json has been edited or damaged");
    }
    assert!(fs::read(sandbox.path("run/journal-00000000")).unwrap() == journal);
    sandbox.write("run/run.json", whole);
    resume().exits(0).says("resuming after step 5");
}

#[test]
fn a_run_whose_folder_is_deleted_stops_and_writes_nothing_there() {
    let sandbox = sandbox();
    let mut old = sandbox.start(&format!("tune {TASK} {LOW} --steps 1e5 --out run"));
    wait_until("a step", || sandbox.steps("run") > 0);
    old.freeze();
    fs::remove_dir_all(sandbox.path("run")).unwrap();
    fs::create_dir(sandbox.path("run")).unwrap();
    old.signal("CONT");
    old.wait().exits(1).says("was deleted, moved or replaced");
    assert_eq!(fs::read_dir(sandbox.path("run")).unwrap().count(), 0);
}

#[test]
fn a_finished_run_is_scored_on_the_prompts_that_it_held_out() {
    let sandbox = sandbox();
    let task = format!("--data train.jsonl {LOW} --max-tokens 6");
    sandbox.run(&format!("tune --model base {task} --steps 2 --out run")).exits(0);
    let score = sandbox.run(&format!("eval --model run {task} --held-out --json")).json();
    assert_eq!(score["prompts"], sandbox.metrics("run")[1]["valid_prompts"]);
    let rewards = [&score["reward"], &sandbox.summary("run")["valid_reward"]].map(|reward| reward.as_f64().unwrap());
    assert!((rewards[0] - rewards[1]).abs() < 1e-9, "{rewards:?}");
}
