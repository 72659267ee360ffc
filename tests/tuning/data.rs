//! The prompts of a run. The crate `brood-corpus` tests the formats that they come in.

use serde_json::json;

use crate::task::{lines, record, sandbox};
use crate::tiny;

const TUNE: &str = "tune --model base --reward rewards.py:low --max-tokens 6 --steps 2";

#[test]
fn a_bad_record_is_named_with_its_line_before_any_step() {
    let sandbox = sandbox();
    let good = lines((0..4).map(record));
    let long = json!({ "prompt": "x".repeat(tiny::CONTEXT), "limit": 1 }).to_string();
    for (bad, complaint) in
        [("{\"prompt\": 1,,}", "bad JSON"), ("{\"limit\": 1}", "\"prompt\""), (&long, "has 256 tokens")]
    {
        sandbox.write("bad.jsonl", format!("{good}{bad}\n{good}"));
        sandbox.run(&format!("{TUNE} --data bad.jsonl --out run")).exits(2).says("bad.jsonl:5").says(complaint);
        assert!(!sandbox.path("run/run.json").exists());
    }
}

#[test]
fn without_held_out_data_a_tenth_is_scored_and_never_trained_on() {
    let sandbox = sandbox();
    let flags = "--reward rewards.py:notes_numbers --max-tokens 1 --steps 25 --eval-every 25";
    sandbox.run(&format!("tune --model base --data train.jsonl {flags} --out run")).exits(0);
    let numbers_at = |step: u64| sandbox.json_lines(&format!("numbers-{step}"));
    let held_out = numbers_at(25);
    let trained_on: Vec<_> = (1..25).flat_map(numbers_at).collect();
    assert_eq!(held_out.len(), 6);
    for number in (0..60).map(|number| json!(number)) {
        assert_ne!(held_out.contains(&number), trained_on.contains(&number), "{number}");
    }
}

#[test]
fn csv_and_json_lines_with_the_same_records_give_the_same_weights() {
    let sandbox = sandbox();
    let numbers = || 0..30;
    sandbox.write("a.jsonl", lines(numbers().map(|it| json!({ "question": format!("{it}, then"), "limit": 99 + it }))));
    let rows: String = numbers().map(|it| format!("\"{it}, then\",{}\r\n", 99 + it)).collect();
    sandbox.write("b.csv", format!("question,limit\r\n{rows}"));
    let [json, csv] = ["a.jsonl", "b.csv"].map(|file| {
        sandbox.run(&format!("{TUNE} --data {file} --prompt-field question --out run-{file} --json")).json()
    });
    assert!(json["weights_hash"] == csv["weights_hash"] && json["weights_hash"] != json["base_hash"]);
}
