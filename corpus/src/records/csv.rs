//! Records in CSV and TSV: a header, and then a row for each, with every cell as a string.
//!
//! csv-core finds some reading of any input. So it is fed a line at a time, and two things that it would misread in
//! silence are refused here: a quote that is never closed, and text after a closing quote.

use std::collections::HashSet;
use std::io::{self, BufRead};
use std::path::Path;
use std::sync::Arc;

use csv_core::{ReadFieldResult, ReaderBuilder};

use super::{Body, Json, MAX_RECORD_LEN, Place, Position, Record, Records, Wanted, quote};
use crate::error::Result;
use crate::files::{BOM, DataFile};

/// Spreadsheets write semicolons where the comma is the decimal mark.
const CSV_DELIMITERS: [u8; 4] = *b",;\t|";
const TSV_DELIMITERS: [u8; 4] = *b"\t,;|";
const MAX_TITLE_ROWS: usize = 20;
const HOW_TO_QUOTE: &str = "put the whole cell in quotes, and double each quote inside it";

pub(super) fn records(file: DataFile, wanted: &Wanted) -> Result<Records> {
    let candidates = if file.extension() == Some("tsv") { TSV_DELIMITERS } else { CSV_DELIMITERS };
    let head = file.text_head();
    if let Some(header) = misplaced_header(&file.path, &head, candidates, wanted) {
        return Err(header.error("this looks like the header, which must be the first row; remove the rows above it"));
    }
    let delimiter = choose_delimiter(&head, candidates, wanted);
    let mut rows = Rows::new(file.path.clone(), file.into_utf8()?, delimiter);
    let Some(header) = rows.header()? else { return Ok(Box::new(std::iter::empty())) };
    let mut names = HashSet::new();
    if let Some(name) = header.cells.iter().find(|name| !name.is_empty() && !names.insert(*name)) {
        return Err(header.place.error(format!("two columns are named {}; rename one", quote(name))));
    }
    Ok(Box::new(std::iter::from_fn(move || rows.next_record(&header).transpose())))
}

/// Whether a text starts with a header that names a wanted column.
pub(crate) fn has_column(head: &[u8], wanted: &Wanted) -> bool {
    let names = header_names(head, choose_delimiter(head, CSV_DELIMITERS, wanted));
    names.iter().any(|name| wanted.includes(name))
}

/// The first delimiter that gives a wanted column, or else the first that gives several.
fn choose_delimiter(head: &[u8], candidates: [u8; 4], wanted: &Wanted) -> u8 {
    let gives_wanted = |&delimiter: &u8| header_names(head, delimiter).iter().any(|name| wanted.includes(name));
    let gives_several = |&delimiter: &u8| header_names(head, delimiter).len() > 1;
    let mut delimiters = candidates.into_iter();
    delimiters.clone().find(gives_wanted).or_else(|| delimiters.find(gives_several)).unwrap_or(candidates[0])
}

/// The row that names a wanted column, where that is not the first, as under a title.
fn misplaced_header(path: &Arc<Path>, head: &[u8], candidates: [u8; 4], wanted: &Wanted) -> Option<Place> {
    if has_column(head, wanted) {
        return None;
    }
    candidates.into_iter().find_map(|delimiter| {
        let mut rows = Rows::new(path.clone(), head, delimiter);
        let first_rows = std::iter::from_fn(|| rows.next_row().ok().flatten()).take(MAX_TITLE_ROWS);
        let mut headers = first_rows.filter(|row| row.cells.iter().any(|name| wanted.includes(name.trim())));
        // A word that comes twice is a value, as `text` is in a column of types.
        match (headers.next(), headers.next()) {
            (Some(header), None) => Some(header.place),
            _ => None,
        }
    })
}

fn header_names(head: &[u8], delimiter: u8) -> Vec<String> {
    match Rows::new(Path::new("").into(), head, delimiter).header() {
        Ok(Some(header)) => header.cells,
        Ok(None) | Err(_) => Vec::new(),
    }
}

struct Row {
    place: Place,
    cells: Vec<String>,
}

struct Rows<R> {
    path: Arc<Path>,
    stream: R,
    parser: csv_core::Reader,
    /// The last line that was read, which ends in a line feed whatever it ended in, and its number.
    line: Vec<u8>,
    line_number: u64,
    /// That line ended in a carriage return, so a line feed may be left of its end.
    after_return: bool,
    /// A space follows each delimiter, and is no part of a cell.
    skips_space: bool,
}

impl<R: BufRead> Rows<R> {
    fn new(path: Arc<Path>, stream: R, delimiter: u8) -> Self {
        let parser = ReaderBuilder::new().delimiter(delimiter).build();
        Self { path, stream, parser, line: Vec::new(), line_number: 0, after_return: false, skips_space: false }
    }

    /// The first row with trimmed names. Excel may put a line such as `sep=;` above it.
    fn header(&mut self) -> Result<Option<Row>> {
        while let Some(mut row) = self.next_row()? {
            if !self.line.starts_with(b"sep=") {
                self.skips_space = row.cells.len() > 1 && row.cells[1..].iter().all(|name| name.starts_with(' '));
                row.cells = row.cells.iter().map(|name| name.trim().to_owned()).collect();
                return Ok(Some(row));
            }
        }
        Ok(None)
    }

