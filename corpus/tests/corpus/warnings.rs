//! What is read in a way that the user may not have meant is never read in silence.

use std::fmt::{Debug, Write as _};
use std::sync::{Arc, Mutex};

use brood_corpus::{Dataset, Purpose};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::*;

#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<String>>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, message: &dyn Debug| writeln!(self.0.lock().unwrap(), "{message:?}").unwrap());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Runs `read`, and checks that it warns of `expected`, or of nothing if that is empty.
#[track_caller]
fn assert_warns<T>(expected: &str, read: impl FnOnce() -> T) {
    // With a single subscriber, tracing would cache what another test's thread, which has none, says of a warning.
    let _second = tracing::Dispatch::new(Warnings::default());
    let warnings = Warnings::default();
    tracing::subscriber::with_default(warnings.clone(), read);
    let warnings = warnings.0.lock().unwrap();
    assert!(
        warnings.contains(expected) && warnings.is_empty() == expected.is_empty(),
        "{warnings:?}, not {expected:?}"
    );
}

#[test]
fn a_file_in_doubt_is_named() {
    let lines = "{\"text\": \"a\"}\n{\"text\": \"b\"}";
    let cases = [
        ("a.txt", lines, "a.txt", "a.txt: holds JSON records, but is taken whole"),
        ("d/a.json", r#"[{"output": "Hi"}]"#, "d", "a.json: holds JSON records"),
        ("d/a.json", r#"["a", "b"]"#, "d", "a.json: is a JSON array of strings"),
        ("a.json", "{\n\"text\": \"a\"}", "a.json", "a.json: holds JSON records"),
        ("a.json", r#"{"qa": [{"output": "Hi"}]}"#, "a.json", "a.json: is not a list of JSON records"),
        ("a.json", "```json\n[{\"text\": \"a\"}]\n```", "a.json", "a.json: is not a list of JSON records"),
        ("a.csv", "id,text\n1,a", "a.csv", "a.csv: is taken whole, with its header"),
        ("d/package.json", "{\n\"name\": \"a\"}", "d", ""),
        ("a.txt", "[Chapter 1]", "a.txt", ""),
    ];
    for (name, text, named, warning) in cases {
        let sandbox = Sandbox::new();
        sandbox.write(name, text);
        // The second time it comes from the cache.
        for _ in 0..2 {
            assert_warns(warning, || assert_eq!(sandbox.text(&[named]), text));
        }
    }
}

#[test]
fn plain_text_beside_records_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("d/README.md", "About");
    sandbox.write("d/a.jsonl", r#"{"body": "one"}"#);
    let sources = Sources { text_field: Some("body".into()), ..sandbox.sources(&["d"]) };
    assert_warns("README.md: taken whole as plain text, to which --text-field does not apply", || {
        assert_eq!(sandbox.cache().build(&sources).unwrap().as_ref(), b"About\n\none");
    });
}

#[test]
fn prompts_and_columns_in_doubt_are_named() {
    let cases = [
        ("a.csv", "prompt,n\na,1\nb,\"1,000\"\nc,3", r#"a.csv:3: "1,000" in the column "n" is not a plain number"#),
        ("a.csv", "prompt;n\na;0,5", r#"a.csv:2: "0,5" in the column "n" is not a plain number"#),
        ("a.csv", "prompt;n\na;7\nb;1.234", r#"a.csv:3: "1.234" in the column "n" is read as a fraction"#),
        ("a.csv", "prompt,system\na,b", "the \"system\" column goes to the rewards alone"),
        ("a.jsonl", "{\"prompt\": \"a\", \"n\": 1}\n{\"prompt\": \"b\"}", r#"a.jsonl:2: no "n" field, which 1 of 2"#),
        ("a.jsonl", r#"{"prompt": [{"role": "assistant", "content": "4"}]}"#, "a.jsonl:1: the prompt ends with"),
        ("a.csv", "prompt,n,day,list\na,1.5,2024-02-29,1 2\nb,2,,3 4", ""),
    ];
    for (name, text, warning) in cases {
        let sandbox = Sandbox::new();
        assert_warns(warning, || Dataset::read(&[sandbox.write(name, text)], "prompt", Purpose::Training).unwrap());
    }
}
