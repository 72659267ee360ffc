//! `brood generate` and `brood eval` on a checkpoint in the hub's layout.

use serde_json::{Value, json};

use crate::harness::Sandbox;
use crate::tiny::{self, BOS, SPACE_A, TURN};

/// The model `llama` has a tokenizer, and `bare` has none.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    tiny::write(&sandbox.path("llama"), &tiny::sentence_piece());
    sandbox.write("bare/config.json", tiny::config().to_string());
    sandbox.write("bare/model.safetensors", tiny::weights(&tiny::tensors()));
    sandbox
}

fn ids(answer: &Value) -> Vec<u64> {
    answer["token_ids"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap()).collect()
}

#[test]
fn a_chat_is_laid_out_by_the_template_and_streams_the_same_text() {
    let sandbox = sandbox();
    let command = "generate --model llama --chat y --system x --seed 1 --max-tokens 100 --ignore-eos";
    let answer = sandbox.run(&format!("{command} --json")).json();
    assert_eq!(answer["prompt_ids"], json!([BOS, 83, 120, TURN, 85, 121, TURN, 65]));
    assert!(!answer["text"].as_str().unwrap().is_ascii());
    assert_eq!(sandbox.run(command).exits(0).stdout, answer["text"]);
    let stopped = sandbox.run(&format!("{command} --json --stop-ids {}", ids(&answer)[0])).json();
    assert_eq!((ids(&stopped).len(), &stopped["text"], &stopped["finish_reason"]), (1, &json!(""), &json!("stop")));
    sandbox.run("generate --model llama --prompt y --system x").exits(2).says("--system");
}

#[test]
fn a_model_without_a_tokenizer_takes_ids_or_borrows_one() {
    let sandbox = sandbox();
    let command = "generate --model bare --temperature 0 --max-tokens 3";
    let by_ids = sandbox.run(&format!("{command} --prompt-ids {BOS},{SPACE_A} --json")).json();
    let [a, b, c] = ids(&by_ids)[..] else { panic!("{by_ids}") };
    assert_eq!(sandbox.run(&format!("{command} --prompt-ids {BOS},{SPACE_A}")).stdout, format!("{a},{b},{c}\n"));
    for tokenizer in ["llama", "llama/tokenizer.json"] {
        assert_eq!(
            ids(&sandbox.run(&format!("{command} --prompt a --tokenizer {tokenizer} --json")).json()),
            [a, b, c]
        );
    }
    for flags in ["--prompt a", "--chat a", "--prompt-ids 1 --stop a"] {
        sandbox.run(&format!("{command} {flags}")).exits(2).says("--tokenizer");
    }
    sandbox.run(&format!("{command} --prompt a --tokenizer bare")).exits(2).says("bare/tokenizer.json");
    sandbox.run("eval --model bare --data text.txt").exits(2).says("--tokenizer");
}

#[test]
fn the_context_ends_a_text_unless_there_are_sinks() {
    let sandbox = sandbox();
    let command = "generate --model bare --temperature 0 --max-tokens 160 --json --context 8 --prompt-ids 1,2,3";
    let bounded = sandbox.run(command).json();
    let endless = sandbox.run(&format!("{command} --sinks 2")).json();
    assert_eq!((&ids(&bounded)[..], &bounded["finish_reason"]), (&ids(&endless)[..5], &json!("length")));
    assert_eq!(ids(&endless).len(), 160);
    sandbox.run(&format!("{command},4,5,6,7,8,9")).exits(2).says("9 tokens, but the context holds 8");
    sandbox.run(&format!("{command},4,5,6,7,8,9 --sinks 2")).exits(0);
}

#[test]
fn settings_that_cannot_be_followed_are_refused() {
    let sandbox = sandbox();
    for (flags, cause) in [
        ("--dtype f8", "f8"),
        ("--stop-ids 272", "272"),
        ("--context 0", "context"),
        ("--context 4 --sinks 4", "sinks"),
    ] {
        sandbox.run(&format!("generate --model llama --prompt a {flags}")).exits(2).says(cause);
    }
    sandbox.run("generate --model llama --prompt-ids 1,272").exits(2).says("id 272 is outside");
    sandbox.run("generate --model llama/model.safetensors --prompt a").exits(2).says("give its folder");
    sandbox.write("egg.safetensors", include_bytes!("../../models/tests/oracle/books-2x64.safetensors"));
    for flags in ["--dtype f32", "--tokenizer llama", "--context 9", "--sinks 1"] {
        sandbox.run(&format!("generate --model egg.safetensors --prompt a {flags}")).exits(2).says("does not apply");
    }
    sandbox.run("eval --model egg.safetensors --data text.txt --dtype f32").exits(2).says("does not apply");
}

#[test]
fn eval_sums_the_logprobs_of_each_window() {
    let sandbox = sandbox();
    tiny::write(&sandbox.path("qwen"), &tiny::byte_level());
    sandbox.write("words.txt", " aé a");
    let tokens = [SPACE_A, 0xc3, 0xa9, SPACE_A];
    // Each window of two starts from BOS where the tokenizer adds that, and else from the token before it.
    for (name, firsts) in [("llama", [BOS, BOS]), ("qwen", [BOS, 0xc3])] {
        let (mut model, mut bits) = (brood_models::Model::open(sandbox.path(name)).unwrap(), 0.0);
        for (slot, (first, window)) in firsts.into_iter().zip(tokens.chunks(2)).enumerate() {
            for (id, target) in [(first, window[0]), (window[0], window[1])] {
                let logits = model.step(&[brood_models::Feed::with_logits(slot, &[id])]).unwrap().remove(0);
                bits += logits.iter().map(|logit| f64::from(logit - logits[target as usize]).exp()).sum::<f64>().log2();
            }
        }
        let score = sandbox.run(&format!("eval --model {name} --data words.txt --context 2 --json")).json();
        assert_eq!([&score["bytes"], &score["tokens"]], [6, 4]);
        assert!((score["bits_per_byte"].as_f64().unwrap() - bits / 6.0).abs() < 0.01, "{score} against {bits}");
    }
    sandbox.write("latin.txt", b"caf\xe9 au lait");
    sandbox.run("eval --model llama --data latin.txt").exits(2).says("UTF-8");
}