    /// Columns without a name, such as the index that pandas writes, are left out.
    fn next_record(&mut self, header: &Row) -> Result<Option<Record>> {
        while let Some(Row { place, cells }) = self.next_row()? {
            // Files that were joined end to end repeat their header.
            if cells == header.cells {
                continue;
            }
            let columns = header.cells.len();
            let named = header.cells.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
            if cells.len() < named || cells.iter().skip(columns).any(|cell| !cell.is_empty()) {
                let advice = "the first row must name the columns, and a cell that holds a delimiter needs quotes";
                let found = cells.len();
                return Err(place.error(format!("the header has {columns} cells, but this row has {found}; {advice}")));
            }
            let named_cells = header.cells.iter().zip(&cells).filter(|(name, _)| !name.is_empty());
            let fields = named_cells.map(|(name, cell)| (name.clone(), Json::of(cell))).collect();
            return Ok(Some(Record { place, body: Body::Fields(fields) }));
        }
        Ok(None)
    }

    /// The next row that has anything in it.
    fn next_row(&mut self) -> Result<Option<Row>> {
        loop {
            let place = Place { path: self.path.clone(), position: Position::Line(self.line_number + 1) };
            let Some(cells) = self.read_cells().map_err(|cause| place.error(cause))? else { return Ok(None) };
            if cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Ok(Some(Row { place, cells }));
            }
        }
    }

    fn read_cells(&mut self) -> io::Result<Option<Vec<String>>> {
        if !self.read_line(MAX_RECORD_LEN)? {
            return Ok(None);
        }
        if self.line.starts_with(BOM) {
            self.line.drain(..BOM.len());
        }
        if matches!(self.line[..], [b'\n'] | [0x1a, b'\n']) {
            return Ok(Some(Vec::new()));
        }
        let mut cells = Vec::new();
        let mut cell = Cell::default();
        let mut room = MAX_RECORD_LEN.saturating_sub(self.line.len());
        let mut at = 0;
        loop {
            if at == self.line.len() {
                if !self.read_line(room)? {
                    return Err(io::Error::other(format!("a quote is never closed; {HOW_TO_QUOTE}")));
                }
                room = room.saturating_sub(self.line.len());
                at = 0;
            }
            let mut unquoted = [0; 1024];
            let (result, read, written) = self.parser.read_field(&self.line[at..], &mut unquoted);
            cell.extend(&self.line[at..at + read], &unquoted[..written]);
            at += read;
            if let ReadFieldResult::Field { record_end } = result {
                cells.push(std::mem::take(&mut cell).finish(cells.len() + 1)?);
                if record_end {
                    return Ok(Some(cells));
                }
                if self.skips_space && self.line[at] == b' ' {
                    at += 1;
                }
            }
        }
    }

    /// Reads up to a line feed, a carriage return or both, and tells whether there was a line.
    fn read_line(&mut self, room: usize) -> io::Result<bool> {
        self.line.clear();
        if std::mem::take(&mut self.after_return) && self.stream.fill_buf()?.starts_with(b"\n") {
            self.stream.consume(1);
        }
        loop {
            let bytes = self.stream.fill_buf()?;
            if bytes.is_empty() && self.line.is_empty() {
                return Ok(false);
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let len = end.unwrap_or(bytes.len());
            if self.line.len() + len > room {
                let cause = format!("the row is longer than {} MiB; is a quote left open?", MAX_RECORD_LEN >> 20);
                return Err(io::Error::other(cause));
            }
            self.line.extend_from_slice(&bytes[..len]);
            self.after_return = bytes.get(len) == Some(&b'\r');
            let is_whole = end.is_some() || bytes.is_empty();
            self.stream.consume(len + usize::from(end.is_some()));
            if is_whole {
                self.line.push(b'\n');
                self.line_number += 1;
                return Ok(true);
            }
        }
    }
}

/// A cell while it is read.
#[derive(Default)]
struct Cell {
    text: Vec<u8>,
    /// The bytes that it takes in the file, with the delimiter or line end after it.
    written_len: usize,
    is_quoted: bool,
    /// The last two of those bytes.
    tail: [u8; 2],
}

impl Cell {
    fn extend(&mut self, written: &[u8], text: &[u8]) {
        if self.written_len == 0 {
            self.is_quoted = written.starts_with(b"\"");
        }
        self.written_len += written.len();
        for &byte in &written[written.len().saturating_sub(2)..] {
            self.tail = [self.tail[1], byte];
        }
        self.text.extend_from_slice(text);
    }

    fn finish(self, number: usize) -> io::Result<String> {
        // `"a""b",` is the text, one more quote for each in it, two around it, and the delimiter.
        let well_quoted_len = self.text.len() + memchr::memchr_iter(b'"', &self.text).count() + 3;
        if self.is_quoted && (self.written_len != well_quoted_len || self.tail[0] != b'"') {
            return Err(io::Error::other(format!("cell {number} goes on after its closing quote; {HOW_TO_QUOTE}")));
        }
        String::from_utf8(self.text).map_err(|_| io::Error::other("the row is not UTF-8; save the file as UTF-8"))
    }
}
