//! Prompts and their columns, from every format of records.

use brood_corpus::{Dataset, Prompt, Purpose};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::*;

fn dataset(path: PathBuf) -> Dataset {
    Dataset::read(&[path], "prompt", Purpose::Training).unwrap()
}

fn dataset_of(name: &str, bytes: impl AsRef<[u8]>) -> Dataset {
    dataset(Sandbox::new().write(name, bytes))
}

/// Each example as an object, with nulls left out.
fn rows(dataset: &Dataset) -> Value {
    let row = |example: &std::sync::Arc<brood_corpus::Example>| {
        let columns = dataset.columns().iter().filter_map(|name| Some((name.as_str(), example.column(name)?)));
        let fields = columns.chain([("prompt", example.prompt_json())]);
        Value::from_iter(fields.map(|(name, value)| (name, serde_json::from_str::<Value>(value.as_json()).unwrap())))
    };
    dataset.examples().iter().map(row).collect()
}

fn column(dataset: &Dataset, name: &str) -> Vec<String> {
    let values = dataset.examples().iter().map(|example| example.column(name));
    values.map(|value| value.map_or("null", |value| value.as_json()).to_owned()).collect()
}

#[track_caller]
fn assert_bad(name: &str, bytes: impl AsRef<[u8]>, start: &str) {
    let sandbox = Sandbox::new();
    let error = Dataset::read(&[sandbox.write(name, bytes)], "prompt", Purpose::Training).unwrap_err();
    let message = sandbox.message(error);
    assert!(message.starts_with(start), "{message}");
}

#[test]
fn every_format_gives_what_datasets_reads_and_one_hash() {
    let expected: Value = serde_json::from_slice(&fs::read(fixture("expected.json")).unwrap()).unwrap();
    let hash = dataset(fixture("expected.json")).hash();
    for name in ["verl.parquet", "verl.jsonl", "verl.feather", "saved", "saved/train"] {
        let read = dataset(fixture(name));
        assert_eq!((rows(&read), read.hash()), (expected.clone(), hash), "{name}");
    }
    for name in ["verl.parquet", "verl.jsonl", "verl.feather", "expected.json"] {
        let bytes = fs::read(fixture(name)).unwrap();
        assert_eq!(dataset_of(&format!("{name}.gz"), gzip(&bytes)).hash(), hash, "{name}");
        assert_eq!(dataset_of("unnamed", zstd(&bytes)).hash(), hash, "{name}");
    }
}

