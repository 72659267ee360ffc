//! A real model from the real hub, against `transformers` in float32. `generate.py` makes the expected values.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{BROOD, Sandbox};

/// Both sum in `f32`, in different orders.
const TOLERANCE: f64 = 1e-3;

/// With the user's own `HF_*` and `BROOD_*` variables, so with their cache and on their device.
fn brood(sandbox: &Sandbox, arguments: &str) -> Vec<Value> {
    let mut command = Command::new(BROOD);
    command.args(arguments.split(' ')).args(["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "f32"]);
    let ended = command.current_dir(sandbox.path("")).stderr(Stdio::inherit()).output().unwrap();
    assert!(ended.status.success());
    serde_json::Deserializer::from_slice(&ended.stdout).into_iter().map(Result::unwrap).collect()
}

fn distance(one: &Value, other: &Value) -> f64 {
    (one.as_f64().unwrap() - other.as_f64().unwrap()).abs()
}

#[test]
#[ignore = "it downloads SmolLM2-135M-Instruct, 270 MB, from the Hugging Face hub"]
fn smollm2_agrees_with_transformers() {
    let (sandbox, expected) = (Sandbox::new(), serde_json::from_str::<Value>(include_str!("expected.json")).unwrap());
    let cases = expected["cases"].as_array().unwrap();
    sandbox.write(
        "prompts.jsonl",
        cases.iter().map(|case| format!("{}\n", json!({ "prompt": case["prompt"] }))).collect::<String>(),
    );
    let answers = brood(&sandbox, "generate --prompts prompts.jsonl --temperature 0 --max-tokens 32 --batch 4");
    assert_eq!(answers.len(), cases.len());
    for (answer, case) in answers.iter().zip(cases) {
        for key in ["prompt_ids", "token_ids", "text"] {
            assert_eq!(answer[key], case[key], "the {key} of {}", case["prompt"]);
        }
        let pairs = answer["logprobs"].as_array().unwrap().iter().zip(case["logprobs"].as_array().unwrap());
        let error = pairs.map(|(ours, theirs)| distance(ours, theirs)).fold(0.0, f64::max);
        println!("{} prompt tokens: logprobs within {error:.5}", case["prompt_ids"].as_array().unwrap().len());
        assert!(error < TOLERANCE);
    }
    let alone = brood(&sandbox, "generate --chat Hello --temperature 0 --max-tokens 32 --json").remove(0);
    assert_eq!(alone["token_ids"], cases[5]["token_ids"]);

    let scored = &expected["eval"];
    sandbox.write("scored.txt", scored["text"].as_str().unwrap());
    let score = brood(&sandbox, &format!("eval --data scored.txt --context {} --json", scored["window"])).remove(0);
    println!("{} bits per byte, against {}", score["bits_per_byte"], scored["bits_per_byte"]);
    assert!(distance(&score["bits_per_byte"], &scored["bits_per_byte"]) < TOLERANCE);
}
