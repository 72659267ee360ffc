//! The benchmarks report what they did. How fast that was is no test's business.

use serde_json::{Value, json};

use crate::harness::Sandbox;
use crate::tiny;

#[test]
fn bench_train_accounts_for_a_whole_step() {
    let sandbox = Sandbox::new();
    let report = sandbox.run("bench train --preset tiny --population 128 --steps 3 --json").json();
    let number = |key: &str| report[key].as_f64().unwrap();
    let close = |one: f64, other: f64| assert!((one / other - 1.0).abs() < 1e-6, "{report}");
    assert_eq!(report["steps"], 3);
    assert!(report["device"].as_str().unwrap().contains("CPU"));
    close(number("tokens_per_second") * number("step_seconds"), 128.0 * 32.0);
    close(number("int8_ops_per_second") / number("tokens_per_second"), 2.0 * (12.0 * 64.0 * 64.0 + 256.0 * 64.0));
    close(number("share_of_limit") * number("int8_limit"), number("int8_ops_per_second"));
    assert!(number("forward_seconds") > 0.0 && number("update_seconds") > 0.0, "{report}");
}

#[test]
fn bench_fleet_steps_its_stand_ins() {
    let report = Sandbox::new().run("bench fleet --workers 3 --population 4096 --steps 3 --json").json();
    assert!(report["tokens_per_second"].as_f64().unwrap() > 0.0 && report["device"].is_string(), "{report}");
}

/// One layer, with 4 × 32 × 32 weights in attention, 3 × 32 × 48 in the MLP, and a head of 100 × 32.
fn config() -> Value {
    json!({ "model_type": "llama", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
        "num_attention_heads": 2, "vocab_size": 100, "max_position_embeddings": 16, "dtype": "bfloat16" })
}

#[test]
fn bench_decode_counts_the_bytes_of_a_config_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("shape/config.json", config().to_string());
    let (weights, rows, gains) = (4.0 * 32.0 * 32.0 + 3.0 * 32.0 * 48.0 + 101.0 * 32.0, 357.0, 3.0 * 32.0 * 4.0);
    // The second outgrows the model's own context.
    for (flags, batch, prompt, weight_bytes) in [
        ("--model shape", 1.0, 5.0, 2.0 * weights + gains),
        ("--model shape/config.json --dtype int8", 3.0, 20.0, weights + 4.0 * rows + gains),
    ] {
        let work = format!("--batch {batch} --prompt-tokens {prompt} --max-tokens 4");
        let report = sandbox.run(&format!("bench decode {flags} {work} --random-weights --device cpu --json")).json();
        let number = |key: &str| report[key].as_f64().unwrap();
        let close = |one: f64, other: f64| assert!((one / other - 1.0).abs() < 1e-6, "{report}");
        // The middle token writes its keys and values, and reads them with those before it.
        let cache_bytes = (prompt + 4.0) * 2.0 * 32.0 * 2.0;
        close(number("bytes_per_token"), weight_bytes / batch + cache_bytes);
        close(
            number("share_of_bandwidth") * number("bandwidth"),
            number("bytes_per_token") * number("tokens_per_second"),
        );
        assert_eq!((number("new_tokens"), report["rounds"].as_array().unwrap().len()), (4.0, 3));
        assert!(number("prompt_tokens_per_second") > 0.0 && report["device"].as_str().unwrap().contains("CPU"));
    }
}

#[test]
fn bench_decode_times_stored_weights_and_names_what_it_lacks() {
    let sandbox = Sandbox::new();
    tiny::write(&sandbox.path("llama"), &tiny::sentence_piece());
    let text =
        sandbox.run("bench decode --model llama --prompt-tokens 9 --max-tokens 2 --rounds 1").exits(0).stdout.clone();
    assert!(
        ["9 prompt tokens", "tokens/s", "per token", "measured bandwidth"].iter().all(|part| text.contains(part)),
        "{text}"
    );
    for (flags, words) in [
        ("--model llama/config.json", "--random-weights"),
        ("--model llama/model.safetensors --random-weights", "config.json"),
        ("--model llama/config.json --random-weights --tokenizer llama", "--tokenizer"),
        ("--model llama --context 100", "--context"),
        ("--model llama --prompt-tokens 0", "--prompt-tokens"),
        ("--model llama --batch 4096 --prompt-tokens 1e6", "lower --batch"),
        ("--model llama --temperature -1", "temperature"),
    ] {
        sandbox.run(&format!("bench decode {flags}")).exits(2).says(words);
    }
}
