//! Where a record stands in the user's files.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A file and a position in it. It is shown as `a.jsonl:7` or `a.parquet: row 7`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// As the user gave it.
    pub path: Arc<Path>,
    /// Where in that file.
    pub position: Position,
}

/// A position in a file. Every number counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    /// The line on which a record starts.
    Line(u64),
    /// An item of a JSON array.
    Item {
        /// Its number in the array.
        number: u64,
        /// The line on which it starts.
        line: u64,
    },
    /// A row of a file that has no lines.
    Row(u64),
}

impl Place {
    /// The error that this record is bad input.
    pub fn error(&self, cause: impl Display) -> Error {
        Error::Input(format!("{self}: {cause}"))
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        match self.position {
            Position::Line(line) => write!(f, "{path}:{line}"),
            // Many arrays are one long line, whose number says nothing.
            Position::Item { number, line: 1 } => write!(f, "{path}: item {number}"),
            Position::Item { number, line } => write!(f, "{path}:{line}: item {number}"),
            Position::Row(row) => write!(f, "{path}: row {row}"),
        }
    }
}
