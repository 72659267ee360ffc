//! `brood generate` and `brood eval` on a checkpoint in the hub's layout.

use serde_json::{Value, json};

use crate::harness::Desk;
use crate::tiny::{self, BOS, SPACE_A, TURN};

/// The model `llama` has a tokenizer, and `bare` has none.
fn desk() -> Desk {
    let desk = Desk::new();
    tiny::write(&desk.path("llama"), &tiny::sentence_piece());
    desk.write("bare/config.json", tiny::config().to_string());
    desk.write("bare/model.safetensors", tiny::weights(&tiny::tensors()));
    desk
}

fn ids(answer: &Value) -> Vec<u64> {
    answer["token_ids"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap()).collect()
}

#[test]
fn a_chat_is_laid_out_by_the_template_and_streams_the_same_text() {
    let desk = desk();
    let command = "generate --model llama --chat y --system x --seed 1 --max-tokens 100 --ignore-eos";
    let answer = desk.run(&format!("{command} --json")).json();
    assert_eq!(answer["prompt_ids"], json!([BOS, 83, 120, TURN, 85, 121, TURN, 65]));
    assert!(!answer["text"].as_str().unwrap().is_ascii());
    assert_eq!(desk.run(command).exits(0).stdout, answer["text"]);
    let stopped = desk.run(&format!("{command} --json --stop-ids {}", ids(&answer)[0])).json();
    assert_eq!((ids(&stopped).len(), &stopped["text"], &stopped["finish_reason"]), (1, &json!(""), &json!("stop")));
    desk.run("generate --model llama --prompt y --system x").exits(2).says("--system");
}

#[test]
fn a_model_without_a_tokenizer_takes_ids_or_borrows_one() {
    let desk = desk();
    let command = "generate --model bare --temperature 0 --max-tokens 3";
    let by_ids = desk.run(&format!("{command} --prompt-ids {BOS},{SPACE_A} --json")).json();
    let [a, b, c] = ids(&by_ids)[..] else { panic!("{by_ids}") };
    assert_eq!(desk.run(&format!("{command} --prompt-ids {BOS},{SPACE_A}")).stdout, format!("{a},{b},{c}\n"));
    for tokenizer in ["llama", "llama/tokenizer.json"] {
        assert_eq!(ids(&desk.run(&format!("{command} --prompt a --tokenizer {tokenizer} --json")).json()), [a, b, c]);
    }
    for flags in ["--prompt a", "--chat a", "--prompt-ids 1 --stop a"] {
        desk.run(&format!("{command} {flags}")).exits(2).says("--tokenizer");
    }
    desk.run(&format!("{command} --prompt a --tokenizer bare")).exits(2).says("bare/tokenizer.json");
    desk.run("eval --model bare --data text.txt").exits(2).says("--tokenizer");
}

#[test]
fn the_context_ends_a_text_unless_there_are_sinks() {
    let desk = desk();
    let command = "generate --model bare --temperature 0 --max-tokens 160 --json --context 8 --prompt-ids 1,2,3";
    let bounded = desk.run(command).json();
    let endless = desk.run(&format!("{command} --sinks 2")).json();
    assert_eq!((&ids(&bounded)[..], &bounded["finish_reason"]), (&ids(&endless)[..5], &json!("length")));
    assert_eq!(ids(&endless).len(), 160);
    desk.run(&format!("{command},4,5,6,7,8,9")).exits(2).says("9 tokens, but the context holds 8");
    desk.run(&format!("{command},4,5,6,7,8,9 --sinks 2")).exits(0);
}

#[test]
fn settings_that_cannot_be_followed_are_refused() {
    let desk = desk();
    for (flags, cause) in [
        ("--dtype f8", "f8"),
        ("--stop-ids 272", "272"),
        ("--context 0", "context"),
        ("--context 4 --sinks 4", "sinks"),
    ] {
        desk.run(&format!("generate --model llama --prompt a {flags}")).exits(2).says(cause);
    }
    desk.run("generate --model llama --prompt-ids 1,272").exits(2).says("id 272 is outside");
    desk.run("generate --model llama/model.safetensors --prompt a").exits(2).says("give its folder");
    desk.write("egg.safetensors", include_bytes!("../../models/tests/oracle/books-2x64.safetensors"));
    for flags in ["--dtype f32", "--tokenizer llama", "--context 9", "--sinks 1"] {
        desk.run(&format!("generate --model egg.safetensors --prompt a {flags}")).exits(2).says("does not apply");
    }
    desk.run("eval --model egg.safetensors --data text.txt --dtype f32").exits(2).says("does not apply");
}

#[test]
fn eval_sums_the_logprobs_of_each_window() {
    let desk = desk();
    tiny::write(&desk.path("qwen"), &tiny::byte_level());
    desk.write("words.txt", " aé a");
    let tokens = [SPACE_A, 0xc3, 0xa9, SPACE_A];
    // Each window of two starts from BOS where the tokenizer adds that, and else from the token before it.
    for (name, firsts) in [("llama", [BOS, BOS]), ("qwen", [BOS, 0xc3])] {
        let (mut model, mut bits) = (brood_models::Model::open(desk.path(name)).unwrap(), 0.0);
        for (slot, (first, window)) in firsts.into_iter().zip(tokens.chunks(2)).enumerate() {
            for (id, target) in [(first, window[0]), (window[0], window[1])] {
                let logits = model.step(&[brood_models::Feed::with_logits(slot, &[id])]).unwrap().remove(0);
                bits += logits.iter().map(|logit| f64::from(logit - logits[target as usize]).exp()).sum::<f64>().log2();
            }
        }
        let score = desk.run(&format!("eval --model {name} --data words.txt --context 2 --json")).json();
        assert_eq!([&score["bytes"], &score["tokens"]], [6, 4]);
        assert!((score["bits_per_byte"].as_f64().unwrap() - bits / 6.0).abs() < 0.01, "{score} against {bits}");
    }
    desk.write("latin.txt", b"caf\xe9 au lait");
    desk.run("eval --model llama --data latin.txt").exits(2).says("UTF-8");
}
