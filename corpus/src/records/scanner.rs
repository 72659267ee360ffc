//! Cuts a stream of JSON into values, and counts its lines. Whether a value is valid is left to serde_json.

use std::io::{self, BufRead};

use super::MAX_RECORD_LEN;
use crate::files::BOM;

/// Python's parser, which a reward's columns go through, recurses.
const MAX_DEPTH: usize = 100;
/// DOS programs end a file with it.
const CTRL_Z: u8 = 0x1a;

pub(super) struct Scanner<R> {
    stream: R,
    /// The line of the next byte, from 1.
    pub(super) line: u64,
    /// The last byte was a carriage return, so a line feed now ends no further line.
    after_return: bool,
}

impl<R: BufRead> Scanner<R> {
    pub(super) fn new(stream: R) -> Self {
        Self { stream, line: 1, after_return: false }
    }

    fn peek(&mut self) -> io::Result<Option<u8>> {
        Ok(self.stream.fill_buf()?.first().copied())
    }

    /// Moves past `byte`, which was just peeked.
    pub(super) fn advance(&mut self, byte: u8) {
        if byte == b'\r' || (byte == b'\n' && !self.after_return) {
            self.line += 1;
        }
        self.after_return = byte == b'\r';
        self.stream.consume(1);
    }

    /// The next byte that is not white space. Files that were joined end to end have a BOM between values too.
    pub(super) fn peek_token(&mut self) -> io::Result<Option<u8>> {
        loop {
            match self.peek()? {
                Some(byte) if byte.is_ascii_whitespace() || byte == CTRL_Z || BOM.contains(&byte) => self.advance(byte),
                other => return Ok(other),
            }
        }
    }

    /// Offers `read` the rest of the line, if the buffer holds all of it, and moves to its end if `read` takes it.
    pub(super) fn take_line<T>(&mut self, read: impl FnOnce(&[u8]) -> Option<T>) -> io::Result<Option<T>> {
        let bytes = self.stream.fill_buf()?;
        let Some(len) = memchr::memchr2(b'\n', b'\r', bytes) else { return Ok(None) };
        let taken = read(&bytes[..len]);
        if taken.is_some() {
            self.stream.consume(len);
            self.after_return = false;
        }
        Ok(taken)
    }

    /// Appends a value to `value`, or the rest of one that is `depth` brackets deep. It stops just after a byte that no
    /// JSON could have there, so that a broken line or a file of prose is not read to its end.
    pub(super) fn read_value(&mut self, value: &mut Vec<u8>, mut depth: usize) -> io::Result<()> {
        while let Some(byte) = self.peek()? {
            check_len(value)?;
            if depth > 0 && is_list_byte(byte) {
                self.read_list_bytes(value)?;
            } else if is_word_byte(byte) {
                self.read_word(value)?;
            } else {
                value.push(byte);
                self.advance(byte);
                match byte {
                    b'{' | b'[' if depth == MAX_DEPTH => {
                        return Err(io::Error::other(format!("the record is nested more than {MAX_DEPTH} deep")));
                    }
                    b'{' | b'[' => depth += 1,
                    b'}' | b']' => depth = depth.saturating_sub(1),
                    b'"' => {
                        if self.read_string(value)? == StringEnd::Cut {
                            break;
                        }
                    }
                    b',' | b':' | b' ' | b'\t' | b'\r' | b'\n' => {}
                    _ => return self.read_continuation_bytes(value),
                }
            }
            if depth == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Takes a stretch of an array of token ids at once.
    fn read_list_bytes(&mut self, value: &mut Vec<u8>) -> io::Result<()> {
        let bytes = self.stream.fill_buf()?;
        let len = bytes.iter().position(|&byte| !is_list_byte(byte)).unwrap_or(bytes.len());
        value.extend_from_slice(&bytes[..len]);
        self.stream.consume(len);
        self.after_return = false;
        Ok(())
    }

    /// A number, `true`, `false` or `null`. Python also writes `NaN` and `Infinity`, which JSON lacks: they become null.
    fn read_word(&mut self, value: &mut Vec<u8>) -> io::Result<()> {
        let start = value.len();
        while let Some(byte) = self.peek()?.filter(|&byte| is_word_byte(byte)) {
            value.push(byte);
            self.advance(byte);
            check_len(value)?;
        }
        if matches!(&value[start..], b"NaN" | b"Infinity" | b"-Infinity") {
            value.truncate(start);
            value.extend_from_slice(b"null");
        }
        Ok(())
    }

    /// Reads on from a string's opening quote.
    fn read_string(&mut self, value: &mut Vec<u8>) -> io::Result<StringEnd> {
        loop {
            let bytes = self.stream.fill_buf()?;
            if bytes.is_empty() {
                return Ok(StringEnd::Cut);
            }
            let found = memchr::memchr3(b'"', b'\\', b'\n', bytes);
            let special = found.map(|at| bytes[at]);
            let len = found.unwrap_or(bytes.len());
            extend_escaped(value, &bytes[..len]);
            self.stream.consume(len);
            check_len(value)?;
            match special {
                None => {}
                Some(b'\n') => return Ok(StringEnd::Cut),
                Some(byte) => {
                    value.push(byte);
                    self.stream.consume(1);
                    if byte == b'"' {
                        return Ok(StringEnd::Closed);
                    }
                    if let Some(escaped) = self.peek()? {
                        value.push(escaped);
                        self.stream.consume(1);
                    }
                }
            }
        }
    }

    /// Completes a character, so that a stray `“` is reported as bad JSON and not as bad UTF-8.
    fn read_continuation_bytes(&mut self, value: &mut Vec<u8>) -> io::Result<()> {
        for _ in 0..3 {
            let Some(byte @ 0x80..0xc0) = self.peek()? else { break };
            value.push(byte);
            self.advance(byte);
        }
        Ok(())
    }
}

#[derive(PartialEq)]
enum StringEnd {
    Closed,
    /// By the end of the line or of the file.
    Cut,
}

/// JSON that was written by hand or with `printf` may have a bare tab or another control code in a string. A carriage
/// return is left to fail, as it more likely ends a line that was cut.
fn extend_escaped(value: &mut Vec<u8>, text: &[u8]) {
    if text.iter().copied().min().is_none_or(|least| least >= b' ') {
        return value.extend_from_slice(text);
    }
    for &byte in text {
        if byte < b' ' && byte != b'\r' {
            value.extend_from_slice(format!("\\u{byte:04x}").as_bytes());
        } else {
            value.push(byte);
        }
    }
}

fn is_list_byte(byte: u8) -> bool {
    matches!(byte, b'0'..=b'9' | b',' | b':' | b' ')
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}

fn check_len(value: &[u8]) -> io::Result<()> {
    if value.len() > MAX_RECORD_LEN {
        let advice = "write shorter records, one to a line, as `jq -c '.data[]'` does for those in a \"data\" field";
        return Err(io::Error::other(format!("the JSON value is longer than {} MiB; {advice}", MAX_RECORD_LEN >> 20)));
    }
    Ok(())
}

/// As much of the value at the start of `json` as is there, with null for `NaN` and `Infinity`.
pub(crate) fn first_value(json: &[u8]) -> Vec<u8> {
    let mut value = Vec::new();
    // Past a limit, the part that was read is all there is to go by.
    let _ = Scanner::new(json).read_value(&mut value, 0);
    value
}
