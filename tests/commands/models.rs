//! `brood eval` and `brood generate`.

use serde_json::json;

use crate::harness::{Process, Sandbox, prose};

fn desk_with_model() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("model.safetensors", include_bytes!("../../models/tests/oracle/books-2x64.safetensors"));
    sandbox
}

#[test]
fn eval_agrees_with_the_run_that_made_the_model() {
    let sandbox = Sandbox::new();
    sandbox.write("valid.txt", prose(3000).replace("bird", "fish"));
    let hash = sandbox.train("run", "--steps 10 --valid valid.txt");
    let loss = sandbox.summary("run")["valid_bits_per_byte"].as_f64().unwrap();
    for model in ["run", "run/model.safetensors"] {
        let score = sandbox.run(&format!("eval --model {model} --data valid.txt --json")).json();
        assert_eq!(
            [&score["bits_per_byte"], &score["bytes"], &score["weights_hash"]],
            [&json!(loss), &json!(2999), &json!(hash)]
        );
    }
    let text = sandbox.run("eval --model run --data valid.txt").stdout;
    assert_eq!(text, format!("{loss:.4} bits per byte, over 2,999 bytes\n"));
}

#[test]
fn generate_follows_its_sampling_flags() {
    let sandbox = desk_with_model();
    let command = "generate --model model.safetensors --max-tokens 40";
    let generate = |flags: &str| sandbox.run(&format!("{command} {flags} --json")).json();
    let greedy = generate("--prompt It --temperature 0");
    assert_eq!((&greedy["prompt_ids"], &greedy["finish_reason"]), (&json!([73, 116]), &json!("length")));
    assert_eq!(["token_ids", "logprobs"].map(|key| greedy[key].as_array().unwrap().len()), [40, 40]);
    for flags in
        ["--prompt-ids 73,116 --temperature 0 --ignore-eos", "--prompt It --top-k 1", "--prompt It --top-p 1e-9"]
    {
        assert_eq!(generate(flags)["token_ids"], greedy["token_ids"], "{flags}");
    }
    assert_eq!(generate("--prompt It --seed 1"), generate("--prompt It --seed 1"));
    assert_ne!(generate("--prompt It --seed 1")["text"], generate("--prompt It --seed 2")["text"]);

    let text = greedy["text"].as_str().unwrap();
    assert_eq!(sandbox.run(&format!("{command} --prompt It --temperature 0")).stdout, text);
    let stopped = generate("--prompt It --temperature 0 --stop never --stop d");
    assert_eq!(
        (&stopped["text"], &stopped["finish_reason"]),
        (&json!(text.split_once('d').unwrap().0), &json!("stop"))
    );
}

#[test]
fn generate_ends_quietly_when_its_reader_does() {
    let sandbox = desk_with_model();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let ended =
        sandbox.command("generate --model model.safetensors --prompt It --max-tokens 1e5").stdout(writer).output();
    assert_eq!(ended.map(|ended| (ended.status.code(), ended.stderr)).unwrap(), (Some(0), Vec::new()));
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure() {
    let sandbox = desk_with_model();
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let ended = sandbox.command("generate --model model.safetensors --prompt It").stdout(full).output().unwrap();
    assert_eq!(ended.status.code(), Some(1));
}

#[test]
fn bad_models_and_prompts_are_refused() {
    let sandbox = desk_with_model();
    sandbox.write("cut.safetensors", &std::fs::read(sandbox.path("model.safetensors")).unwrap()[..9000]);
    sandbox.write("folder/notes.txt", "x");
    for model in ["cut.safetensors", "text.txt", "absent", "folder"] {
        sandbox.run(&format!("eval --model {model} --data text.txt")).exits(2).says(model);
        sandbox.run(&format!("generate --model {model} --prompt It")).exits(2).says(model);
    }
    sandbox.run("eval --model model.safetensors --data folder").exits(2).says("too short");
    for flags in
        ["", "--prompt a --prompt-ids 1", "--prompt-ids 256", "--prompt a --temperature -1", "--prompt a --top-p 2"]
    {
        sandbox.run(&format!("generate --model model.safetensors {flags}")).exits(2);
    }
    let mut command = sandbox.command("generate --model model.safetensors --max-tokens 1 --json --prompt -a");
    assert_eq!(Process::start(command.env("BROOD_PROMPT_IDS", "1")).wait().json()["prompt_ids"], json!([45, 97]));
}
