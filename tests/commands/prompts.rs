//! `brood generate --prompts`.

use std::fs::File;

use serde_json::{Value, json};

use crate::harness::{Exited, Process, Sandbox};
use crate::tiny::{self, BOS, TURN};

const COMMAND: &str = "generate --model llama --max-tokens 6 --seed 1";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    tiny::write(&sandbox.path("llama"), &tiny::byte_level());
    sandbox
}

fn run(sandbox: &Sandbox, name: &str, content: impl AsRef<[u8]>, flags: &str) -> Exited {
    sandbox.write(name, content);
    sandbox.run(&format!("{COMMAND} --prompts {name} {flags}"))
}

/// One field of each line.
#[track_caller]
fn column(ended: &Exited, key: &str) -> Value {
    ended.exits(0).stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[key].take()).collect()
}

#[test]
fn answers_come_in_order_and_are_those_of_each_prompt_alone() {
    let sandbox = sandbox();
    let prompts = ["one", "a-much-longer-prompt-than-the-others", "é", "four", "5"];
    let alone = |prompt| sandbox.run(&format!("{COMMAND} --prompt {prompt} --json")).json()["token_ids"].take();
    let alone = Value::from_iter(prompts.map(alone));
    for batch in [1, 2, 32] {
        assert_eq!(
            column(&run(&sandbox, "p.txt", prompts.join("\n"), &format!("--batch {batch}")), "token_ids"),
            alone
        );
    }
    let mut piped = sandbox.command(&format!("{COMMAND} --prompts -"));
    assert_eq!(
        column(&Process::start(piped.stdin(File::open(sandbox.path("p.txt")).unwrap())).wait(), "token_ids"),
        alone
    );
}

