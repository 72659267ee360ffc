//! What a release stored opens, whole, in every later one. If a test here fails, change the code: never the folders in
//! `stored/` or these numbers. A new format or recipe adds a folder.
//!
//! Each run was stopped half way, and then lost the files that it can do without. So `recipe-1` can go on only from its
//! snapshot of step 5, and the others only from their first weights, which their `run.json` gives.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::harness::Sandbox;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/commands/stored");
const TRAIN: &str = "train --data text.txt --hidden 32 --layers 1 --population 512 --seq-len 32 --steps 16";

fn sandbox_with(run: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    for file in fs::read_dir(Path::new(STORED).join(run)).unwrap().map(Result::unwrap) {
        sandbox.write(&format!("{run}/{}", file.file_name().display()), fs::read(file.path()).unwrap());
    }
    sandbox
}

/// `flags` are those that started the run, and `weights_hash` is where it ended when it was left alone.
fn resumes(run: &str, flags: &str, weights_hash: &str) {
    let sandbox = sandbox_with(run);
    let stored = sandbox.metrics(run);
    let resumed = sandbox.run(&format!("{TRAIN} {flags} --out {run} --json"));
    assert_eq!(resumed.json()["weights_hash"], weights_hash);
    assert!(!["damaged", "torn"].iter().any(|word| resumed.stderr.contains(word)), "{}", resumed.stderr);
    // A step that was taken again would have other times.
    let metrics = sandbox.metrics(run);
    assert_eq!((stored.len(), metrics.len()), (7, 16));
    assert_eq!(metrics[..7], stored);
}

#[test]
fn a_run_resumes_under_the_recipe_and_the_rate_that_were_its_defaults() {
    resumes("recipe-1", "", "bdadc4416c5b79dc57501623d72637702bbd24699ed9f996a1337535b5028156");
}

#[test]
fn a_run_of_recipe_2_resumes_from_its_prior_and_its_journal() {
    resumes("recipe-2", "--recipe 2 --rate 1.5", "6bce1557640a4155fc2fc2d82014d23fb0b33f1cf1ed7300ee3a327dcb1a074d");
}

#[test]
fn a_run_of_auto_resumes_under_recipe_3_on_any_workers() {
    resumes(
        "recipe-3",
        "--preset auto --workers 3",
        "69f1c50ccf702a8512534d3dd5178f9d1e330a79841b8147acf57df56c6fcad8",
    );
}

#[test]
fn models_score_and_generate_as_they_did() {
    for (run, file, weights_hash, bits_per_byte, tokens, last_logprob) in [
        ("recipe-1", "model.safetensors", "255cb100b1be320d", 5.984_424, b"eeeeeeee", -2.734_233),
        ("recipe-1", "", "8af3b617b3ef6e7d", 4.943_734, b"eeeeeeee", -1.689_760),
        ("recipe-2", "", "cff01079a5716864", 3.689_009, b"        ", -2.136_431),
        ("recipe-3", "", "4e4387f5055a7152", 3.457_690, b"  e e e ", -1.943_545),
    ] {
        let sandbox = sandbox_with(run);
        let score = sandbox.run(&format!("eval --model {run}/{file} --data text.txt --json")).json();
        assert!(score["weights_hash"].as_str().unwrap().starts_with(weights_hash), "{run}/{file}: {score}");
        assert!((score["bits_per_byte"].as_f64().unwrap() - bits_per_byte).abs() < 1e-6, "{run}/{file}: {score}");
        let sampling = "--temperature 0 --max-tokens 8";
        let text = sandbox.run(&format!("generate --model {run}/{file} --prompt the {sampling} --json")).json();
        assert_eq!(text["token_ids"], json!(tokens));
        assert!((text["logprobs"][7].as_f64().unwrap() - last_logprob).abs() < 1e-4, "{run}/{file}: {text}");
    }
}
