//! JSON lines and Parquet.

use std::sync::Arc;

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
fn pythons_nan_is_null() {
    let lines = [r#"{"low": -Infinity, "text": "\"NaN\" \\", "score": NaN}"#, r#"{"text": NaN}"#].join("\n");
    assert_eq!(read("a.json", lines), r#""NaN" \"#);
}

#[test]
fn other_json_is_text() {
    for text in ["{\n  \"text\": \"a setting\"\n}\n", "{\"name\": {\"text\": 1}}\n", "[1, 2]"] {
        assert_eq!(read("package.json", text), text);
    }
    assert_eq!(read("a.txt", LINES), LINES);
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
    let desk = Desk::new();
    desk.write("a.jsonl", r#"{"text": "one", "content": "two"}"#);
    assert_eq!(desk.text(&["a.jsonl"]), "one");
    let sources = Sources { text_field: Some("content".into()), ..desk.sources(&["a.jsonl"]) };
    assert_eq!(desk.cache().build(&sources).unwrap().as_ref(), b"two");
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
    let (desk, file) = (Desk::new(), parquet("text", Compression::UNCOMPRESSED));
    let refusals = (0..file.len()).filter(|&at| {
        desk.write("a.parquet", [&file[..at], &[0x7f], &file[at + 1..]].concat());
        matches!(desk.sources(&["a.parquet"]).prepare(&desk.path("out")), Err(Error::Input(_)))
    });
    assert!(refusals.count() > file.len() / 4);
}
