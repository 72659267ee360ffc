//! Records in JSON: values one after another, the items of an array, or those of an array in `{"data": [...]}`.

use std::fmt::Display;
use std::io::{self, BufRead, Cursor};
use std::path::Path;
use std::sync::Arc;

use super::scanner::Scanner;
use super::{Body, Fields, Json, Kind, Place, Position, Record, Wanted};
use crate::error::{Error, Result};

/// Names under which an object that is a whole file keeps its records, beside such fields as a version.
const WRAPPER_FIELDS: [&str; 8] = ["data", "records", "rows", "items", "examples", "instances", "documents", "prompts"];

pub(crate) struct JsonRecords<R> {
    path: Arc<Path>,
    scanner: Scanner<R>,
    wanted: Wanted,
    state: State,
    /// The text of the value that is being read.
    value: Vec<u8>,
    /// The records are the items of an array, and not values one after another.
    pub(crate) in_array: bool,
}

enum State {
    Start,
    Values,
    /// In an array of records, after this many of them.
    Items(u64),
    /// In the array of an object that was read whole.
    Unwrapped(Box<JsonRecords<Cursor<Vec<u8>>>>),
}

impl<R: BufRead> JsonRecords<R> {
    pub(crate) fn new(path: Arc<Path>, stream: R, wanted: Wanted) -> Self {
        Self { path, scanner: Scanner::new(stream), wanted, state: State::Start, value: Vec::new(), in_array: false }
    }

    /// Offers `read` the next line of JSON lines, if it is at hand, and moves past it if `read` takes it as a record.
    pub(crate) fn take_line<T>(&mut self, read: impl FnOnce(&[u8]) -> Option<T>) -> Result<Option<T>> {
        if !matches!(self.state, State::Values) || self.peek_token()?.is_none() {
            return Ok(None);
        }
        let taken = self.scanner.take_line(read);
        taken.map_err(|cause| self.error_here(cause))
    }

    fn next_record(&mut self) -> Result<Option<Record>> {
        match &mut self.state {
            State::Start => self.first_record(),
            State::Values => self.next_value(),
            &mut State::Items(count) => self.next_item(count),
            State::Unwrapped(items) => items.next_record(),
        }
    }

    /// Reads as little as tells the file's layout.
    fn first_record(&mut self) -> Result<Option<Record>> {
        self.state = State::Values;
        if self.peek_token()? == Some(b'[') {
            return self.first_array();
        }
        let Some(record) = self.next_value()? else { return Ok(None) };
        if let Body::Fields(fields) = &record.body
            && self.peek_token()?.is_none()
            && let Some(array) = self.wrapped_array(fields)
        {
            let before = memchr::memmem::find(&self.value, array.as_json().as_bytes()).unwrap_or_default();
            let lines_before = memchr::memchr_iter(b'\n', &self.value[..before]).count() as u64;
            self.value = Vec::new();
            let stream = Cursor::new(array.as_json().as_bytes().to_vec());
            let mut items = JsonRecords::new(self.path.clone(), stream, self.wanted.clone());
            items.scanner.line = first_line(&record.place) + lines_before;
            self.state = State::Unwrapped(Box::new(items));
            self.in_array = true;
            return self.next_record();
        }
        Ok(Some(record))
    }

    /// An array lists records, unless it is itself a record: the ids of a prompt, or the messages of a chat.
    fn first_array(&mut self) -> Result<Option<Record>> {
        let array_place = self.place(Position::Line(self.scanner.line));
        self.scanner.advance(b'[');
        if self.peek_token()? == Some(b']') {
            self.scanner.advance(b']');
            if self.peek_token()?.is_none() {
                return Ok(None);
            }
            self.value = b"[]".to_vec();
            return self.parse(array_place).map(Some);
        }
        let first = self.read(self.place(Position::Item { number: 1, line: self.scanner.line }))?;
        if self.is_listed_record(&first.body) {
            self.state = State::Items(1);
            self.in_array = true;
            return Ok(Some(first));
        }
        self.value.insert(0, b'[');
        self.scanner.read_value(&mut self.value, 1).map_err(|cause| array_place.error(cause))?;
        self.parse(array_place).map(Some)
    }

