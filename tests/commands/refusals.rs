//! Bad usage and bad input end with status 2 and a message that names the cause, and leave no run behind.

use crate::harness::{Process, QUICK, Sandbox};

#[track_caller]
fn refused(sandbox: &Sandbox, flags: &str, cause: &str) {
    let run = sandbox.run(&format!("train --out run {flags}"));
    assert_eq!(run.exits(2).says(cause).stdout, "");
    assert!(!sandbox.path("run").exists());
}

#[test]
fn bad_data_is_refused() {
    let sandbox = Sandbox::new();
    let cases: [(&str, &[u8], &str); 6] = [
        ("empty.txt", b"", "empty.txt: the corpus is empty"),
        ("short.txt", b"less than a window", "short.txt: 16 bytes to train on is shorter than a window of 65"),
        ("cut.gz", b"\x1f\x8b\x08\0\0\0\0\0\0\x03KL", "cut.gz: broken gzip file"),
        ("bad.jsonl", b"{\"text\": \"a\"}\n{\"text\": ", "bad.jsonl:2: bad JSON"),
        ("other.jsonl", b"{\"content\": \"a\"}", "other.jsonl:1: no \"text\" field (found \"content\")"),
        ("\u{1b}[2J.txt", b"", r"\u{1b}[2J.txt: the corpus is empty"),
    ];
    for (name, bytes, cause) in cases {
        sandbox.write(name, bytes);
        refused(&sandbox, &format!("--data {name}"), cause);
    }
    refused(&sandbox, "--data absent.txt", "absent.txt: No such file");
    refused(&sandbox, "--data text.txt --valid empty.txt", "empty.txt: the corpus is empty");
}

#[test]
fn bad_settings_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", "seed = 1\nlearning_rate = 2");
    let cases = [
        ("--population 255", "must be even"),
        ("--population 0", "population is 0"),
        ("--population -2", "expected a whole number"),
        ("--hidden 48", "multiple of 32"),
        ("--seq-len 5000", "seq-len is 5000"),
        ("--steps 1 --minutes 1", "cannot be used with"),
        ("--tokens 10", "one step takes 4096"),
        ("--rate nan", "--rate"),
        ("--preset huge", "tiny, small or large"),
        ("--workers 0", "--workers"),
        ("--threads 0", "--threads"),
        ("--device gpu", "use auto, cpu, cuda or cuda:N"),
        ("--device cuda:999", "GPU"),
        ("--popluation 2", "--population"),
        ("--config run.toml", "run.toml:2: unknown setting \"learning_rate\""),
        ("--config absent.toml", "absent.toml: No such file"),
        ("--token-file absent", "absent: No such file"),
        ("--out text.txt", "text.txt: is a file"),
        ("--data . --out .", "holds the data"),
    ];
    for (flags, cause) in cases {
        refused(&sandbox, &format!("{QUICK} {flags}"), cause);
    }
    refused(&sandbox, "", "--data");
    sandbox.run("").exits(2).says("Usage");
    assert!(sandbox.run("train --help").exits(0).stdout.contains("--population-per-worker"));
}

#[test]
fn cuda_without_a_gpu_is_refused() {
    let sandbox = Sandbox::new();
    for command in ["train --data text.txt --out run", "worker --coordinator run/address", "bench train"] {
        let mut command = sandbox.command(&format!("{command} --device cuda"));
        Process::start(command.env("CUDA_VISIBLE_DEVICES", "")).wait().exits(2).says("GPU");
    }
}
