//! A file of prompts: one to a line, or JSON.

mod record;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use brood_models::Prompt;
use serde_json::Value;

use crate::failure::{Failure, Result};
use crate::screen::log;

/// The file is held in memory whole, and so are its prompts.
const LARGEST_FILE: u64 = 256 << 20;
const MOST_PROMPTS: usize = 1_000_000;

#[derive(Debug)]
pub struct Entry {
    pub prompt: Prompt,
    /// The record's own `id`, which its answer repeats.
    pub id: Option<Value>,
    pub place: Place,
}

/// Where a prompt stands in its file, counted from 1.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Line(usize),
    /// Of the one JSON array that the file holds.
    Item(usize),
}

impl Place {
    pub fn failure(self, path: &Path, cause: impl Display) -> Failure {
        match self {
            Self::Line(line) => Failure::Usage(format!("{}:{line}: {cause}", path.display())),
            Self::Item(item) => Failure::file(path, format!("item {item}: {cause}")),
        }
    }
}

/// At least one prompt. `field` names where a JSON object has its prompt.
pub fn read(path: &Path, field: Option<&str>) -> Result<Vec<Entry>> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if ["csv", "tsv", "xlsx", "parquet"].contains(&&*extension) {
        return Err(Failure::file(path, "a table; export its prompts one to a line as .txt, or as JSON lines"));
    }
    let text = read_text(path).map_err(|cause| Failure::file(path, cause))?;
    let entries =
        if field.is_some() || is_json(&text, &extension) { from_json(path, &text, field)? } else { from_lines(&text) };
    match entries.len() {
        0 => Err(Failure::file(path, "it has no prompts")),
        1..=MOST_PROMPTS => Ok(entries),
        _ => Err(Failure::file(path, format!("it has more than {MOST_PROMPTS} prompts; split it"))),
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take(LARGEST_FILE + 1).read_to_end(&mut bytes)? as u64 > LARGEST_FILE {
        return Err(io::Error::other("it is larger than the limit of 256 MiB; split it"));
    }
    if let [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] | [b'P', b'K', 3, 4, ..] = bytes[..]
    {
        return Err(io::Error::other("it is compressed; unpack it, or pipe it unpacked into --prompts -"));
    }
    // Files that were joined end to end have a BOM on later lines too, and DOS programs end one with Ctrl-Z.
    let text = brood_corpus::clean_text(bytes)?.trim_end_matches('\u{1a}').replace("\n\u{feff}", "\n");
    if text.contains('\0') { Err(io::Error::other("it has NUL bytes, so it is not text")) } else { Ok(text) }
}

/// Its name decides, or else its start. Lines that are only in quotes are text in a `.txt` file, as dialogue may be.
fn is_json(text: &str, extension: &str) -> bool {
    let line = |line: &str| serde_json::from_str::<Value>(line).ok();
    let mut lines = text.lines().filter(|line| !line.trim().is_empty());
    let starts_object = text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    let is_array = |text: &str| text.trim_start().starts_with('[') && line(text).is_some();
    ["jsonl", "ndjson", "jsonlines", "json"].contains(&extension)
        || starts_object
        || lines.clone().next().is_some_and(is_array)
        || is_array(text)
        || (extension != "txt" && lines.all(|text| line(text).is_some_and(|value| value.is_string())))
}

fn from_lines(text: &str) -> Vec<Entry> {
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).take(MOST_PROMPTS + 1);
    lines
        .map(|(line, number)| Entry { prompt: Prompt::Text(line.into()), id: None, place: Place::Line(number) })
        .collect()
}

/// Values may be spread over lines, or be the items of one array.
fn from_json(path: &Path, text: &str, field: Option<&str>) -> Result<Vec<Entry>> {
    let (mut entries, mut ignored) = (Vec::new(), None);
    let mut add = |value: Value, place: Place| -> Result<()> {
        ignored = ignored.or_else(|| record::sampling_field(&value));
        let id = value.get("id").cloned();
        entries.push(Entry {
            prompt: record::prompt(value, field).map_err(|cause| place.failure(path, cause))?,
            id,
            place,
        });
        Ok(())
    };
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut line, mut counted) = (1, 0);
    for index in 0..=MOST_PROMPTS {
        let start = text.len() - text[values.byte_offset()..].trim_ascii_start().len();
        (line, counted) = (line + text[counted..start].matches('\n').count(), start);
        let Some(value) = values.next() else { break };
        let fix = r#"give one JSON value to a line, such as "text" or {"prompt": "text"}"#;
        match value.map_err(|cause| Place::Line(line).failure(path, format!("bad JSON: {cause}; {fix}")))? {
            Value::Array(items)
                if index == 0 && record::are_prompts(&items) && text[values.byte_offset()..].trim().is_empty() =>
            {
                items.into_iter().zip(1..).try_for_each(|(item, number)| add(item, Place::Item(number)))?;
            }
            value => add(value, Place::Line(line))?,
        }
    }
    if let Some(name) = ignored {
        log::warning(&format!(
            "{}: its {name:?} field is ignored; the flags sample every prompt alike",
            path.display()
        ));
    }
    Ok(entries)
}
