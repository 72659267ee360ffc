//! Corpora from records.

use std::sync::Arc;

use brood_corpus::{Purpose, ReaderVersion};
use parquet::basic::Compression;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;

use super::*;

const LINES: &str = "{\"id\": [1, {\"text\": 2}], \"text\": \"one\\r\\ntwo\"}\n{\"text\": \"caf\\u00e9\"}\n";
const JOINED: &str = "one\ntwo\n\ncafé";

#[test]
fn json_lines_are_read_however_they_were_saved() {
    for name in ["a.jsonl", "A.NDJSON", "a.json", "shard", "part.00001"] {
        assert_eq!(read(name, LINES), JOINED, "{name}");
    }
    assert_eq!(read("a.jsonl.zst", zstd(LINES)), JOINED);
    assert_eq!(read("c4.00000-of-01024.json.gz", gzip(LINES)), JOINED);
    assert_eq!(read("a.json", utf16(&format!("\u{feff}{LINES}"), u16::to_le_bytes)), JOINED);
    for line_end in ["\r\n", "\r", "\n \n", "\n\u{feff}", "\n{\"text\": null}\n{\"text\": \"\"}\n"] {
        assert_eq!(read("a.jsonl", LINES.replace('\n', line_end)), JOINED, "{line_end:?}");
    }
    assert_eq!(read("a.jsonl", LINES.trim_end()), JOINED);
}

