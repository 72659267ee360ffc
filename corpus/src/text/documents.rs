//! Documents joined into one text, with their line ends made alike.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::files::BOM;
use crate::prepared::Draft;

const SEPARATOR: &[u8] = b"\n\n";
const REPORT_EVERY: Duration = Duration::from_secs(10);

/// Writes documents, a piece at a time. Empty ones leave no trace.
pub(super) struct Documents<'a> {
    pub(super) draft: &'a mut Draft,
    raw: bool,
    /// The document has some text in the draft.
    begun: bool,
    /// The last piece ended in a carriage return, whose line feed may start the next.
    after_return: bool,
    next_report: Instant,
    /// The clock is read only when the draft has grown to this length.
    next_clock_check: u64,
}

impl<'a> Documents<'a> {
    pub(super) fn new(draft: &'a mut Draft, raw: bool) -> Self {
        Self {
            draft,
            raw,
            begun: false,
            after_return: false,
            next_report: Instant::now() + REPORT_EVERY / 5,
            next_clock_check: 0,
        }
    }

    /// Adds a whole document.
    pub(super) fn add(&mut self, text: &[u8]) -> Result<()> {
        self.extend(text)?;
        self.end();
        Ok(())
    }

    /// Adds to the document. Its first piece must hold the whole of any BOM.
    pub(super) fn extend(&mut self, mut text: &[u8]) -> Result<()> {
        if self.raw {
            return self.extend_exactly(text);
        }
        while !self.begun && text.starts_with(BOM) {
            text = &text[BOM.len()..];
        }
        while !text.is_empty() {
            if std::mem::take(&mut self.after_return) {
                text = text.strip_prefix(b"\n").unwrap_or(text);
            }
            let Some(at) = memchr::memchr(b'\r', text) else { return self.extend_exactly(text) };
            self.extend_exactly(&text[..at])?;
            self.extend_exactly(b"\n")?;
            text = &text[at + 1..];
            self.after_return = true;
        }
        Ok(())
    }

    /// Adds to the document with no change to the bytes.
    pub(super) fn extend_exactly(&mut self, text: &[u8]) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        if !self.begun && self.draft.len() > 0 {
            self.draft.write(SEPARATOR)?;
        }
        self.begun = true;
        self.report();
        self.draft.write(text)
    }

    /// Ends the document.
    pub(super) fn end(&mut self) {
        self.begun = false;
        self.after_return = false;
    }

    fn report(&mut self) {
        if self.draft.len() >= self.next_clock_check {
            self.next_clock_check = self.draft.len() + (1 << 20);
            if Instant::now() >= self.next_report {
                self.next_report = Instant::now() + REPORT_EVERY;
                tracing::info!("building the corpus: {} MiB so far", self.draft.len() >> 20);
            }
        }
    }
}
