//! JSON lines: an object a line, with its document in one field.

use std::fmt;
use std::io::{self, BufRead};
use std::path::Path;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::documents::{BOM, Documents};
use crate::error::{Error, Result};
use crate::head::Stream;

/// A line is held in memory whole.
const LONGEST_LINE: usize = 256 << 20;
/// How many of an object's other fields a message names.
const FIELDS_NAMED: usize = 12;

/// Adds each line's document, and returns how many were null.
pub(crate) fn read(path: &Path, mut stream: Stream, field: &str, documents: &mut Documents<'_>) -> Result<u64> {
    let (mut line, mut after_return, mut nulls) = (Vec::new(), false, 0);
    for number in 1.. {
        if !next_line(&mut stream, &mut line, &mut after_return).map_err(|cause| Error::line(path, number, cause))? {
            break;
        }
        // Files that were joined end to end have a BOM on later lines too.
        let json = line.strip_prefix(BOM).unwrap_or(&line);
        if !json.trim_ascii().is_empty() {
            let found = document(json, field).or_else(|cause| match without_nan(json) {
                standard if standard == json => Err(cause),
                standard => document(&standard, field),
            });
            match found.map_err(|cause| Error::line(path, number, cause))? {
                Some(text) => documents.add(&text)?,
                None => nulls += 1,
            }
        }
    }
    Ok(nulls)
}

/// Reads up to a line feed, a carriage return or both, and tells whether there was a line.
fn next_line(stream: &mut Stream, line: &mut Vec<u8>, after_return: &mut bool) -> io::Result<bool> {
    line.clear();
    if std::mem::take(after_return) && stream.fill_buf()?.starts_with(b"\n") {
        stream.consume(1);
    }
    loop {
        let bytes = stream.fill_buf()?;
        if bytes.is_empty() {
            return Ok(!line.is_empty());
        }
        let end = memchr::memchr2(b'\n', b'\r', bytes);
        let len = end.unwrap_or(bytes.len());
        if line.len() + len > LONGEST_LINE {
            return Err(io::Error::other(format!("the line is longer than {} MiB; split it", LONGEST_LINE >> 20)));
        }
        line.extend_from_slice(&bytes[..len]);
        *after_return = bytes.get(len) == Some(&b'\r');
        stream.consume(len + usize::from(end.is_some()));
        if end.is_some() {
            return Ok(true);
        }
    }
}

/// The text in a line's `field`, unless that is null.
fn document(json: &[u8], field: &str) -> std::result::Result<Option<Vec<u8>>, String> {
    let json = std::str::from_utf8(json).map_err(|_| "the line is not UTF-8; save the file as UTF-8")?;
    if json.trim_start().starts_with('[') {
        return Err(ARRAY.into());
    }
    let (mut record, mut parser) = (Record::new(field), serde_json::Deserializer::from_str(json));
    parser.deserialize_map(&mut record).and_then(|()| parser.end()).map_err(|cause| {
        let message = cause.to_string();
        let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
        match cause.is_data() {
            true => shortened(message),
            false => format!("bad JSON at column {}: {message}; each line must be one whole object", cause.column()),
        }
    })?;
    record.text.ok_or_else(|| missing("field", field, &record.others))
}

/// Python writes `NaN` and `Infinity` where JSON has no such numbers. This makes them null.
fn without_nan(mut json: &[u8]) -> Vec<u8> {
    let (mut standard, mut quoted) = (Vec::with_capacity(json.len()), false);
    while let Some(&byte) = json.first() {
        let words = ["NaN", "Infinity", "-Infinity"];
        let word = words.iter().find(|word| !quoted && json.starts_with(word.as_bytes()));
        let len = word.map_or(if byte == b'\\' { json.len().min(2) } else { 1 }, |word| word.len());
        standard.extend_from_slice(if word.is_some() { b"null" } else { &json[..len] });
        quoted ^= byte == b'"';
        json = &json[len..];
    }
    standard
}

fn shortened(message: &str) -> String {
    match message.rsplit_once(", expected ") {
        Some((found, expected)) if found.len() > 80 => format!("{found:.80}…, expected {expected}"),
        _ => message.to_owned(),
    }
}

const ARRAY: &str = "a JSON array, not an object a line; convert the file with `jq -c '.[]'`";

/// Says that a record has no `field`, and which it has.
pub(crate) fn missing(kind: &str, field: &str, found: &[String]) -> String {
    let likely = |name: &&String| {
        ["text", "content", "body", "document", "code", field].iter().any(|usual| name.eq_ignore_ascii_case(usual))
    };
    let guess = found.iter().find(likely).or(found.first().filter(|_| found.len() == 1));
    let names: Vec<_> = found.iter().take(FIELDS_NAMED).map(|name| format!("{name:?}")).collect();
    let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    format!("no {field:?} {kind} (found {names}); pass --text-field {}", guess.map_or("NAME", String::as_str))
}

/// Whether a file whose name does not tell holds JSON lines. Any other JSON, such as a project's settings, is text.
pub(crate) fn detect(head: &[u8], field: &str) -> io::Result<bool> {
    // Whether the object has the field, and whether it is whole.
    let first_object = |json: &[u8]| {
        let mut record = Record::new(field);
        let parsed = serde_json::Deserializer::from_slice(json).deserialize_map(&mut record);
        (record.has_field, parsed.is_ok())
    };
    let head = head.trim_ascii_start();
    if !head.starts_with(b"{") && !head.starts_with(b"[") {
        return Ok(false);
    }
    let head = without_nan(head);
    if head.strip_prefix(b"[").is_some_and(|rest| first_object(rest).0) {
        return Err(io::Error::other(ARRAY));
    }
    let mut lines = head.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.trim_ascii().is_empty());
    let (has_field, whole) = first_object(lines.next().unwrap_or_default());
    Ok(has_field || (whole && lines.next().is_some_and(|line| line.starts_with(b"{"))))
}

/// What one object holds. Its other values are skipped, and never built.
struct Record<'a> {
    field: &'a str,
    has_field: bool,
    text: Option<Option<Vec<u8>>>,
    others: Vec<String>,
}

impl<'a> Record<'a> {
    fn new(field: &'a str) -> Self {
        Self { field, has_field: false, text: None, others: Vec::new() }
    }
}

impl<'de> Visitor<'de> for &mut Record<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an object with a {:?} field", self.field)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            if key == self.field {
                self.has_field = true;
                self.text = Some(map.next_value_seed(Text(self.field))?);
            } else {
                map.next_value::<IgnoredAny>()?;
                self.others.extend((self.others.len() < 4 * FIELDS_NAMED).then_some(key));
            }
        }
        Ok(())
    }
}

/// A string or null, in the named field.
struct Text<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for Text<'_> {
    type Value = Option<Vec<u8>>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> std::result::Result<Self::Value, D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Text<'_> {
    type Value = Option<Vec<u8>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a string in {:?}; pass --text-field with a field that holds the text", self.0)
    }

    fn visit_none<E: de::Error>(self) -> std::result::Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> std::result::Result<Self::Value, D::Error> {
        // As bytes, a string may hold half of a surrogate pair, which scraped text that was cut short often does.
        deserializer.deserialize_bytes(self)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> std::result::Result<Self::Value, E> {
        let mut text = bytes.to_vec();
        for at in memchr::memchr_iter(0xed, bytes) {
            if let Some(half @ [_, 0xa0..=0xbf, _]) = text.get_mut(at..at + 3) {
                half.copy_from_slice("\u{fffd}".as_bytes());
            }
        }
        Ok(Some(text))
    }
}