#[test]
fn half_a_surrogate_pair_is_replaced() {
    assert_eq!(read("a.jsonl", r#"{"text": "\ud83d\ude42 ퟿ \ud83d"}"#), "🙂 ퟿ \u{fffd}");
}

#[test]
fn a_record_gives_the_same_text_wherever_it_stands() {
    let records = [
        ("{\"text\": \"bare\ttab\"}", "bare\ttab"),
        (r#"{"text": "first", "te\u0078t": "last"}"#, "last"),
        (r#"{"text": "a"} {"text": "b"}"#, "a\n\nb"),
        (r#"{"text": "\ud83d", "n": NaN}"#, "\u{fffd}"),
        (r#"{"meta": {"text": "inner"}, "text": "\u00e9"}"#, "é"),
    ];
    for (record, text) in records {
        assert_eq!(read("a.jsonl", [record; 3].join("\n")), [text; 3].join("\n\n"));
    }
    let lines = format!("{}{{}}", "{\"text\": \"a\"}\r\n".repeat(9999));
    assert_refused("a.jsonl", lines, "a.jsonl:10000: no \"text\" field");
}

#[test]
fn pythons_nan_is_null() {
    let lines = [r#"{"low": -Infinity, "text": "\"NaN\" \\", "score": NaN}"#, r#"{"text": NaN}"#].join("\n");
    assert_eq!(read("a.json", lines), r#""NaN" \"#);
}

#[test]
fn other_json_is_text() {
    for text in ["{\n  \"text\": \"a setting\"\n}\n", "{\"name\": {\"text\": 1}}\n", "[1, 2]"] {
        assert_eq!(read("package.json", text), text);
    }
    for text in [LINES, "[Chapter 1]\n", "{\\rtf1 a}", "[\"Hi,\" he said]", "[\"open"] {
        assert_eq!(read("a.txt", text), text);
    }
    assert_eq!(read("piped", "[\"Hi,\" he said]"), "[\"Hi,\" he said]");
}

#[test]
fn a_bad_line_is_named() {
    let refused = |line: &[u8], cause: &str| {
        let file = [b"{\"text\": \"fine\"}\r\n\r\n", line].concat();
        assert_refused("a.jsonl", file, &format!("a.jsonl:3: {cause}"));
    };
    refused(br#"{"id": 1, "content": ""}"#, r#"no "text" field (found "id", "content"); pass --text-field content"#);
    refused(br#"{"text": "cut"#, "bad JSON at column 13");
    refused(br#"{"text": "a"},"#, "bad JSON");
    refused(br#"{"text": 7}"#, r#""text" holds the number 7, not a string"#);
    refused(br#"{"text": [104]}"#, r#""text" holds an array, not a string"#);
    refused(b"{\"text\": \"caf\xe9\"}", "the record is not UTF-8");
    assert_refused("a.json", "{\"body\": \"a\"}\n{\"body\": \"b\"}", "a.json:1: no \"text\" field");
}

#[test]
fn the_field_can_be_chosen() {
    let sandbox = Sandbox::new();
    sandbox.write("a.jsonl", r#"{"text": "one", "content": "two"}"#);
    assert_eq!(sandbox.text(&["a.jsonl"]), "one");
    let sources = Sources { text_field: Some("content".into()), ..sandbox.sources(&["a.jsonl"]) };
    assert_eq!(sandbox.cache().build(&sources).unwrap().as_ref(), b"two");
}

/// The text of `name`, with `--text-field` if there is a `field`, or the message that refuses it.
fn try_read(sandbox: &Sandbox, name: &str, field: Option<&str>, reader: ReaderVersion) -> Result<String, String> {
    let sources = Sources { text_field: field.map(str::to_owned), reader, ..sandbox.sources(&[name]) };
    match sandbox.cache().build(&sources) {
        Ok(corpus) => Ok(String::from_utf8(corpus.as_ref().to_vec()).unwrap()),
        Err(error) => Err(sandbox.message(error)),
    }
}

#[test]
fn records_in_any_layout_give_their_documents_and_gave_the_whole_file_in_version_1() {
    let long = format!("{{\"pad\": \"{}\", \"text\": \"one\"}}\n{{\"text\": \"two\"}}", "x".repeat(200_000));
    let files = [
        ("a.json", r#"["one", null, "two"]"#, None),
        ("a.json", r#"[{"id": 1, "body": "one"}, {"body": "two"}]"#, Some("body")),
        ("a.json", r#"{"version": 2, "data": [{"text": "one"}, {"text": "two"}]}"#, None),
        ("a.json", "{\n \"text\": \"one\"\n}\n{\n \"text\": \"two\"\n}", None),
        ("a.json", r#"[{"meta": {"body": "one"}}, {"meta": null}, {"meta": {"body": "two"}}]"#, Some("meta.body")),
        ("shard", &long, None),
        ("c.jsonl.txt", "{\"body\": \"one\"}\n{\"body\": \"two\"}", Some("body")),
        ("a.csv", "id,text\n1,one\n2,\"two\"\n", Some("text")),
        ("a.tsv", "body\tid\none\t1\ntwo\t2\n", Some("body")),
        ("export.txt", "id;body\n1;one\n2;two\n", Some("body")),
    ];
    let sandbox = Sandbox::new();
    for (name, text, field) in files {
        for bytes in [text.into(), utf16(text, u16::to_be_bytes)] {
            sandbox.write(name, bytes);
            assert_eq!(try_read(&sandbox, name, field, ReaderVersion::LATEST).unwrap(), "one\n\ntwo", "{text:.99}");
            assert!(try_read(&sandbox, name, field, ReaderVersion::V1).unwrap() == text, "{text:.99}");
        }
    }
}

#[test]
fn a_field_that_was_named_is_obeyed_or_refused() {
    let files = [
        (
            "a.txt",
            "Once upon a time",
            r#"a.txt: plain text, and no records with a "body" field; leave out --text-field"#,
        ),
        (
            "a.csv",
            "id,words\n1,one",
            r#"a.csv:2: no "body" field (found "id", "words"); pass --text-field with one of"#,
        ),
        ("a.json", r#"["one"]"#, r#"a.json: item 1: found the string "one", not an object"#),
        ("a.json", "// Saved today\n[]", "a.json:1: bad JSON: it has no comments"),
        ("a.json", r#"{"name": "x"}"#, "a.json: plain text, and no records"),
        (
            "a.txt",
            "{\"text\": \"a\"}\n{\"text\": \"b\"}",
            r#"a.txt:1: no "body" field (found "text"); pass --text-field text"#,
        ),
    ];
    let sandbox = Sandbox::new();
    for (name, text, start) in files {
        sandbox.write(name, text);
        let message = try_read(&sandbox, name, Some("body"), ReaderVersion::LATEST).unwrap_err();
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn records_without_the_field_are_refused_where_named_and_are_text_among_source_code() {
    let alpaca = r#"[{"instruction": "Say hi", "output": "Hi", "id": 1}]"#;
    let advice = r#"pass --text-field with one of "instruction", "output""#;
    let sandbox = Sandbox::new();
    sandbox.write("src/a.json", alpaca);
    assert!(sandbox.refusal(&["src/a.json"]).ends_with(advice));
    let raw = Sources { raw: true, ..sandbox.sources(&["src/a.json"]) };
    assert_eq!(sandbox.cache().build(&raw).unwrap().as_ref(), alpaca.as_bytes());

    let package = "{\n \"files\": [\"a\"],\n \"contributors\": [{\"name\": \"A\"}]\n}";
    sandbox.write("src/package.json", package);
    assert_eq!(sandbox.text(&["src"]), format!("{alpaca}\n\n{package}"));
    assert_eq!(sandbox.text(&["src/package.json"]), package);
}

#[test]
fn the_advice_for_chats_names_no_field_that_would_be_refused() {
    let chat = r#"{"id": "7", "messages": [{"role": "user", "content": "Hi"}]}"#;
    let sandbox = Sandbox::new();
    sandbox.write("a.jsonl", chat);
    for field in [None, Some("messages")] {
        let message = try_read(&sandbox, "a.jsonl", field, ReaderVersion::LATEST).unwrap_err();
        assert!(message.ends_with(r#"jq -c '{text: (.messages | map(.content) | join("\n"))}'"#), "{message}");
    }
}

#[test]
fn a_saved_data_set_gives_the_documents_of_one_split() {
    let sandbox = Sandbox::new();
    let text =
        |sources: Sources| String::from_utf8(sandbox.cache().build(&sources).unwrap().as_ref().to_vec()).unwrap();
    for name in ["saved", "saved/train", "verl.feather", "verl.parquet"] {
        assert_eq!(text(Sources::new([fixture(name)])), "Document 1\n\nDocument 2\n\nDocument 3", "{name}");
    }
    assert_eq!(text(Sources { purpose: Purpose::Evaluation, ..Sources::new([fixture("saved")]) }), "Document 4");
    let metadata =
        ["dataset_info.json", "state.json"].map(|name| fs::read_to_string(fixture("saved/test").join(name)).unwrap());
    assert_eq!(
        text(Sources { reader: ReaderVersion::V1, ..Sources::new([fixture("saved/test")]) }),
        metadata.join("\n\n")
    );
}

/// Two row groups of the documents in [`JOINED`], each with a null after it.
fn parquet(column: &str, compression: Compression) -> Vec<u8> {
    let schema =
        parquet::schema::parser::parse_message_type(&format!("message m {{ optional binary {column} (UTF8); }}"));
    let properties = WriterProperties::builder().set_compression(compression).build();
    let mut writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema.unwrap()), Arc::new(properties)).unwrap();
    for text in ["one\r\ntwo", "café"] {
        let mut group = writer.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&[ByteArray::from(text)], Some(&[1, 0]), None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn parquet_is_read_with_each_usual_codec() {
    use Compression::*;
    let leveled = [GZIP(Default::default()), ZSTD(Default::default()), BROTLI(Default::default())];
    for codec in [UNCOMPRESSED, SNAPPY, LZ4, LZ4_RAW].into_iter().chain(leveled) {
        assert_eq!(read("a.parquet", parquet("text", codec)), JOINED, "{codec}");
    }
    assert_eq!(read("000000_0", parquet("text", SNAPPY)), JOINED);
    assert_eq!(read("a.parquet.gz", gzip(parquet("text", SNAPPY))), JOINED);
    // pandas's own examples name a file for the codec inside it.
    assert_eq!(read("a.parquet.gzip", parquet("text", leveled[0])), JOINED);
}

#[test]
fn bad_parquet_is_named() {
    let file = parquet("body", Compression::SNAPPY);
    assert_refused("a.parquet", &file, r#"a.parquet: no "text" column (found "body"); pass --text-field body"#);
    assert_refused("a.parquet", &file[..file.len() - 9], "a.parquet: broken Parquet file");
}

#[test]
fn no_damaged_byte_of_parquet_causes_a_panic() {
    let (sandbox, file) = (Sandbox::new(), parquet("text", Compression::UNCOMPRESSED));
    let refusals = (0..file.len()).filter(|&at| {
        sandbox.write("a.parquet", [&file[..at], &[0x7f], &file[at + 1..]].concat());
        matches!(sandbox.sources(&["a.parquet"]).prepare(&sandbox.path("out")), Err(Error::Input(_)))
    });
    assert!(refusals.count() > file.len() / 4);
}
