//! A run folder as a model, and `brood export`.

use crate::task::{TASK, sandbox};
use crate::tiny;

#[test]
fn an_unfinished_run_is_a_model_for_every_command() {
    let sandbox = sandbox();
    sandbox.stop_at(5);
    let hash = sandbox.export("--model run --out five");
    let generate = |model| {
        sandbox.run(&format!("generate --model {model} --chat Hi --temperature 0 --max-tokens 4 --json")).json()
    };
    assert_eq!(generate("run"), generate("five"));
    assert_ne!(generate("run")["logprobs"], generate("base")["logprobs"]);
    assert_eq!(sandbox.reward_of("run"), sandbox.reward_of("five"));
    sandbox.write("short.txt", "One, two, three.");
    let bits = |model| sandbox.run(&format!("eval --model {model} --data short.txt --json")).json();
    assert_eq!(bits("run")["bits_per_byte"], bits("five")["bits_per_byte"]);

    let mut server = sandbox.start("serve --model run");
    server.wait_for_log("http://");
    server.signal("TERM");

    sandbox.tune("next", "--model run --steps 1");
    assert_eq!(sandbox.summary("next")["base_hash"], hash);
}

#[test]
fn export_takes_any_step_and_overwrites_nothing_unasked() {
    let sandbox = sandbox();
    let last = sandbox.tune("run", "--steps 6 --eval-every 1 --rate 0.2");
    let summary = sandbox.summary("run");
    let scores = sandbox.metrics("run").into_iter().map(|line| line["valid_reward"].as_f64().unwrap());
    let best = scores.fold(summary["base_valid_reward"].as_f64().unwrap(), f64::max);
    sandbox.export("--model run --step best --out best");
    assert!((sandbox.reward_of("best") - best).abs() < 1e-9);
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        assert_eq!(sandbox.read(&format!("best/{file}")), sandbox.read(&format!("base/{file}")));
    }

    sandbox.run("export --model run --out best").exits(2).says("--overwrite");
    sandbox.run("export --model run --step 3 --out run/model").exits(2).says("choose another --out");
    sandbox.run("export --model run --step 7 --out seven").exits(2).says("has only 6 steps");
    std::fs::rename(sandbox.path("base"), sandbox.path("moved")).unwrap();
    sandbox.run("export --model run --out best --overwrite").exits(2).says("--base");
    assert_eq!(sandbox.export("--model run --out best --overwrite --base moved"), last);
}

#[test]
fn every_format_tunes_and_is_exported_in_that_of_the_base() {
    let sandbox = sandbox();
    for dtype in ["bf16", "f16", "int8"] {
        let hash = sandbox.tune(dtype, &format!("--steps 2 --dtype {dtype}"));
        assert_ne!(sandbox.summary(dtype)["base_hash"], hash);
        assert_eq!(sandbox.export(&format!("--model {dtype} --out {dtype}-again")), hash);
    }
}

#[test]
fn a_run_writes_over_neither_its_base_nor_its_data() {
    let sandbox = sandbox();
    let tune = |flags| sandbox.run(&format!("tune {TASK} --reward rewards.py:low {flags}"));
    tune("--out base").exits(2).says("holds the model that is to be tuned");
    tune("--out train.jsonl").exits(2).says("is a file");
    tune("--out run --model absent").exits(2).says("absent: does not exist");
}

#[test]
fn a_base_from_the_hub_is_pinned_to_its_commit() {
    let sandbox = sandbox();
    let publish = |folder: &str, commit: &str| {
        sandbox.write("hub/models--owner--name/refs/main", commit);
        std::fs::create_dir_all(sandbox.path("hub/models--owner--name/snapshots")).unwrap();
        std::fs::rename(sandbox.path(folder), sandbox.path("hub/models--owner--name/snapshots").join(commit)).unwrap();
    };
    let [first, second] = ["a", "b"].map(|digit| digit.repeat(40));
    publish("base", &first);
    let hash = sandbox.tune("run", "--model owner/name --steps 2");
    assert_eq!(sandbox.summary("run")["base_commit"], first);
    publish("run/model", &second);
    assert_eq!(sandbox.export("--model run --out again"), hash);
}

#[test]
fn a_model_too_large_for_its_device_is_refused_with_both_sizes() {
    let sandbox = sandbox();
    let mut config = tiny::config();
    (config["hidden_size"], config["intermediate_size"]) = ((1 << 16).into(), (1 << 20).into());
    (config["num_hidden_layers"], config["head_dim"]) = (99.into(), 64.into());
    sandbox.write("vast/config.json", config.to_string());
    let ended = sandbox.run("bench tune --model vast --random-weights --population 2 --prompt-tokens 1 --max-tokens 1");
    assert_eq!(ended.exits(2).says("too large").stderr.matches("GB").count(), 2, "{}", ended.stderr);
}
