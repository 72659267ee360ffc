//! A file of prompts: one to a line, or records in any format.

mod record;

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use brood_corpus::records::{Body, Format, Json, Place, Position, Record, Wanted};
use brood_corpus::{DataFile, Purpose, saved_dataset_files};
use brood_models::Prompt;
use serde::de::IgnoredAny;

use crate::failure::{Failure, Result};
use crate::screen::log;

/// The prompts are held in memory, and so is a file whose name does not tell its format.
const MAX_BYTES: usize = 256 << 20;
const MAX_PROMPTS: usize = 1_000_000;

#[derive(Debug)]
pub struct Entry {
    pub prompt: Prompt,
    /// The record's own `id`, which its answer repeats.
    pub id: Option<Json>,
    pub place: Place,
}

/// At least one prompt. `field` names where a record has its prompt.
pub fn read(path: &Path, field: Option<&str>) -> Result<Vec<Entry>> {
    let mut reader = Reader { path, field, entries: Vec::new(), bytes: 0, ignored_field: None };
    let files = saved_dataset_files(path, Purpose::Evaluation)?.unwrap_or_else(|| vec![path.to_owned()]);
    for file in &files {
        reader.add_file(DataFile::open(file)?)?;
    }
    if let Some(name) = reader.ignored_field {
        let path = path.display();
        log::warning(&format!("{path}: its {name:?} field is ignored; the flags sample every prompt alike"));
    }
    if reader.entries.is_empty() {
        return Err(Failure::file(path, "it has no prompts"));
    }
    Ok(reader.entries)
}

struct Reader<'a> {
    path: &'a Path,
    field: Option<&'a str>,
    entries: Vec<Entry>,
    /// What the entries took as JSON.
    bytes: usize,
    ignored_field: Option<&'static str>,
}

impl Reader<'_> {
    fn add_file(&mut self, file: DataFile) -> Result<()> {
        if let Some(what) = file.unsupported_format() {
            return Err(Failure::file(self.path, format!("this is {what}")));
        }
        let wanted = match self.field {
            Some(field) => Wanted::any_of(&[field]),
            None => Wanted::any_of(&record::FIELDS),
        };
        let format = match file.declared_format() {
            Some(format) => Some(format),
            None if file.extension() == Some("json") => Some(Format::Json),
            None if self.field.is_some() => file.guess_format(&wanted).or(Some(Format::Json)),
            None => None,
        };
        if let Some(format) = format {
            return self.add_records(file, format, &wanted);
        }
        let is_txt = file.extension() == Some("txt");
        let text = read_text(file).map_err(|cause| Failure::file(self.path, cause))?;
        if is_json(&text, is_txt) {
            return self.add_records(DataFile::from_text(self.path, text), Format::Json, &wanted);
        }
        let path: Arc<Path> = self.path.into();
        for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
            let place = Place { path: path.clone(), position: Position::Line(number) };
            self.push(Entry { prompt: Prompt::Text(line.into()), id: None, place })?;
        }
        Ok(())
    }

    fn add_records(&mut self, file: DataFile, format: Format, wanted: &Wanted) -> Result<()> {
        for record in file.records(format, wanted)? {
            let Record { place, body } = record?;
            let mut id = None;
            if let Body::Fields(fields) = &body {
                id = fields.get("id").map(Json::canonical);
                self.ignored_field = self.ignored_field.or_else(|| record::sampling_field(fields));
            }
            let (prompt, len) = record::prompt(&body, self.field).map_err(|cause| place.error(cause))?;
            // In JSON an empty string is written on purpose. An empty cell is one that was not filled in.
            if format == Format::Csv && matches!(&prompt, Prompt::Text(text) if text.is_empty()) {
                return Err(place.error("the prompt's cell is empty; fill it in, or remove the row").into());
            }
            self.bytes += len + id.as_ref().map_or(0, |id| id.as_json().len());
            self.push(Entry { prompt, id, place })?;
        }
        Ok(())
    }

    fn push(&mut self, entry: Entry) -> Result<()> {
        if self.entries.len() == MAX_PROMPTS {
            return Err(Failure::file(self.path, format!("it has more than {MAX_PROMPTS} prompts; split it")));
        }
        if self.bytes > MAX_BYTES {
            return Err(Failure::file(self.path, too_large()));
        }
        self.entries.push(entry);
        Ok(())
    }
}

fn too_large() -> String {
    format!("it is larger than the limit of {} MiB; split it", MAX_BYTES >> 20)
}

fn read_text(file: DataFile) -> io::Result<String> {
    let mut bytes = Vec::new();
    if file.into_bytes().take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err(io::Error::other(too_large()));
    }
    // Files that were joined end to end have a BOM on later lines too, and DOS programs end one with Ctrl-Z.
    let text = brood_corpus::clean_text(bytes)?.trim_end_matches('\u{1a}').replace("\n\u{feff}", "\n");
    if text.contains('\0') { Err(io::Error::other("it has NUL bytes, so it is not text")) } else { Ok(text) }
}

/// Lines that are only in quotes are text in a `.txt` file, as dialogue may be.
fn is_json(text: &str, is_txt: bool) -> bool {
    let is_value =
        |text: &str, start| text.trim_start().starts_with(start) && serde_json::from_str::<IgnoredAny>(text).is_ok();
    let mut lines = text.lines().filter(|line| !line.trim().is_empty());
    let starts_object = text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    starts_object
        || lines.clone().next().is_some_and(|first| is_value(first, '['))
        || is_value(text, '[')
        || (!is_txt && lines.all(|line| is_value(line, '"')))
}
