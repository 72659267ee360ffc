//! The one reader of records, for corpora, prompt files and tuning data.
//!
//! [`DataFile::records`] streams a file of any [`Format`] as [`Record`]s, whose values are [`Json`] and whose [`Place`]
//! goes into every message about them.

mod arrow;
mod csv;
mod json;
pub(crate) mod parquet;
mod place;
mod scanner;
mod value;

pub(crate) use csv::has_column;
pub(crate) use json::JsonRecords;
pub use place::{Place, Position};
pub(crate) use scanner::first_value;
pub use value::{Fields, Json, Kind};

use crate::error::Result;
use crate::files::{DataFile, PARQUET_MAGIC};

/// A record is held in memory whole.
const MAX_RECORD_LEN: usize = 256 << 20;
/// How many of a record's fields a message names.
const MAX_FIELDS_NAMED: usize = 12;

/// A line of JSON lines, an item of an array, or a row of a table.
#[derive(Debug)]
pub struct Record {
    /// Where it was read.
    pub place: Place,
    /// What it holds.
    pub body: Body,
}

/// What a [`Record`] holds.
#[derive(Debug)]
pub enum Body {
    /// A JSON object, or a row. The cells of CSV are all strings.
    Fields(Fields),
    /// Any other JSON value, such as a string in an array of them.
    Bare(Json),
}

/// The records of one file, in order. Nothing that follows an error is to be trusted.
pub type Records = Box<dyn Iterator<Item = Result<Record>>>;

/// A way to store records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// JSON values one after another, on a line each or not; an array of them; or an object around such an array.
    Json,
    /// CSV or TSV, with a header.
    Csv,
    /// Parquet.
    Parquet,
    /// Arrow's streaming or file format.
    Arrow,
}

/// The fields that the caller looks for. They tell records from the JSON around them, and a table's delimiter.
#[derive(Clone, Debug)]
pub struct Wanted(Vec<String>);

impl Wanted {
    /// Any one of `names`.
    pub fn any_of(names: &[&str]) -> Self {
        Self(names.iter().map(|&name| name.to_owned()).collect())
    }

    fn includes(&self, name: &str) -> bool {
        self.0.iter().any(|wanted| wanted.eq_ignore_ascii_case(name))
    }

    fn is_among(&self, fields: &Fields) -> bool {
        fields.keys().any(|name| self.includes(name))
    }
}

impl DataFile {
    /// The format that the file's first bytes or its name promise. `.json` promises nothing: it may be settings.
    pub fn declared_format(&self) -> Option<Format> {
        if self.head.starts_with(PARQUET_MAGIC) {
            return Some(Format::Parquet);
        }
        if arrow::is_arrow(&self.head) {
            return Some(Format::Arrow);
        }
        match self.extension()? {
            "jsonl" | "ndjson" | "jsonlines" => Some(Format::Json),
            "csv" | "tsv" => Some(Format::Csv),
            "parquet" | "pq" => Some(Format::Parquet),
            "arrow" => Some(Format::Arrow),
            _ => None,
        }
    }

    /// The format of a file that must hold records, whatever its name: a pipe has none, and `a.jsonl.txt` a wrong one.
    pub fn guess_format(&self, wanted: &Wanted) -> Option<Format> {
        let head = self.text_head();
        let starts_as_json = matches!(head.trim_ascii_start(), [b'{' | b'[', ..]);
        match self.declared_format() {
            Some(format) => Some(format),
            None if starts_as_json || self.extension() == Some("json") => Some(Format::Json),
            None if has_column(&head, wanted) => Some(Format::Csv),
            None => None,
        }
    }

    /// Reads the file as `format`.
    pub fn records(self, format: Format, wanted: &Wanted) -> Result<Records> {
        let path = self.path.clone();
        match format {
            Format::Json => Ok(Box::new(JsonRecords::new(path, self.into_utf8()?, wanted.clone()))),
            Format::Csv => csv::records(self, wanted),
            Format::Parquet => parquet::records(self),
            Format::Arrow => arrow::records(self),
        }
    }
}

/// Some names for a message: `"id", "content"`, or `none`.
pub fn list_names(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let mut quoted: Vec<_> = names.by_ref().take(MAX_FIELDS_NAMED).map(|name| quote(name.as_ref())).collect();
    if names.next().is_some() {
        quoted.push("…".into());
    }
    if quoted.is_empty() { "none".into() } else { quoted.join(", ") }
}

/// The start of a user's text, safe to put into a message.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
