//! What evaluation harnesses and frameworks ask for: echo, the tokenizer, JSON, penalties and the template's options.

use serde_json::{Value, json};

use crate::fleet::{Api, question, sandbox, serve};
use crate::harness::wait_until;
use crate::tiny::{BOS, EOS, SPACE_A};

fn post(api: &Api, path: &str, body: Value) -> Value {
    api.call("POST", path, body.to_string()).json()
}

#[test]
fn echo_gives_the_log_probabilities_that_generating_gave() {
    let sandbox = sandbox();
    let (_server, api) = serve(&sandbox, "--model llama egg");
    for model in ["llama", "egg"] {
        let asked =
            json!({ "model": model, "prompt": [65], "ignore_eos": true, "logprobs": 2, "return_token_ids": true });
        let made = api.complete(&question(asked)).json()["choices"][0].take();
        let ids: Vec<_> = [json!(65)].into_iter().chain(made["token_ids"].as_array().unwrap().clone()).collect();
        let mut asked =
            question(json!({ "model": model, "prompt": ids, "echo": true, "logprobs": 2, "max_tokens": 0, "n": 2 }));
        let answer = api.complete(&asked).json();
        assert_eq!(answer["usage"]["total_tokens"], 13);
        for key in ["token_logprobs", "top_logprobs"] {
            let echoed = answer["choices"][1]["logprobs"][key].as_array().unwrap();
            assert!(echoed.len() == 13 && echoed[0].is_null());
        }
        for at in 0..12 {
            let logprob = |choice: &Value, at: usize| choice["logprobs"]["token_logprobs"][at].as_f64().unwrap();
            assert!((logprob(&answer["choices"][1], at + 1) - logprob(&made, at)).abs() < 1e-4);
        }
        (asked["stream"], asked["n"]) = (json!(true), json!(1));
        assert_eq!(api.complete(&asked).text(), answer["choices"][0]["text"]);
    }
    let plain = api.complete(&question(json!({}))).text();
    assert_eq!(api.complete(&question(json!({ "echo": true }))).text(), format!("It was{plain}"));

    let flags = "--model llama --prompt abc --seed 1 --max-tokens 5 --min-tokens 5 --repetition-penalty 1.5 --echo";
    for flags in [format!("{flags} --json"), flags.into()] {
        let local = sandbox.run(&format!("generate --threads 1 {flags}")).exits(0).stdout.clone();
        assert!(local.starts_with("abc") || local.contains(r#""prompt_logprobs":[null,-"#), "{local}");
        assert_eq!(sandbox.run(&format!("generate --server {} {flags}", api.address)).exits(0).stdout, local);
    }
}

#[test]
fn the_tokenizer_answers_without_a_model_name() {
    let (_server, api) = serve(&sandbox(), "--model llama");
    let tokens = json!({ "count": 3, "max_model_len": 256, "tokens": [BOS, SPACE_A, EOS] });
    assert_eq!(post(&api, "/tokenize", json!({ "prompt": "a</s>" })), tokens);
    assert_eq!(
        post(&api, "/tokenize", json!({ "prompt": "b".repeat(999), "add_special_tokens": false }))["count"],
        1000
    );
    assert_eq!(post(&api, "/detokenize", json!({ "model": "llama", "tokens": [SPACE_A, EOS] }))["prompt"], "a</s>");
    assert_eq!(api.get("/tokenizer_info").json()["eos_token"], "</s>");
    api.call("POST", "/detokenize", r#"{"tokens": [999]}"#.into()).refuses(400, "outside the model's vocabulary");
    api.get("/tokenizer_info?model=other").refuses(404, "llama");

    let chat = |more: Value| {
        let mut body =
            json!({ "messages": [{ "role": "user", "content": "x" }, { "role": "assistant", "content": "y" }] });
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        post(&api, "/detokenize", json!({ "tokens": post(&api, "/tokenize", body)["tokens"] }))["prompt"].take()
    };
    assert_eq!(chat(json!({})), "<s>Ux<|turn|>Ay<|turn|>A");
    assert_eq!(chat(json!({ "add_generation_prompt": false })), "<s>Ux<|turn|>Ay<|turn|>");
    assert_eq!(
        chat(json!({ "continue_final_message": true, "chat_template_kwargs": { "bos_token": "</s>" } })),
        "</s>Ux<|turn|>Ay"
    );
}

#[test]
fn random_weights_write_json_of_a_schema() {
    let (_server, api) = serve(&sandbox(), "--model llama egg");
    let ask = |model: &str, schema: Value| {
        let format = json!({ "type": "json_schema", "json_schema": { "name": "x", "schema": schema, "strict": true } });
        api.complete(&question(
            json!({ "model": model, "n": 8, "max_tokens": 200, "min_tokens": 150, "response_format": format }),
        ))
    };
    let schema = json!({
        "type": "object",
        "properties": { "z": { "$ref": "#/$defs/digit" }, "a": { "type": "string", "maxLength": 3 } },
        "required": ["z", "a"],
        "additionalProperties": false,
        "$defs": { "digit": { "type": "integer", "minimum": 1, "maximum": 9 } },
    });
    for model in ["llama", "egg"] {
        for choice in ask(model, schema.clone()).json()["choices"].as_array().unwrap() {
            let text = choice["text"].as_str().unwrap();
            let made: Value = serde_json::from_str(text).unwrap();
            assert!(text.starts_with("{\"z\":") && (1..=9).contains(&made["z"].as_u64().unwrap()), "{text}");
            assert!(made["a"].as_str().unwrap().chars().count() <= 3 && choice["finish_reason"] == "stop");
        }
    }
    let link =
        |at: usize| (at.to_string(), json!({ "type": "array", "items": { "$ref": format!("#/$defs/{}", at + 1) } }));
    let chain: serde_json::Map<_, _> = (0..4000).map(link).collect();
    for (schema, words) in [
        (json!({ "type": "integer", "minimum": 2, "maximum": 1 }), "cannot be followed"),
        (json!({ "type": "object", "properties": { "a": { "$ref": "#" } }, "required": ["a"] }), "without end"),
        (json!({ "$ref": "#/$defs/absent" }), "cannot be followed"),
        (json!({ "$ref": "#/$defs/0", "$defs": chain }), "cannot be followed"),
        (json!({ "type": "array", "uniqueItems": true }), "uniqueItems"),
        (json!({ "enum": ["x".repeat(300_000)] }), "too large"),
        (json!({ "required": (0..513).map(|at| at.to_string()).collect::<Vec<_>>() }), "512 properties"),
        (json!(false), "must be an object"),
    ] {
        assert_eq!(ask("llama", schema).refuses(400, words), "response_format");
    }
}

#[test]
fn biases_penalties_and_min_tokens_steer_the_text() {
    let (_server, api) = serve(&sandbox(), "--model llama");
    let text = |more: Value| {
        let mut body = question(json!({ "model": "llama", "max_tokens": 4, "temperature": 0 }));
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        api.complete(&body).text()
    };
    assert_eq!(text(json!({ "logit_bias": { "65": 100 } })), "AAAA");
    assert_eq!(text(json!({ "logit_bias": { "65": 100, "66": 60 }, "repetition_penalty": 10 }))[..2], *"AB");
    assert_eq!(text(json!({ "logit_bias": { "257": 100, "65": 50 } })), "");
    assert_eq!(text(json!({ "logit_bias": { "257": 100, "65": 50 }, "min_tokens": 3, "stop": "A" })), "AAA");
    assert_eq!(
        text(json!({ "logit_bias": { "258": 100 }, "max_tokens": 1, "skip_special_tokens": false })),
        "<|turn|>"
    );
    assert_eq!(text(json!({ "temperature": 2, "min_p": 1 })), text(json!({})));
}

#[test]
fn many_choices_share_their_prompts_and_show_in_the_metrics() {
    let (_server, api) = serve(&sandbox(), "--model llama");
    let prompts: Vec<_> = (0..32).map(|at| format!("{}{at}", "b".repeat(40))).collect();
    let asked = json!({ "model": "llama", "prompt": prompts, "n": 8, "max_tokens": 2, "ignore_eos": true });
    let answer = api.complete(&question(asked)).json();
    assert_eq!(answer["choices"].as_array().unwrap().len(), 256);
    let cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!((31 * 32..answer["usage"]["prompt_tokens"].as_u64().unwrap()).contains(&cached), "{cached}");

    let metric = |name: &str| {
        let page = api.get("/metrics").body;
        let line = page.lines().find_map(|line| line.strip_prefix(&format!("brood_{name}{{model=\"llama\"}} ")));
        line.unwrap().parse::<f64>().unwrap()
    };
    assert_eq!(["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"].map(metric), [256.0; 2]);
    wait_until("the KV pool's use", || metric("kv_pool_used_bytes") > 0.0);
    assert!(metric("kv_pool_used_bytes") < metric("kv_pool_capacity_bytes"));

    let overlong = api.complete(&question(json!({ "model": "llama", "prompt": "b ".repeat(500_000) })));
    overlong.refuses(400, "more than 256 tokens");
    assert!(overlong.body.contains("context_length_exceeded"));
}