    fn is_listed_record(&self, item: &Body) -> bool {
        match item {
            Body::Bare(value) => value.kind() != Kind::Number,
            Body::Fields(fields) => {
                let is_message = fields.contains_key("role") && fields.contains_key("content");
                !is_message || self.wanted.is_among(fields)
            }
        }
    }

    /// The one array of records in an object that is the whole file, and no record itself.
    fn wrapped_array<'a>(&self, fields: &'a Fields) -> Option<&'a Json> {
        if self.wanted.is_among(fields) {
            return None;
        }
        let mut arrays = fields.iter().filter(|(name, value)| {
            let Some(first) = value.first_item() else { return false };
            let has_usual_name = WRAPPER_FIELDS.contains(&name.as_str());
            match first.fields() {
                Some(item) if self.wanted.is_among(&item) => true,
                Some(_) => has_usual_name && !first.is_message(),
                None => has_usual_name && first.kind() == Kind::String,
            }
        });
        match (arrays.next(), arrays.next()) {
            (Some((_, array)), None) => Some(array),
            _ => None,
        }
    }

    fn next_value(&mut self) -> Result<Option<Record>> {
        if self.peek_token()?.is_none() {
            return Ok(None);
        }
        self.read(self.place(Position::Line(self.scanner.line))).map(Some)
    }

    fn next_item(&mut self, count: u64) -> Result<Option<Record>> {
        loop {
            match self.peek_token()? {
                Some(b',') => break self.scanner.advance(b','),
                Some(b']') => self.scanner.advance(b']'),
                Some(_) => return Err(self.error_here(format!("bad JSON: expected `,` or `]` after item {count}"))),
                None => return Err(self.error_here(format!("bad JSON: the file is cut short after item {count}"))),
            }
            // Files that were joined end to end hold several arrays.
            match self.peek_token()? {
                None => {
                    self.state = State::Values;
                    return Ok(None);
                }
                Some(b'[') => self.scanner.advance(b'['),
                Some(_) => return Err(self.error_here("bad JSON: more follows the array of records")),
            }
            if self.peek_token()? != Some(b']') {
                break;
            }
        }
        if self.peek_token()? == Some(b']') {
            return Err(self.error_here(format!("bad JSON: a trailing comma after item {count}")));
        }
        self.state = State::Items(count + 1);
        self.read(self.place(Position::Item { number: count + 1, line: self.scanner.line })).map(Some)
    }

    fn read(&mut self, place: Place) -> Result<Record> {
        self.value.clear();
        self.scanner.read_value(&mut self.value, 0).map_err(|cause| place.error(cause))?;
        self.parse(place)
    }

    fn parse(&self, place: Place) -> Result<Record> {
        let Ok(json) = std::str::from_utf8(&self.value) else {
            return Err(place.error("the record is not UTF-8; save the file as UTF-8"));
        };
        let body = if json.starts_with('{') {
            serde_json::from_str(json).map(Body::Fields)
        } else {
            serde_json::from_str(json).map(Body::Bare)
        };
        match body {
            Ok(body) => Ok(Record { place, body }),
            Err(_) if json.starts_with(['/', '#', '`']) => {
                Err(place.error("bad JSON: it has no comments and no Markdown fences; remove this line"))
            }
            Err(cause) => Err(place.error(describe(&cause, first_line(&place)))),
        }
    }

    fn peek_token(&mut self) -> Result<Option<u8>> {
        let token = self.scanner.peek_token();
        token.map_err(|cause: io::Error| self.error_here(cause))
    }

    fn place(&self, position: Position) -> Place {
        Place { path: self.path.clone(), position }
    }

    fn error_here(&self, cause: impl Display) -> Error {
        self.place(Position::Line(self.scanner.line)).error(cause)
    }
}

impl<R: BufRead> Iterator for JsonRecords<R> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_record().transpose()
    }
}

fn first_line(place: &Place) -> u64 {
    match place.position {
        Position::Line(line) | Position::Item { line, .. } | Position::Row(line) => line,
    }
}

/// serde_json counts lines from the record's start, which is on `first_line` of the file.
fn describe(error: &serde_json::Error, first_line: u64) -> String {
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
    match error.line() as u64 {
        0 | 1 => format!("bad JSON at column {}: {message}", error.column()),
        line => format!("bad JSON in the record that starts here: {message} on line {}", first_line + line - 1),
    }
}
