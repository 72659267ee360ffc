//! `--log-format json` and `RUST_LOG`.

use serde_json::Value;

use crate::harness::{Process, QUICK, Sandbox};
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
    let sandbox = Sandbox::new();
    sandbox.write("cluster.toml", "log-format = \"json\"");
    let coordinator = sandbox.start(&format!("coordinator {QUICK} --out run --steps 20 --config cluster.toml --json"));
    let _worker = start_worker(&sandbox, ODD_NAME);
    let ended = coordinator.wait();
    let log = entries(&ended.exits(0).stderr);
    let last = |event| log.iter().rfind(|entry| entry["event"] == event).unwrap();
    assert_eq!(last("joined")["worker"], ODD_NAME);
    assert_eq!(last("started")["settings"]["population"], 256);
    assert_eq!(last("step")["valid_bits_per_byte"], sandbox.metrics("run")[19]["valid_bits_per_byte"]);
    assert_eq!(last("finished")["weights_hash"], ended.json()["weights_hash"]);
    assert!(log.iter().any(|entry| entry["level"] == "warning"), "20 steps are too few");
}

#[test]
fn every_kind_of_error_is_one_entry() {
    let sandbox = Sandbox::new();
    let cases = [
        ("train --log-format json --stepz 3", "--stepz"),
        ("--log-format=json eval --model lost --data text.txt", "lost"),
        ("dashboard --log-format text --log-format json", "DIR"),
    ];
    for (arguments, cause) in cases {
        let log = entries(&sandbox.run(arguments).exits(2).stderr);
        assert!(log.len() == 1 && log[0]["level"] == "error", "{log:?}");
        assert!(log[0]["message"].as_str().unwrap().contains(cause), "{log:?}");
    }
    let mut misspelt = sandbox.command("dashboard lost");
    let log = misspelt.envs([("BROOD_LOG_FORMAT", "json"), ("BROOD_STEPZ", "3")]).output().unwrap().stderr;
    let log = entries(&String::from_utf8(log).unwrap());
    assert_eq!(log.iter().map(|entry| &entry["level"]).collect::<Vec<_>>(), ["warning", "error"]);
    sandbox.run("dashboard lost --log-format xml").exits(2).says("expected text or json");
}

#[test]
fn rust_log_adds_debug_grpc_and_tls_logs_and_shows_no_secret() {
    const TOKEN: &str = "token-of-the-workers";
    let sandbox = Sandbox::new();
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    sandbox.write("cert.pem", made.cert.pem());
    sandbox.write("key.pem", made.signing_key.serialize_pem());
    let start = |arguments: &str, rust_log: &str| {
        Process::start(sandbox.command(arguments).envs([("RUST_LOG", rust_log), ("BROOD_TOKEN", TOKEN)]))
    };
    let run = format!("coordinator {QUICK} --out run --steps 2 --tls-cert cert.pem --tls-key key.pem");
    let coordinator = start(&run, "rustls=debug");
    let worker = start("worker --coordinator run/address --tls-ca cert.pem --log-format json", "trace");

    let coordinator = coordinator.wait();
    coordinator.exits(0).says("debug: rustls::").says("joined, on CPU");
    assert!(!coordinator.stderr.contains("h2::"), "{}", coordinator.stderr);
    let worker = worker.wait().exits(0).stderr.clone();
    assert!(worker.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()) && !worker.contains(TOKEN));
    for source in [r#""debug","message":"brood_worker::"#, r#""debug","message":"h2::"#, r#""message":"tonic::"#] {
        assert!(worker.contains(source), "no {source}");
    }
    start("dashboard lost", "tonic=loud").wait().exits(2).says("warning: RUST_LOG is ignored");
}
