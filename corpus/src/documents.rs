//! Documents joined into one text, with their line ends made alike.

use std::time::{Duration, Instant};

use crate::draft::Draft;
use crate::error::Result;

pub(crate) const BOM: &[u8] = b"\xef\xbb\xbf";
const SEPARATOR: &[u8] = b"\n\n";
const REPORT_EVERY: Duration = Duration::from_secs(10);

/// Writes documents, a piece at a time. Empty ones leave no trace.
pub(crate) struct Documents<'a> {
    pub(crate) draft: &'a mut Draft,
    raw: bool,
    /// The document has some text in the draft.
    begun: bool,
    /// The last piece ended in a carriage return, whose line feed may start the next.
    after_return: bool,
    next_report: Instant,
    next_look: u64,
}

impl<'a> Documents<'a> {
    pub(crate) fn new(draft: &'a mut Draft, raw: bool) -> Self {
        Self {
            draft,
            raw,
            begun: false,
            after_return: false,
            next_report: Instant::now() + REPORT_EVERY / 5,
            next_look: 0,
        }
    }

    /// Adds a whole document.
    pub(crate) fn add(&mut self, text: &[u8]) -> Result<()> {
        self.extend(text)?;
        self.end();
        Ok(())
    }

    /// Adds to the document. Its first piece must hold the whole of any BOM.
    pub(crate) fn extend(&mut self, mut text: &[u8]) -> Result<()> {
        if self.raw {
            return self.extend_exactly(text);
        }
        while let (false, Some(rest)) = (self.begun, text.strip_prefix(BOM)) {
            text = rest;
        }
        while !text.is_empty() {
            if std::mem::take(&mut self.after_return) {
                text = text.strip_prefix(b"\n").unwrap_or(text);
            }
            let Some(at) = memchr::memchr(b'\r', text) else { return self.extend_exactly(text) };
            self.extend_exactly(&text[..at])?;
            self.extend_exactly(b"\n")?;
            (text, self.after_return) = (&text[at + 1..], true);
        }
        Ok(())
    }

    /// Adds to the document with no change to the bytes.
    pub(crate) fn extend_exactly(&mut self, text: &[u8]) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if !std::mem::replace(&mut self.begun, true) && self.draft.len() > 0 {
            self.draft.write(SEPARATOR)?;
        }
        self.report();
        self.draft.write(text)
    }

    /// Ends the document.
    pub(crate) fn end(&mut self) {
        (self.begun, self.after_return) = (false, false);
    }

    fn report(&mut self) {
        if self.draft.len() >= self.next_look {
            self.next_look = self.draft.len() + (1 << 20);
            if Instant::now() >= self.next_report {
                self.next_report = Instant::now() + REPORT_EVERY;
                tracing::info!("building the corpus: {} MiB so far", self.draft.len() >> 20);
            }
        }
    }
}
