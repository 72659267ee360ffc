//! The commands that serve, and those that ask a server.

use serde_json::json;

use crate::fleet::{coordinator, listen, question, sandbox, serve};

#[test]
fn generate_prints_the_same_with_a_server_and_each_model_has_its_own_settings() {
    let sandbox = sandbox();
    sandbox.write("prompts.jsonl", "{\"id\": 7, \"prompt\": \"a\"}\n{\"prompt\": \"bc\"}\n{\"prompt\": \"\"}\n");
    let settings = "--dtype bf16 --dtype ring=f16 --context ring=16 --sinks ring=2 --tokenizer lent=llama";
    let (_server, api) =
        serve(&sandbox, &format!("--model egg llama bare --model ring=llama --model lent=bare {settings}"));
    let cases = [
        ("egg", "egg", "--prompt It --stop e"),
        ("egg", "egg", "--prompts prompts.jsonl --batch 2"),
        ("llama", "llama --dtype bf16", "--chat y --system x --json"),
        ("bare", "bare --dtype bf16", "--prompt-ids 1,2"),
        ("lent", "bare --dtype bf16 --tokenizer llama", "--prompt a --json"),
        ("ring", "llama --dtype f16 --context 16 --sinks 2", "--prompt a --ignore-eos --json"),
    ];
    for (name, model, prompt) in cases {
        let generate =
            |flags: String| sandbox.run(&format!("generate {flags} {prompt} --seed 3 --max-tokens 40 --threads 1"));
        let served = generate(format!("--server {} --model {name}", api.address));
        assert_eq!(served.exits(0).stdout, generate(format!("--model {model}")).exits(0).stdout);
    }
    let ask = |flags: &str| sandbox.run(&format!("generate --server {} --prompt a {flags}", api.address));
    ask("--model other").exits(2).says("bare, egg, lent, llama, ring");
    ask("--model llama --dtype f32").exits(2).says("--dtype");
    let status = sandbox.run(&format!("status --server {} --json", api.address)).json();
    assert_eq!(status["models"], json!(["bare", "egg", "lent", "llama", "ring"]));
    assert_eq!(status["workers"][0]["models"], status["models"]);
}

#[test]
fn flags_that_could_be_misread_are_refused() {
    let sandbox = sandbox();
    let (_coordinator, api) = coordinator(&sandbox, "");
    let cases = [
        ("serve --model a=egg --model a=llama", "two models are named"),
        ("serve --model a=llama --context 32 --model b=llama --context 64", "--context NAME=VALUE"),
        ("serve --model llama --dtype lama=f16", "the models are: llama"),
        ("serve --model llama --context many", "invalid --context"),
        ("serve --model egg --sinks 4", "does not apply to an EGG model"),
        ("serve --model =egg", "cannot name a model"),
        ("serve --model missing", "no such model"),
        ("coordinator --steps 5", "--out"),
        ("coordinator --out run", "--data"),
        (&format!("worker --coordinator {} --model live=egg", api.address), "own run"),
        (&format!("worker --coordinator {}", api.address), "it has no run"),
    ];
    for (arguments, words) in cases {
        sandbox.run(arguments).exits(2).says(words);
    }
}

#[test]
fn a_server_with_tls_answers_those_who_trust_it() {
    let sandbox = sandbox();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    sandbox.write("cert.pem", made.cert.pem());
    sandbox.write("key.pem", made.signing_key.serialize_pem());
    let (mut server, api) = listen(&mut sandbox.command("serve --model egg --tls-cert cert.pem --tls-key key.pem"));
    server.wait_for_log("serves egg");
    let ask = |flags| {
        sandbox.run(&format!("generate --server {} --model egg --prompt a --max-tokens 5 {flags}", api.address))
    };
    ask("--tls-ca cert.pem").exits(0);
    ask("").exits(1).says("--tls-ca");
}

#[test]
fn the_benchmark_streams_from_a_shape_with_random_weights() {
    let sandbox = sandbox();
    let (_server, api) = serve(&sandbox, "--model shape=bare/config.json --random-weights --batch 2");
    let flags = "--streams 3 --rounds 2 --prompt-tokens 5 --max-tokens 7 --json";
    let report = sandbox.run(&format!("bench serve --server {} {flags}", api.address)).json();
    assert_eq!((&report["whole"], &report["errors"], &report["model"]), (&json!(6), &json!({}), &json!("shape")));
    let tokens = report["tokens_per_second"].as_f64().unwrap() * report["seconds"].as_f64().unwrap();
    assert!((tokens - 42.0).abs() < 1e-6 && report["device"].as_str().unwrap().contains("CPU"), "{report}");
    sandbox
        .run(&format!("bench serve --server {} --prompt-tokens 300", api.address))
        .exits(1)
        .says("context holds 256");
    api.complete(&question(json!({ "model": "shape" }))).refuses(400, "tokenizer");
}
