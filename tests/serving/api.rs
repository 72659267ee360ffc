//! OpenAI's API gives what `brood generate` gives.

use serde_json::{Value, json};

use crate::fleet::{question, sandbox, serve};

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn usage(prompt_tokens: usize, completion_tokens: usize) -> Value {
    json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": { "cached_tokens": 0 },
    })
}

#[test]
fn completions_are_those_of_a_local_run() {
    let sandbox = sandbox();
    let (_server, api) = serve(&sandbox, "--model egg llama bare --batch 2");
    let local = |flags: &str| sandbox.run(&format!("generate --max-tokens 12 --threads 1 --json {flags}")).json();

    let expected = local("--model llama --prompt a --seed 1 --temperature 0.8 --top-k 40 --top-p 0.9 --ignore-eos");
    let sampling = json!({
        "model": "llama", "prompt": "a", "temperature": 0.8, "top_k": 40, "top_p": 0.9, "ignore_eos": true, "logprobs": 0,
    });
    let answer = api.complete(&question(sampling)).json();
    let (choice, prompt_tokens) = (&answer["choices"][0], items(&expected["prompt_ids"]).len());
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&expected["text"], &json!("length")));
    assert_eq!(choice["logprobs"]["token_logprobs"], expected["logprobs"]);
    let expected_usage = usage(prompt_tokens, 12);
    assert_eq!((&answer["usage"], &answer["object"]), (&expected_usage, &json!("text_completion")));

    // Six choices take turns in two slots.
    let many = api.complete(&question(json!({ "prompt": ["a", "b"], "n": 3 }))).json();
    assert_eq!(many["usage"], usage(2, 72));
    for (index, flags) in [(0, "--prompt a --seed 1"), (2, "--prompt a --seed 3"), (4, "--prompt b --seed 2")] {
        let choice = &many["choices"][index];
        assert_eq!(
            (&choice["index"], &choice["text"]),
            (&json!(index), &local(&format!("--model egg {flags}"))["text"])
        );
    }

    let by_ids = api.complete(&question(json!({ "model": "bare", "prompt": [5, 6] }))).json();
    assert_eq!(by_ids["choices"][0]["token_ids"], local("--model bare --prompt-ids 5,6 --seed 1")["token_ids"]);
    let models = api.get("/v1/models").json();
    let listed: Vec<_> = items(&models["data"]).iter().map(|model| json!([model["id"], model["chat"]])).collect();
    assert_eq!(json!(listed), json!([["bare", false], ["egg", false], ["llama", true]]));
}

#[test]
fn a_stream_adds_up_to_the_whole_answer_and_shows_no_part_of_a_stop() {
    let (_server, api) = serve(&sandbox(), "--model egg");
    let text = api.complete(&question(json!({ "max_tokens": 60 }))).text();
    let stop: String = text.chars().skip(30).take(4).collect();
    let options = json!({ "include_usage": true });
    let whole = api.complete(&question(json!({ "max_tokens": 60, "stop": stop })));
    assert_eq!(whole.text(), text.split(&stop).next().unwrap());

    let answer =
        api.complete(&question(json!({ "max_tokens": 60, "stop": [stop], "stream": true, "stream_options": options })));
    assert!(answer.headers["content-type"].to_str().unwrap().starts_with("text/event-stream"));
    let mut chunks = answer.chunks();
    let last = chunks.pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &whole.json()["usage"]));
    assert_eq!(
        chunks.iter().map(|chunk| chunk["choices"][0]["text"].as_str().unwrap()).collect::<String>(),
        whole.text()
    );
    assert_eq!(chunks.pop().unwrap()["choices"][0]["finish_reason"], "stop");
    assert!(chunks.iter().all(|chunk| chunk["choices"][0]["finish_reason"].is_null() && chunk["id"] == last["id"]));
}

#[test]
fn a_chat_uses_the_template_and_top_logprobs_do_not_change_it() {
    let sandbox = sandbox();
    let (_server, api) = serve(&sandbox, "--model llama egg");
    let local =
        sandbox.run("generate --model llama --system x --chat yz --seed 1 --max-tokens 9 --ignore-eos --json").json();
    let parts = ["y", "z"].map(|text| json!({ "type": "text", "text": text }));
    let mut body = json!({
        "model": "llama", "seed": 1, "max_completion_tokens": 9, "ignore_eos": true, "logprobs": true, "top_logprobs": 3,
        "messages": [{ "role": "developer", "content": "x" }, { "role": "user", "content": parts }],
    });
    let answer = api.chat(&body).json();
    assert_eq!(answer["choices"][0]["message"], json!({ "role": "assistant", "content": local["text"] }));
    let entries = items(&answer["choices"][0]["logprobs"]["content"]);
    assert_eq!(entries.len(), 9);
    for (entry, expected) in entries.iter().zip(items(&local["logprobs"])) {
        let logprob = |entry: &Value| entry["logprob"].as_f64().unwrap();
        let top: Vec<_> = items(&entry["top_logprobs"]).iter().map(logprob).collect();
        assert!((logprob(entry) - expected.as_f64().unwrap()).abs() < 1e-4, "{entry}");
        assert!(top.len() == 3 && top.is_sorted_by(|a, b| a >= b) && top[0] >= logprob(entry), "{entry}");
    }

    body["temperature"] = json!(0);
    for entry in items(&api.chat(&body).json()["choices"][0]["logprobs"]["content"]) {
        assert_eq!(
            [&entry["bytes"], &entry["logprob"]],
            ["bytes", "logprob"].map(|key| &entry["top_logprobs"][0][key])
        );
    }
    assert_eq!(api.complete(&question(json!({ "logprobs": 5 }))).text(), api.complete(&question(json!({}))).text());
    body["model"] = json!("egg");
    api.chat(&body).refuses(400, "no chat template");
}
