//! Results, on standard output.

use std::io::{self, IsTerminal, Write};

use brood_proto::escape;
use serde::Serialize;

use super::log;
use crate::failure::{Failure, Result};
use crate::options::JsonFlag;

/// Writes `text` at once. Only a file or a pipe gets its control codes.
pub fn write(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let text = if stdout.is_terminal() { &escape::lines(text) } else { text };
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Failure::OutputClosed,
        _ => Failure::Other(format!("cannot write to standard output: {cause}")),
    })
}

/// Writes a command's result: `value` as JSON if that was asked for, and else `text`.
pub fn result(format: &JsonFlag, value: &impl Serialize, text: &str) -> Result<()> {
    log::clear_panel();
    if !format.json {
        return write(&format!("{}\n", text.trim_end()));
    }
    json_line(value)
}

/// Writes `value` as one line of JSON.
pub fn json_line(value: &impl Serialize) -> Result<()> {
    if io::stdout().is_terminal() {
        log::clear_panel();
    }
    let json = serde_json::to_string(value).map_err(|cause| Failure::Other(format!("cannot write JSON: {cause}")))?;
    write(&format!("{}\n", escape::json(&json)))
}

/// Rows with their columns lined up.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| escape::line(&cell))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{}\n", cells.trim_end())
    };
    rows.iter().map(line).collect()
}

/// Values beside their names.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    table(fields.into_iter().map(|(name, value)| [name.to_owned(), value]))
}