#[test]
fn arrows_types_become_json() {
    let read = dataset(fixture("types.parquet"));
    let expected = [
        ("bytes", r#""/wA=""#),
        ("category", r#""easy""#),
        ("date", r#""2024-02-29""#),
        ("decimal", "123456789012345678901234567890"),
        ("f32", "0.10000000149011612"),
        ("json", r#"{"a":[1,"b"]}"#),
        ("map", r#"{"k":1}"#),
        ("nan", "null"),
        ("time", r#""2024-02-29T12:30:00+00:00""#),
        ("u64", "18446744073709551615"),
    ];
    for (name, value) in expected {
        assert_eq!(column(&read, name), [value], "{name}");
    }
}

#[test]
fn a_dataset_dict_gives_the_split_that_suits_the_purpose() {
    let saved = [fixture("saved")];
    let (train, valid) = Dataset::read_with_valid(&saved, &saved, "prompt").unwrap();
    assert_eq!(column(&train, "text").len(), 3);
    assert_eq!(column(&valid.unwrap(), "text"), [r#""Document 4""#]);
    assert!(train.examples()[2].place().to_string().ends_with("train/data-00001-of-00002.arrow: row 1"));

    let sandbox = Sandbox::new();
    sandbox.write("d/dataset_dict.json", r#"{"splits": ["easy", "hard"]}"#);
    assert!(sandbox.refusal(&["d"]).ends_with("pass the folder of one, such as d/easy"));
    sandbox.write("d/easy/dataset_info.json", "{}");
    sandbox.write("d/easy/state.json", r#"{"_data_files": [{"filename": "gone.arrow"}]}"#);
    assert!(sandbox.refusal(&["d/easy"]).starts_with("d/easy/gone.arrow: No such file"));
}

#[test]
fn json_may_be_laid_out_in_many_ways() {
    let expected = json!([{"prompt": "é", "n": 1}, {"prompt": "b", "n": 2.5}]);
    let pretty = |value: &Value| serde_json::to_string_pretty(value).unwrap();
    let layouts = [
        format!("{}\n{}", expected[0], expected[1]),
        format!("\u{feff}{}\r\n\r\n\u{feff}{}\r\u{1a}", expected[0], expected[1]),
        format!("{}{}", pretty(&expected[0]), pretty(&expected[1])),
        format!("[{}]\n[]\n[{}]", expected[0], expected[1]),
        pretty(&expected),
        pretty(&json!({"version": [1], "data": expected})),
        json!({"problems": expected}).to_string(),
        r#"[{"n": 1, "prompt": "\u00e9", "x": NaN}, {"prompt": "a", "prompt": "b", "n": 25E-1}]"#.into(),
    ];
    let hash = dataset_of("a.json", &layouts[0]).hash();
    for layout in layouts {
        for bytes in [utf16(&layout, u16::to_le_bytes), layout.clone().into_bytes()] {
            let read = dataset_of("a.txt", bytes);
            assert_eq!((rows(&read), read.hash()), (expected.clone(), hash), "{layout}");
        }
    }
    assert_eq!(rows(&dataset_of("a.json", r#"["a", "b"]"#)), json!([{"prompt": "a"}, {"prompt": "b"}]));
}

#[test]
fn values_keep_their_digits_and_the_order_of_their_keys() {
    let record = r#"{"prompt": "a", "x": {"z": -123456789012345678901234567890, "a": [1.0, "\/ \" \ud83d", true]}}"#;
    let expected = "{\"z\":-123456789012345678901234567890,\"a\":[1.0,\"/ \\\" \u{fffd}\",true]}";
    assert_eq!(column(&dataset_of("a.jsonl", record), "x"), [expected]);
}

#[test]
fn a_chat_keeps_what_its_messages_have() {
    let chat = json!([
        {"role": "user", "name": null, "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "tool_calls": [1]},
        {"role": "tool", "content": "c"},
    ]);
    let read = dataset_of("a.jsonl", format!("{}\n{chat}", json!({"prompt": chat})));
    for example in read.examples() {
        let Prompt::Chat(messages) = example.prompt() else { panic!("not a chat") };
        let turns: Vec<_> = messages.iter().map(|turn| (&*turn.role, &*turn.content, turn.extra.len())).collect();
        assert_eq!(turns, [("user", "ab", 0), ("assistant", "", 1), ("tool", "c", 0)]);
    }
}

#[test]
fn a_prompt_field_of_another_name_is_a_column_too() {
    let sandbox = Sandbox::new();
    let read = Dataset::read(&[sandbox.write("a.csv", "q,prompt,a\n12,x,3\n")], "q", Purpose::Training).unwrap();
    assert_eq!(rows(&read), json!([{"prompt": "12", "q": "12", "a": 3}]));
}

#[test]
fn a_bad_record_is_named_with_its_line() {
    let bad_third_line = |line: &str, cause: &str| {
        assert_bad("a.jsonl", format!("{{\"prompt\": \"a\"}}\r\n\r\n{line}\n\"b\""), &format!("a.jsonl:3: {cause}"));
    };
    bad_third_line(r#"{"id": 1}"#, r#"no "prompt" field (found "id"); the records before it have one"#);
    bad_third_line(r#"{"prompt": null}"#, r#"the prompt in "prompt" is null"#);
    bad_third_line(r#"{"prompt": " "}"#, r#"the prompt in "prompt" is empty"#);
    bad_third_line(r#"{"prompt": [1]}"#, r#"the prompt in "prompt" is an array that starts with the number 1"#);
    bad_third_line(r#"{"prompt": [{"from": "human"}]}"#, r#"the prompt in "prompt" has a bad message 1: a message"#);
    bad_third_line(r#"[{"role": "user", "content": [{"type": "image"}]}]"#, r#"the prompt in "prompt" has a bad"#);
    bad_third_line(r#"{"prompt": "cut"#, "bad JSON at column 15: EOF while parsing a string");
    bad_third_line(r#"{"prompt": "open""#, "bad JSON in the record that starts here: expected `,` or `}` on line 4");
    bad_third_line("// A comment", "bad JSON: it has no comments");
    bad_third_line("{“prompt”: 1}", "bad JSON at column 2: key must be a string");
    bad_third_line(&"[".repeat(100_000), "the record is nested more than 100 deep");
    assert_bad("a.json", "[\n\"a\",\n{\"q\": 1}]", "a.json:3: item 2: no \"prompt\" field");
    assert_bad("a.json", "{\n\"data\": [\n\"a\",\n7]}", "a.json:4: item 2: the prompt");
    assert_bad("a.json", r#"["a", "b""#, "a.json:1: bad JSON: the file is cut short after item 2");
    assert_bad("a.json", r#"["a" "b"]"#, "a.json:1: bad JSON: expected `,` or `]` after item 1");
    assert_bad("a.json", r#"["a",]"#, "a.json:1: bad JSON: a trailing comma");
    assert_bad("a.json", "[]", "a.json: no prompts");
    assert_bad("a.txt", "Once upon a time", "a.txt: this is not JSON lines");
    let advice = r#"a.jsonl:1: no "prompt" field (found "id", "question"); pass --prompt-field question"#;
    assert_bad("a.jsonl", r#"{"id": "7", "question": "a"}"#, advice);
}

#[test]
fn tables_may_be_saved_in_many_ways() {
    let expected = json!([{"prompt": "a, \"b\"\nc", "n": 1}, {"prompt": "é", "n": 2}]);
    let csv = "prompt,n\n\"a, \"\"b\"\"\nc\",1\né,2\n";
    let files = [
        ("a.csv", csv.into()),
        ("pipe", csv.into()),
        ("a.csv.xz", xz(csv)),
        ("windows.csv", format!("\u{feff}{}", csv.replace('\n', "\r\n")).into()),
        ("mac.csv", csv.trim_end().replace('\n', "\r").into()),
        ("excel.txt", utf16("\u{feff}prompt\tn\r\n\"a, \"\"b\"\"\nc\"\t1\r\né\t2\r\n", u16::to_le_bytes)),
        ("german.csv", "sep=;\n\n n ; prompt;\n1;\"a, \"\"b\"\"\nc\";\n;;\n 2;é\n".into()),
        ("pandas.tsv", "\tprompt\tn\n0\t\"a, \"\"b\"\"\nc\"\t1\n1\té\t2\n".into()),
        ("spaced.csv", "n, Prompt\n1, \"a, \"\"b\"\"\nc\"\n2, é\n".into()),
        ("joined.csv", csv.replace("é", "\u{feff}prompt,n\né").into()),
    ];
    for (name, bytes) in files {
        assert_eq!(rows(&dataset_of(name, bytes)), expected, "{name}");
    }
}

#[test]
fn columns_of_csv_get_the_types_that_datasets_gives() {
    let long = "123456789012345678901234567890";
    let cases = [
        (["1", " -2", "+3"], ["1", "-2", "3"]),
        (["1", "", "NA"], ["1", "null", "null"]),
        (["1", "2.50", "1e3"], ["1.0", "2.5", "1000.0"]),
        (["True", "FALSE", ""], ["true", "false", "null"]),
        (["1", "1/2", ""], [r#""1""#, r#""1/2""#, "null"]),
        (["None", "a", "inf"], [r#""None""#, r#""a""#, r#""inf""#]),
        (["007", "123", "1"], [r#""007""#, r#""123""#, r#""1""#]),
        ([long, "0", "0.5"], [long, "0.0", "0.5"]),
    ];
    for (cells, expected) in cases {
        let csv = format!("prompt,x\n1,{}\n2,{}\n3,{}\n", cells[0], cells[1], cells[2]);
        let read = dataset_of("a.csv", csv);
        assert_eq!(column(&read, "x"), expected);
        assert_eq!(read.examples()[0].prompt_json().as_json(), r#""1""#);
    }
}

#[test]
fn held_out_prompts_have_the_same_columns_and_types_and_are_not_trained_on() {
    let sandbox = Sandbox::new();
    sandbox.write("data/train.csv", "prompt,answer,hint\na,1/2,h\n");
    sandbox.write("data/README.md", "# Sums");
    let valid = sandbox.write("data/valid.csv", "prompt,answer\nb,3\n");
    let (train, valid) = Dataset::read_with_valid(&[sandbox.path("data")], &[valid], "prompt").unwrap();
    let valid = valid.unwrap();
    assert_eq!(rows(&train), json!([{"prompt": "a", "answer": "1/2", "hint": "h"}]));
    assert_eq!(rows(&valid), json!([{"prompt": "b", "answer": "3"}]));
    assert_eq!(valid.columns(), ["answer", "hint"]);
}

#[test]
fn a_bad_row_is_named_with_its_line() {
    let bad_fourth_line = |line: &[u8], cause: &str| {
        assert_bad("a.csv", [b"prompt,n\n\"a\nb\",1\n", line, b"\nc,3\n"].concat(), &format!("a.csv:4: {cause}"));
    };
    bad_fourth_line(b"a, b,2", "the header has 2 cells, but this row has 3");
    bad_fourth_line(b"a", "the header has 2 cells, but this row has 1");
    bad_fourth_line(b"\"open,2", "a quote is never closed");
    bad_fourth_line(b"\"Hi,\" he said,2", "cell 1 goes on after its closing quote");
    bad_fourth_line(b"caf\xe9,2", "the row is not UTF-8");
    bad_fourth_line(b"[{'role': 'user'}],2", "the prompt in \"prompt\" is messages written out as text");
    assert_bad("a.csv", "Report\n\nprompt;n\na;1", "a.csv:3: this looks like the header");
    assert_bad("a.csv", "prompt,n,n\na,1,2", "a.csv:1: two columns are named \"n\"");
}

#[test]
fn a_cut_or_damaged_binary_file_never_panics() {
    let sandbox = Sandbox::new();
    let read = |bytes: &[u8]| Dataset::read(&[sandbox.write("a", bytes)], "prompt", Purpose::Training);
    for name in ["verl.parquet", "saved/test/data-00000-of-00001.arrow"] {
        let file = fs::read(fixture(name)).unwrap();
        let mut refusals = 0;
        for at in (0..file.len()).rev().step_by(8) {
            assert!(matches!(read(&file[..at]), Err(Error::Input(_))), "{name} cut to {at} bytes");
            refusals += usize::from(read(&[&file[..at], &[0x7f], &file[at + 1..]].concat()).is_err());
        }
        assert!(refusals > file.len() / 64, "{name}");
    }
}

#[test]
fn version_1_of_the_stored_form_is_read_and_checked() {
    let hash = blake3::hash(b"\"2 + 2 =\",\"answer\":4\n").to_hex();
    let stored = format!(
        "{{\"format\":\"brood-dataset\",\"version\":1,\"hash\":\"{hash}\",\"columns\":[\"answer\"],\"files\":[\"a.csv\"]}}\n\
         {{\"file\":0,\"at\":{{\"line\":2}},\"prompt\":\"2 + 2 =\",\"columns\":{{\"answer\":4}}}}\n"
    );
    let read = Dataset::from_bytes(stored.as_bytes()).unwrap();
    assert_eq!(read.hash(), dataset_of("b.csv", "answer,prompt\n4,2 + 2 =").hash());
    assert_eq!(read.examples()[0].place().to_string(), "a.csv:2");
    assert_eq!(read.to_bytes(), stored.as_bytes());
    let refusal =
        |from: &str, to: &str| Dataset::from_bytes(stored.replace(from, to).as_bytes()).unwrap_err().to_string();
    assert!(refusal(":4}", ":5}").contains("do not match their hash"));
    assert!(refusal("\"version\":1", "\"version\":2").contains("upgrade brood"));
    assert!(refusal("\"file\":0", "\"file\":1").contains("damaged"));
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_cells_survive_csv_json_and_storage(cells in prop::collection::vec("x[\",;\\\\\n\t\\]}é🙂 a]{0,1500}", 1..5)) {
        let quoted = |cell: &String| format!("\"{}\"", cell.replace('"', "\"\""));
        let csv: String = cells.iter().map(|cell| format!("{0},{0}\n", quoted(cell))).collect();
        let expected: Value = cells.iter().map(|cell| json!({"prompt": cell, "copy": cell})).collect();
        let from_csv = dataset_of("a.csv", format!("prompt,copy\n{csv}"));
        let from_json = dataset_of("a.json", expected.to_string());
        prop_assert_eq!(from_csv.hash(), from_json.hash());
        prop_assert_eq!(rows(&Dataset::from_bytes(&from_csv.to_bytes()).unwrap()), expected);
    }
}
