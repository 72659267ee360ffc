//! What a run prints and leaves behind, and when it resumes.

use std::process::Stdio;

use serde_json::json;

use crate::harness::{Process, QUICK, Sandbox, prose, wait_until};

#[test]
fn a_run_learns_and_reports() {
    let sandbox = Sandbox::new();
    let flags = "--tokens 1_228_800 --rate 1.2 --eval-every 100 --keep-every 150 --json";
    let run = sandbox.run(&format!("train {QUICK} --out run {flags}"));
    let summary = run.json();
    assert_eq!(summary, sandbox.summary("run"));
    assert_eq!((&summary["steps"], &summary["tokens"]), (&json!(300), &json!(1_228_800)));
    assert_eq!(summary["corpus_hash"], *blake3::hash(prose(60_000).as_bytes()).to_hex());
    assert!(summary["valid_bits_per_byte"].as_f64().unwrap() < 5.0, "{summary}");
    run.says("28,832 parameters").says("1 worker on ").says("expected  about ").says("step 100/300");
    assert!(!run.stderr.contains(['\u{1b}', '\r']), "a log has plain lines");

    let metrics = sandbox.metrics("run");
    assert!(metrics.iter().map(|line| line["step"].as_u64().unwrap()).eq(1..=300));
    let scored = metrics.iter().filter(|line| line["valid_bits_per_byte"].is_f64());
    assert_eq!(scored.map(|line| line["step"].as_u64().unwrap()).collect::<Vec<_>>(), [100, 200, 300]);
    let keys = "tokens train_bits_per_byte tokens_per_second workers moved_up moved_down non_zero_fitness rate \
                forward_seconds wait_seconds update_seconds";
    keys.split(' ').for_each(|key| assert!(metrics[9][key].as_f64().unwrap() > 0.0, "{key} in {}", metrics[9]));
    assert_eq!(std::fs::read_dir(sandbox.path("run/kept")).unwrap().count(), 2);
}

#[test]
fn a_finished_run_prints_its_summary_again() {
    let sandbox = Sandbox::new();
    let first = sandbox.run(&format!("train {QUICK} --out run --steps 3"));
    assert!(first.exits(0).says("only 3 steps").stdout.contains(&sandbox.weights_hash("run")));
    std::fs::rename(sandbox.path("text.txt"), sandbox.path("moved.txt")).unwrap();
    let moved = QUICK.replace("text.txt", "moved.txt");
    let again = sandbox.run(&format!("train {moved} --out run --tokens 12288 --workers 2 --eval-every 1"));
    assert_eq!(again.exits(0).says("has finished").stdout, first.stdout);
}

#[test]
fn changed_settings_or_data_are_named_and_lose_nothing() {
    let sandbox = Sandbox::new();
    let hash = sandbox.train("run", "--steps 3");
    let refused = |flags: &str, change: &str| {
        let run = sandbox.run(&format!("train {QUICK} --out run --steps 3 {flags}"));
        run.exits(2).says(change).says("--init-from").says("--out");
    };
    refused("--steps 4", "steps was 3 and is now 4");
    refused("--population 128", "population was 256 and is now 128");
    refused("--noise-scale 2", "noise-scale was 1 and is now 2");
    refused("--recipe 1", "recipe was 2 and is now 1");
    refused("--rule threshold", "rule was accumulate and is now threshold");
    refused("--valid text.txt", "data");
    sandbox.write("text.txt", prose(59_000));
    refused("", "data");
    sandbox.write("text.txt", prose(60_000));
    assert_eq!(sandbox.train("run", "--steps 3"), hash);
}

#[test]
fn what_workers_and_minutes_resolved_to_is_kept() {
    let sandbox = Sandbox::new();
    let flags = "--data text.txt --hidden 32 --layers 1 --seq-len 16 --json";
    let command = format!("train {flags} --out run --population-per-worker 64 --minutes 0.005");
    let first = sandbox.run(&format!("{command} --workers 3")).json();
    assert_eq!(first["settings"]["population"], 192);
    assert_eq!(sandbox.run(&command).json(), first);
    let replayed =
        sandbox.run(&format!("train {flags} --out again --population 192 --steps {}", first["steps"])).json();
    assert_eq!(replayed["weights_hash"], first["weights_hash"]);
}

#[test]
fn settings_come_from_flags_then_variables_then_the_file() {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", "data = 'text.txt'\npreset = 'tiny'\nhidden = 96\nseed = 1\nseq_len = 8\nsteps = 900");
    let mut command = sandbox.command("train --config run.toml --out run --hidden 32 --json");
    command.envs([("BROOD_HIDDEN", "64"), ("BROOD_SEED", "2"), ("BROOD_TOKENS", "2e4"), ("BROOD_LAYER", "2")]);
    let run = Process::start(&mut command).wait();
    let settings = &run.says("did you mean BROOD_LAYERS?").json()["settings"];
    let found = ["hidden", "seed", "seq_len", "steps", "layers", "population"].map(|key| settings[key].clone());
    assert_eq!(found, [32, 2, 8, 2, 1, 1024]);
}

#[test]
fn a_long_run_can_be_watched_and_stopped() {
    let sandbox = Sandbox::new();
    let mut run =
        sandbox.start("train --data text.txt --out run --hidden 96 --population 512 --seq-len 32 --steps 5e7");
    run.wait_for_log("--preset tiny");
    wait_until("a step", || sandbox.steps("run") > 0);
    let status = sandbox.run("status --server run/address --json").json();
    assert!(status["step"].as_u64().unwrap() > 0 && status["models"].is_array(), "{status}");
    let worker = status["workers"][0]["name"].as_str().unwrap();
    assert!(sandbox.run("status --server run/address").exits(0).stdout.contains(worker));
    sandbox.run("eval --model run --data text.txt").exits(0);
    run.signal("TERM");
    assert_eq!(run.wait().exits(143).says("the same command resumes").stdout, "");
    sandbox.run("eval --model run --data text.txt").exits(0);
}

#[test]
fn keep_serving_stays_up_until_a_signal_and_then_has_finished() {
    let sandbox = Sandbox::new();
    let mut run = sandbox.start(&format!("train {QUICK} --out run --steps 3 --keep-serving --json"));
    wait_until("the summary", || sandbox.path("run/summary.json").exists());
    assert_eq!(sandbox.run("status --server run/address --json").json()["step"], 3);
    run.signal("TERM");
    assert_eq!(run.wait().json(), sandbox.summary("run"));
}

#[test]
fn a_run_outlives_the_reader_of_its_output() {
    let sandbox = Sandbox::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = sandbox.command(&format!("train {QUICK} --out run --steps 3"));
    assert!(
        command.stdout(writer.try_clone().unwrap()).stderr(writer).stdin(Stdio::null()).status().unwrap().success()
    );
    assert_eq!(sandbox.summary("run")["steps"], 3);
}