#[test]
fn the_same_prompts_may_be_saved_in_many_ways() {
    let sandbox = sandbox();
    let wide: Vec<u8> = "\u{feff}é\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, &[u8]); 14] = [
        ("plain.txt", "\u{feff}é\r\n\r\n  \n\u{feff}b\r\u{1a}".as_bytes()),
        ("notepad.txt", &wide),
        ("objects.jsonl", b"{\"prompt\": \"\\u00e9\", \"n\": 1}\n\n{\"Text\": \"b\", \"ids\": null}"),
        ("objects.txt", b"{\"prompt_ids\": [195, 169]}\n{\"input_ids\": [98.0]}\n"),
        ("bare.jsonl", b"[195, 169]\n\"b\"\n"),
        ("ids.txt", b"[195, 169]\n[98]\n"),
        ("strings", b"\"\\u00e9\"\n\"b\"\n"),
        ("pretty.json", b"{\n  \"prompt\": [195, 169]\n}\n{\n  \"prompt\": \"b\"\n}\n"),
        ("array.json", b"[\n  {\"text\": \"\\u00e9\"},\n  \"b\"\n]\n"),
        ("wrapped.json", br#"{"data": [{"prompt": "\u00e9"}, {"prompt": "b"}]}"#),
        ("table.csv", "n,prompt,system\r\n1,é,\r\n2,\"b\",\r\n".as_bytes()),
        ("table.tsv", "text\tids\né\t\nb\t\n".as_bytes()),
        ("lines.txt.gz", b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x3b\xbc\x92\x2b\x09\x00\xe5\x10\x46\xca\x04\x00\x00\x00"),
        ("array", b"[\n  [195, 169],\n  [98]\n]\n"),
    ];
    for (name, content) in files {
        assert_eq!(column(&run(&sandbox, name, content, ""), "prompt_ids"), json!([[195, 169], [98]]), "{name}");
    }
    assert_eq!(column(&run(&sandbox, "dialogue.txt", "\"b\"\n", ""), "prompt_ids"), json!([[34, 98, 34]]));
    assert_eq!(
        column(&run(&sandbox, "braces.txt", "[b\n{b} ", ""), "prompt_ids"),
        json!([[91, 98], [123, 98, 125, 32]])
    );
}

#[test]
fn records_may_be_chats_name_their_field_and_keep_their_id() {
    let sandbox = sandbox();
    let chats = r#"{"id": "x", "messages": [{"role": "user", "content": "b"}]} {"id": 7, "chat": "b", "seed": 2}"#;
    let ended = run(&sandbox, "chats.jsonl", chats, "");
    assert_eq!(column(&ended, "prompt_ids"), json!([[BOS, 85, 98, TURN, 65], [BOS, 85, 98, TURN, 65]]));
    assert_eq!(column(ended.says("\"seed\" field is ignored"), "id"), json!(["x", 7]));
    let named = run(&sandbox, "q.jsonl", r#"{"question": "b", "text": "c"}"#, "--prompt-field question");
    assert_eq!(column(&named, "prompt_ids"), json!([[98]]));
}

#[test]
fn a_system_field_is_the_chats_first_message() {
    let sandbox = sandbox();
    let (system, user) = (json!({"role": "system", "content": "s"}), json!({"role": "user", "content": "b"}));
    let records = json!([
        {"messages": [system, user]},
        {"system": "s", "messages": [system, user]},
        {"system": "s", "messages": [user]},
        {"system": "s", "chat": "b"},
        {"system": "s", "prompt": "b"},
    ]);
    let prompts = column(&run(&sandbox, "p.json", records.to_string(), ""), "prompt_ids");
    assert!(prompts[0].as_array().unwrap().contains(&json!(b's')));
    assert_eq!(prompts, json!(vec![&prompts[0]; 5]));
}

#[test]
fn an_id_keeps_all_its_digits() {
    let record = "{\"prompt\": \"b\", \"id\": [\n123456789012345678901234567890]}";
    let ended = run(&sandbox(), "p.json", record, "");
    assert!(ended.exits(0).stdout.starts_with(r#"{"id":[123456789012345678901234567890],"#), "{}", ended.stdout);
}

#[test]
fn prompts_may_be_in_parquet_or_a_saved_data_set() {
    let sandbox = sandbox();
    for (name, count) in [("verl.parquet", 3), ("saved", 1)] {
        let path = format!("{}/corpus/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        std::os::unix::fs::symlink(path, sandbox.path(name)).unwrap();
        let prompts = column(&sandbox.run(&format!("{COMMAND} --prompts {name} --prompt-field text")), "prompt_ids");
        assert_eq!(prompts.as_array().unwrap().len(), count);
        assert_eq!(prompts[0][0], b'D');
    }
}

#[test]
fn a_bad_prompt_is_named_before_any_is_run() {
    let sandbox = sandbox();
    let long = format!("b\n\n{}", "b".repeat(tiny::CONTEXT + 1));
    let files: [(&str, &[u8], &str); 15] = [
        ("long.txt", long.as_bytes(), "long.txt:3: the prompt has 257 tokens"),
        ("latin.txt", b"b\ncaf\xe9", "line 2 is not UTF-8"),
        ("empty.txt", b"\n \n", "no prompts"),
        ("p.csv", b"question\nb\n", "p.csv:2: no \"prompt\" field"),
        ("units.csv", b"prompt,n\n,kg\n", "units.csv:2: the prompt's cell is empty"),
        ("p.gz", b"\x1f\x8b\x08", "broken gzip file"),
        ("cut.jsonl", b"\"b\"\n\n{\"prompt\": \"b", "cut.jsonl:3: bad JSON"),
        ("field.jsonl", b"{\"question\": \"b\"}", "field.jsonl:1: no \"prompt\" field (found \"question\")"),
        ("two.jsonl", b"{\"prompt\": \"b\", \"text\": \"c\"}", "--prompt-field"),
        ("null.jsonl", b"\"b\"\n{\"prompt\": null}", "null.jsonl:2: in \"prompt\", found null"),
        ("string.jsonl", b"{\"ids\": \"1,2\"}", "must be an array"),
        ("ids.jsonl", br#"{"system": "s", "ids": [1]}"#, "\"system\" cannot go with token ids"),
        ("both.jsonl", br#"{"system": "s", "chat": [{"role": "system", "content": "t"}]}"#, "remove one"),
        ("sign.jsonl", b"[1]\n[1, -2]", "sign.jsonl:2: -2 is not a token id"),
        ("range.json", b"[[1], [272]]", "range.json: item 2: prompt id 272"),
    ];
    for (name, content, cause) in files {
        assert_eq!(run(&sandbox, name, content, "").exits(2).says(cause).stdout, "", "{name}");
    }
}
