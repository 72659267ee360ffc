//! The data of a tuning run: prompts, each with the other columns of its record.

mod csv_types;
mod prompt;
mod reading;
mod stored;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

pub use prompt::{Message, Prompt};
use reading::Reader;

use crate::error::Result;
use crate::files::Purpose;
use crate::hash::Hash;
use crate::records::{Json, Kind, Place};

/// At least one prompt, in the order of the files. It is held in memory.
#[derive(Clone, Debug)]
pub struct Dataset {
    examples: Vec<Arc<Example>>,
    columns: Vec<String>,
    hash: Hash,
}

/// One record of a [`Dataset`].
#[derive(Debug)]
pub struct Example {
    place: Place,
    /// Checked to be a [`Prompt`]. This and the columns are in their canonical form.
    prompt: Json,
    /// Sorted by name, and without nulls.
    columns: Vec<(Arc<str>, Json)>,
}

impl Dataset {
    /// Reads files, folders and pipes of records. `prompt_field` is `prompt` unless the user names another.
    pub fn read(paths: &[PathBuf], prompt_field: &str, purpose: Purpose) -> Result<Self> {
        let mut reader = Reader::new(prompt_field);
        reader.add(paths, purpose, &[])?;
        let (examples, columns) = reader.finish();
        Ok(Self::new(examples, columns))
    }

    /// Reads prompts to train on and, if there are `valid` paths, prompts to score on. They are read together so that a
    /// reward meets the same columns in both, and a column of CSV has one type. `valid` may lie in a folder of `train`.
    pub fn read_with_valid(train: &[PathBuf], valid: &[PathBuf], prompt_field: &str) -> Result<(Self, Option<Self>)> {
        let mut reader = Reader::new(prompt_field);
        let train_len = reader.add(train, Purpose::Training, valid)?;
        if !valid.is_empty() {
            reader.add(valid, Purpose::Evaluation, &[])?;
        }
        let (mut examples, columns) = reader.finish();
        let held_out = examples.split_off(train_len);
        let held_out = (!held_out.is_empty()).then(|| Self::new(held_out, columns.clone()));
        Ok((Self::new(examples, columns), held_out))
    }

    fn new(examples: Vec<Example>, columns: BTreeSet<String>) -> Self {
        let hash = content_hash(&examples);
        Self { examples: examples.into_iter().map(Arc::new).collect(), columns: columns.into_iter().collect(), hash }
    }

    /// Its records.
    pub fn examples(&self) -> &[Arc<Example>] {
        &self.examples
    }

    /// The names of all columns but `prompt`, sorted. A prompt field of another name is a column too.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// A hash of the prompts and the columns, whatever paths, formats and order of columns they came in.
    pub fn hash(&self) -> Hash {
        self.hash
    }
}

impl Example {
    /// Where it was read.
    pub fn place(&self) -> &Place {
        &self.place
    }

    /// What the model is to answer.
    pub fn prompt(&self) -> Prompt {
        Prompt::parse(&self.prompt).expect("the prompt was checked when it was read")
    }

    /// Whether the prompt is a list of messages.
    pub fn is_chat(&self) -> bool {
        self.prompt.kind() == Kind::Array
    }

    /// The prompt as the user wrote it, which is what a reward gets: a string, or an array of messages.
    pub fn prompt_json(&self) -> &Json {
        &self.prompt
    }

    /// The value in a column, unless it is null or this record lacks it.
    pub fn column(&self, name: &str) -> Option<&Json> {
        let index = self.columns.binary_search_by(|(column, _)| (**column).cmp(name)).ok()?;
        Some(&self.columns[index].1)
    }
}

/// Runs store this hash, so it must not change. Canonical JSON has no line ends, which makes the lines unambiguous.
fn content_hash(examples: &[Example]) -> Hash {
    let mut hasher = blake3::Hasher::new();
    let mut line = String::new();
    for example in examples {
        line.clear();
        line.push_str(example.prompt.as_json());
        for (name, value) in &example.columns {
            line.extend([",", Json::of(&**name).as_json(), ":", value.as_json()]);
        }
        line.push('\n');
        hasher.update(line.as_bytes());
    }
    hasher.finalize().into()
}
