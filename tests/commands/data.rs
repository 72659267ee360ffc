//! The same text, however it comes, trains the same weights.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use serde_json::Value;

use crate::harness::{Process, QUICK, Sandbox, prose, wait_until};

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
    let cached = fs::read_dir(sandbox.path("cache/corpora")).unwrap().map(|entry| entry.unwrap().file_name());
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

#[test]
fn one_text_field_serves_the_data_and_the_valid_text() {
    let sandbox = Sandbox::new();
    sandbox.write("valid.csv", "id,body\n1,other words altogether\n");
    let train = |flags: &str| sandbox.run(&format!("train {QUICK} --steps 1 --out run --text-field body {flags}"));
    train("").exits(2).says("leave out --text-field");
    train("--valid text.txt").exits(2).says("leave out --text-field");
    train("--valid valid.csv").exits(0).says("22 held out").says("text.txt: taken whole as plain text");
}

#[test]
fn a_run_of_the_first_release_resumes_over_json_that_it_took_as_text() {
    let sandbox = Sandbox::new();
    sandbox.write("a.json", serde_json::json!([{ "output": prose(9000) }]).to_string());
    let train = format!("train {} --steps 2 --json", QUICK.replace("text.txt", "a.json"));
    sandbox.run(&format!("{train} --out run")).exits(2).says("pass --text-field output");
    // That release read this file as --raw still does, and stored no reader.
    let expected = sandbox.run(&format!("{train} --raw --out run")).json()["weights_hash"].take();
    let mut manifest: Value = serde_json::from_slice(&fs::read(sandbox.path("run/run.json")).unwrap()).unwrap();
    manifest.as_object_mut().unwrap().remove("reader").unwrap();
    sandbox.write("run/run.json", manifest.to_string());
    fs::remove_file(sandbox.path("run/summary.json")).unwrap();
    assert_eq!(sandbox.run(&format!("{train} --out run")).json()["weights_hash"], expected);
}

#[test]
fn a_prepared_corpus_that_changes_stops_the_run_and_leaves_no_wrong_step() {
    // The run must last long enough to be frozen before its end, also on a busy machine.
    let train = format!("train {} --steps 1000 --json", QUICK.replace("text.txt", "a.corpus"));
    let mut expected = None;
    for cause in ["was overwritten", "was cut short"] {
        let sandbox = Sandbox::new();
        sandbox.run("prepare --data text.txt --out a.corpus").exits(0);
        let whole = fs::read(sandbox.path("a.corpus")).unwrap();
        let finish = |out: &str| sandbox.run(&format!("{train} --out {out}")).json()["weights_hash"].take();
        let expected = expected.get_or_insert_with(|| finish("undisturbed"));

        let mut run = sandbox.start(&format!("{train} --out run"));
        wait_until("some steps", || sandbox.steps("run") >= 2);
        run.freeze();
        let file = File::options().write(true).open(sandbox.path("a.corpus")).unwrap();
        match cause {
            "was overwritten" => file.write_all_at(&whole[64..].to_ascii_uppercase(), 64).unwrap(),
            _ => file.set_len(100).unwrap(),
        }
        run.signal("CONT");
        run.wait().exits(2).says(&format!("a.corpus: the prepared corpus {cause}"));

        sandbox.write("a.corpus", whole);
        assert_eq!(finish("run"), *expected, "{cause}");
    }
}
