//! `--log-format json`.

use serde_json::Value;

use crate::harness::{Desk, QUICK};
use crate::server::{ODD_NAME, start_worker};

/// Every line must be an object with a time, a level and a message.
#[track_caller]
pub fn entries(log: &str) -> Vec<Value> {
    let entry = |line| {
        let entry: Value = serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
        assert!(humantime::parse_rfc3339(entry["time"].as_str().unwrap()).is_ok(), "{line}");
        assert!(["info", "warning", "error"].contains(&entry["level"].as_str().unwrap()), "{line}");
        assert!(entry["message"].is_string(), "{line}");
        entry
    };
    log.lines().map(entry).collect()
}

#[test]
fn a_runs_log_has_its_events_with_their_facts() {
    let desk = Desk::new();
    desk.write("cluster.toml", "log-format = \"json\"");
    let coordinator = desk.start(&format!("coordinator {QUICK} --out run --steps 20 --config cluster.toml --json"));
    let _worker = start_worker(&desk, ODD_NAME);
    let ended = coordinator.wait();
    let log = entries(&ended.exits(0).stderr);
    let last = |event| log.iter().rfind(|entry| entry["event"] == event).unwrap();
    assert_eq!(last("joined")["worker"], ODD_NAME);
    assert_eq!(last("started")["settings"]["population"], 256);
    assert_eq!(last("step")["valid_bits_per_byte"], desk.metrics("run")[19]["valid_bits_per_byte"]);
    assert_eq!(last("finished")["weights_hash"], ended.json()["weights_hash"]);
    assert!(log.iter().any(|entry| entry["level"] == "warning"), "20 steps are too few");
}

#[test]
fn every_kind_of_error_is_one_entry() {
    let desk = Desk::new();
    let cases = [
        ("train --log-format json --stepz 3", "--stepz"),
        ("--log-format=json eval --model lost --data text.txt", "lost"),
        ("dashboard --log-format text --log-format json", "DIR"),
    ];
    for (arguments, cause) in cases {
        let log = entries(&desk.run(arguments).exits(2).stderr);
        assert!(log.len() == 1 && log[0]["level"] == "error", "{log:?}");
        assert!(log[0]["message"].as_str().unwrap().contains(cause), "{log:?}");
    }
    let mut misspelt = desk.command("dashboard lost");
    let log = misspelt.envs([("BROOD_LOG_FORMAT", "json"), ("BROOD_STEPZ", "3")]).output().unwrap().stderr;
    let log = entries(&String::from_utf8(log).unwrap());
    assert_eq!(log.iter().map(|entry| &entry["level"]).collect::<Vec<_>>(), ["warning", "error"]);
    desk.run("dashboard lost --log-format xml").exits(2).says("expected text or json");
}
