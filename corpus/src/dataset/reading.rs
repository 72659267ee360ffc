//! From records to examples, with a warning for each thing that is legal but seldom meant.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::{Example, Prompt, csv_types};
use crate::error::{Error, Result};
use crate::files::{DataFile, Entry, Listing, ListingOptions, Purpose};
use crate::records::{Body, Fields, Format, Json, Kind, Place, Record, Wanted, list_names, quote};

/// The coordinator and every worker hold the data in memory.
const MAX_BYTES: usize = 2 << 30;
const MAX_EXAMPLES: usize = 10_000_000;
/// A reward is sent every column for every answer.
const MAX_COLUMNS: usize = 1000;
/// Where data sets keep their prompts, for advice.
const USUAL_FIELDS: [&str; 8] = ["prompt", "question", "problem", "instruction", "query", "messages", "input", "text"];
const FORMATS: &str = "JSON lines, JSON, CSV, TSV, Parquet or Arrow";

pub(super) struct Reader<'a> {
    prompt_field: &'a str,
    examples: Vec<Example>,
    /// The indices of the examples whose columns are cells of CSV, and have no types yet.
    from_csv: Vec<usize>,
    columns: BTreeMap<Arc<str>, ColumnUse>,
    bytes: usize,
    has_warned_of_answer: bool,
}

/// Which records have a column, be it null.
struct ColumnUse {
    count: usize,
    /// How many records have it from the first on, with no gap.
    unbroken: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(prompt_field: &'a str) -> Self {
        Self {
            prompt_field,
            examples: Vec::new(),
            from_csv: Vec::new(),
            columns: BTreeMap::new(),
            bytes: 0,
            has_warned_of_answer: false,
        }
    }

    /// Adds at least one example, and returns how many.
    pub(super) fn add(&mut self, paths: &[PathBuf], purpose: Purpose, leave_out: &[PathBuf]) -> Result<usize> {
        let before = self.examples.len();
        for entry in &Listing::of(paths, &ListingOptions { leave_out, purpose: Some(purpose) })?.entries {
            self.add_file(entry)?;
        }
        match self.examples.len() - before {
            0 => Err(Error::inputs(paths, format!("no prompts; pass {FORMATS} with a {:?} field", self.prompt_field))),
            added => Ok(added),
        }
    }

    fn add_file(&mut self, Entry { path, named, .. }: &Entry) -> Result<()> {
        let wanted = Wanted::any_of(&[self.prompt_field]);
        let file = DataFile::open(path)?;
        let format = match (file.unsupported_format(), file.guess_format(&wanted)) {
            (None, Some(format)) => format,
            _ if !named => {
                tracing::warn!("{}: left out, as it is not {FORMATS}", path.display());
                return Ok(());
            }
            (Some(what), _) => return Err(Error::input(path, format!("this is {what}"))),
            (None, None) => {
                return Err(Error::input(path, format!("this is not {FORMATS} with a {:?} field", self.prompt_field)));
            }
        };
        for record in file.records(format, &wanted)? {
            self.add_record(record?, format)?;
        }
        Ok(())
    }

    fn add_record(&mut self, Record { place, body }: Record, format: Format) -> Result<()> {
        let (prompt, mut fields) = match body {
            Body::Bare(prompt) => (prompt.canonical(), Fields::new()),
            Body::Fields(mut fields) => {
                let prompt = self.take_prompt(&mut fields).ok_or_else(|| place.error(self.missing_field(&fields)))?;
                (prompt, fields)
            }
        };
        self.check_prompt(&prompt, &place, format)?;
        fields.swap_remove("prompt");
        fields.sort_unstable_keys();
        self.bytes += prompt.as_json().len();
        let mut columns = Vec::with_capacity(fields.len());
        for (name, value) in &fields {
            let name = self.count_column(name);
            if value.kind() != Kind::Null {
                self.bytes += value.as_json().len();
                columns.push((name, value.canonical()));
            }
        }
        if self.columns.len() > MAX_COLUMNS {
            return Err(
                place.error(format!("the data has more than {MAX_COLUMNS} columns; keep those that rewards need"))
            );
        }
        if self.bytes > MAX_BYTES || self.examples.len() == MAX_EXAMPLES {
            let limits = format!("{MAX_EXAMPLES} prompts or {} GiB", MAX_BYTES >> 30);
            return Err(place.error(format!("the data has more than {limits}; take a sample of it, or drop columns")));
        }
        if format == Format::Csv {
            self.from_csv.push(self.examples.len());
        }
        self.examples.push(Example { place, prompt, columns });
        Ok(())
    }

