//! A data set as bytes, for a run folder and for workers: JSON lines, with a header and then a line for each example.
//!
//! ```json
//! {"format":"brood-dataset","version":1,"hash":"…","columns":["answer"],"files":["a.jsonl"]}
//! {"file":0,"at":{"line":1},"prompt":"2 + 2 =","columns":{"answer":4}}
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::{Dataset, Example, Prompt};
use crate::error::{Error, Result};
use crate::hash::Hash;
use crate::records::{Json, Place, Position};

const FORMAT: &str = "brood-dataset";
const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    hash: Hash,
    columns: BTreeSet<String>,
    files: Vec<String>,
}

/// It is written from borrowed parts, and read into owned ones.
#[derive(Serialize, Deserialize)]
struct Line<Name: Ord, Value> {
    /// An index into the header's files.
    file: usize,
    at: Position,
    prompt: Value,
    columns: BTreeMap<Name, Value>,
}

impl Dataset {
    /// The whole data set, with each example's place.
    pub fn to_bytes(&self) -> Vec<u8> {
        let files: IndexSet<&Path> = self.examples.iter().map(|example| &*example.place.path).collect();
        let header = Header {
            format: FORMAT.into(),
            version: VERSION,
            hash: self.hash,
            columns: self.columns.iter().cloned().collect(),
            files: files.iter().map(|path| path.display().to_string()).collect(),
        };
        let mut bytes = Vec::new();
        write_line(&mut bytes, &header);
        for example in &self.examples {
            let file = files.get_index_of(&*example.place.path).unwrap_or_default();
            let columns = example.columns.iter().map(|(name, value)| (&**name, value)).collect();
            write_line(&mut bytes, &Line { file, at: example.place.position, prompt: &example.prompt, columns });
        }
        bytes
    }

    /// Reads what [`Self::to_bytes`] wrote, and checks it against its hash.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut lines = bytes.trim_ascii_end().split(|&byte| byte == b'\n');
        let first_line = lines.next().unwrap_or_default();
        let Versioned { version } = serde_json::from_slice(first_line).map_err(damaged)?;
        if version != VERSION {
            let cause = format!("the stored prompts have version {version}, but this brood reads {VERSION}");
            return Err(Error::Input(format!("{cause}; upgrade brood")));
        }
        let header: Header = serde_json::from_slice(first_line).map_err(damaged)?;
        let files: Vec<Arc<Path>> = header.files.iter().map(|path| Path::new(path).into()).collect();
        let names: BTreeSet<Arc<str>> = header.columns.iter().map(|name| name.as_str().into()).collect();
        let mut examples = Vec::new();
        for line in lines {
            let line: Line<String, Json> = serde_json::from_slice(line).map_err(damaged)?;
            let path = files.get(line.file).ok_or_else(|| damaged("a record's file is not listed"))?.clone();
            Prompt::parse(&line.prompt).map_err(|cause| damaged(format!("a prompt {cause}")))?;
            let mut columns = Vec::with_capacity(line.columns.len());
            for (name, value) in line.columns {
                let name = names.get(name.as_str()).ok_or_else(|| damaged("a record's column is not listed"))?;
                columns.push((name.clone(), value));
            }
            examples.push(Example { place: Place { path, position: line.at }, prompt: line.prompt, columns });
        }
        let dataset = Self::new(examples, header.columns);
        if dataset.hash != header.hash || dataset.examples.is_empty() {
            return Err(damaged("they do not match their hash"));
        }
        Ok(dataset)
    }
}

fn write_line(bytes: &mut Vec<u8>, line: &impl Serialize) {
    serde_json::to_writer(&mut *bytes, line).expect("every key is a string");
    bytes.push(b'\n');
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Input(format!("the stored prompts are damaged: {cause}"))
}
