//! The same text, however it comes, trains the same weights.

use std::fs::File;

use crate::harness::{Process, QUICK, Sandbox, prose};

#[test]
fn every_form_of_a_corpus_gives_the_same_run() {
    let sandbox = Sandbox::new();
    let (one, two) = (prose(9000), prose(7000).to_uppercase());
    sandbox.write("text.txt", format!("{one}\n\n{two}"));
    let expected = sandbox.train("plain", "--steps 2");

    sandbox.write("folder/1.txt", format!("\u{feff}{}", one.replace('\n', "\r\n")));
    sandbox.write("folder/2.txt", two.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    sandbox.write("a.jsonl", [one, two].map(|text| serde_json::json!({ "body": text }).to_string()).join("\n"));
    let prepared = sandbox.run("prepare --data folder --out a.corpus --json").json();
    assert_eq!(
        (&prepared["corpus_hash"], &prepared["bytes"]),
        (&sandbox.summary("plain")["corpus_hash"], &16_002.into())
    );

    let forms = ["folder", "folder", "folder/1.txt folder/2.txt", "a.jsonl --text-field body", "a.corpus", "-"];
    for (number, data) in forms.iter().enumerate() {
        let flags = QUICK.replace("text.txt", data);
        let mut command = sandbox.command(&format!("train {flags} --steps 2 --out folder/run-{number} --json"));
        let run = Process::start(command.stdin(File::open(sandbox.path("text.txt")).unwrap())).wait();
        assert_eq!(run.json()["weights_hash"], *expected, "{data}");
    }
    let cached = std::fs::read_dir(sandbox.path("cache/corpora")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(cached.filter(|name| name.to_string_lossy().ends_with(".corpus")).count(), 1);
}

#[test]
fn a_runs_own_files_and_its_valid_text_are_not_its_data() {
    let sandbox = Sandbox::new();
    sandbox.write("valid.txt", "other words altogether");
    let mut command =
        sandbox.command(&format!("train {} --valid valid.txt --out run --steps 2", QUICK.replace("text.txt", ".")));
    for _ in 0..2 {
        let log = File::options().create(true).append(true).open(sandbox.path("train.log")).unwrap();
        assert!(command.stdout(log.try_clone().unwrap()).stderr(log).status().unwrap().success());
    }
    assert_eq!(sandbox.summary("run")["corpus_hash"], *blake3::hash(prose(60_000).as_bytes()).to_hex());
}

#[test]
fn raw_takes_the_bytes_as_they_are() {
    let sandbox = Sandbox::new();
    let text = "\u{feff}one\r\ntwo";
    sandbox.write("a.txt", text);
    let hash = |flags: &str| {
        sandbox.run(&format!("prepare --data a.txt --out a.corpus --json {flags}")).json()["corpus_hash"].clone()
    };
    assert_eq!(hash("--raw"), *blake3::hash(text.as_bytes()).to_hex());
    assert_eq!(hash(""), *blake3::hash(b"one\ntwo").to_hex());
}