    /// A header such as `Prompt` will do. The field stays among the others under the name that was asked for.
    fn take_prompt(&self, fields: &mut Fields) -> Option<Json> {
        let alike = || fields.keys().position(|name| name.eq_ignore_ascii_case(self.prompt_field));
        let (_, prompt) = fields.swap_remove_index(fields.get_index_of(self.prompt_field).or_else(alike)?)?;
        let canonical = prompt.canonical();
        fields.insert(self.prompt_field.to_owned(), prompt);
        Some(canonical)
    }

    fn check_prompt(&mut self, prompt: &Json, place: &Place, format: Format) -> Result<()> {
        let field = self.prompt_field;
        match Prompt::parse(prompt).map_err(|cause| place.error(format!("the prompt in {field:?} {cause}")))? {
            Prompt::Text(text) if format == Format::Csv && is_written_out_chat(&text) => {
                let advice = "CSV holds only strings, so save chats as JSON lines or Parquet";
                return Err(place.error(format!("the prompt in {field:?} is messages written out as text; {advice}")));
            }
            Prompt::Chat(chat) if !self.has_warned_of_answer && chat[chat.len() - 1].role == "assistant" => {
                self.has_warned_of_answer = true;
                tracing::warn!("{place}: the prompt ends with the assistant's turn; if that is the answer, remove it");
            }
            Prompt::Text(_) | Prompt::Chat(_) => {}
        }
        Ok(())
    }

    /// Notes that the next example has this column, and returns the one copy of its name.
    fn count_column(&mut self, name: &str) -> Arc<str> {
        let name = self.columns.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone());
        let used = self.columns.entry(name.clone()).or_insert(ColumnUse { count: 0, unbroken: 0 });
        used.count += 1;
        if used.unbroken == self.examples.len() {
            used.unbroken += 1;
        }
        name
    }

    fn missing_field(&self, fields: &Fields) -> String {
        let can_be_prompt = |name: &str| Prompt::parse(&fields[name]).is_ok();
        let mut usual = USUAL_FIELDS.into_iter();
        let guess =
            usual.find_map(|usual| fields.keys().find(|name| name.eq_ignore_ascii_case(usual) && can_be_prompt(name)));
        let advice = match guess {
            _ if !self.examples.is_empty() => "the records before it have one".to_owned(),
            Some(name) => format!("pass --prompt-field {name}"),
            None => "pass --prompt-field NAME".to_owned(),
        };
        format!("no {:?} field (found {}); {advice}", self.prompt_field, list_names(fields.keys()))
    }

    pub(super) fn finish(mut self) -> (Vec<Example>, BTreeSet<String>) {
        let total = self.examples.len();
        for (name, used) in self.columns.iter().filter(|(_, used)| used.count < total).take(10) {
            let place = &self.examples[used.unbroken].place;
            let (name, count) = (quote(name), used.count);
            tracing::warn!("{place}: no {name} field, which {count} of {total} records have; rewards get None for it");
        }
        if self.columns.contains_key("system") {
            let advice = "to show it to the model, make it the first of the prompt's messages";
            tracing::warn!("the \"system\" column goes to the rewards alone; {advice}");
        }
        for name in self.columns.keys().filter(|name| ***name != *self.prompt_field) {
            csv_types::convert_column(&mut self.examples, &self.from_csv, name);
        }
        (self.examples, self.columns.keys().map(|name| name.to_string()).collect())
    }
}

/// pandas writes a list of messages into a cell as Python's `repr`, and other tools as JSON.
fn is_written_out_chat(text: &str) -> bool {
    ["[{'role'", "[{'content'", "[{\"role\"", "[{\"content\""].iter().any(|start| text.starts_with(start))
}
