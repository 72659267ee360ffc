//! Adds each file's documents to a corpus, and tells the user of what was left out or is in doubt.

use std::fmt::Display;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use super::documents::Documents;
use super::format::{self, Content};
use super::{Sources, field, json_line};
use crate::error::{Error, Result};
use crate::files::{DataFile, Entry, Stream};
use crate::prepared::{Corpus, Draft};
use crate::records::parquet::ColumnReader;
use crate::records::{Format, JsonRecords, Record, Wanted};

const MAX_WARNINGS: u64 = 10;

pub(super) struct Builder<'a> {
    sources: &'a Sources,
    documents: Documents<'a>,
    /// Those that were logged, and how many there were to log.
    warnings: Vec<String>,
    doubts: u64,
    has_read_records: bool,
    /// The first file that was taken whole, and how many were.
    first_plain_file: Option<PathBuf>,
    plain_files: u64,
}

impl<'a> Builder<'a> {
    pub(super) fn new(sources: &'a Sources, draft: &'a mut Draft) -> Self {
        let documents = Documents::new(draft, sources.raw);
        Self {
            sources,
            documents,
            warnings: Vec::new(),
            doubts: 0,
            has_read_records: false,
            first_plain_file: None,
            plain_files: 0,
        }
    }

    /// What is not text is an error where the user named it, and is left out where a folder holds it.
    pub(super) fn add(&mut self, entry: &Entry) -> Result<()> {
        let Entry { path, named, .. } = entry;
        match format::identify(entry, self.sources)? {
            Content::Text(file) => self.add_text(file)?,
            Content::DoubtfulText(file, doubt) => {
                self.warn(path, doubt);
                self.add_text(file)?;
            }
            Content::Records(file, format) => self.add_records(file, format)?,
            Content::Parquet(file) => self.add_parquet(file)?,
            Content::Binary(file) if *named => {
                self.warn(path, "does not look like text, so its bytes are taken as they are");
                self.count_plain_file(path);
                each_piece(path, file.into_utf8()?, |piece| self.documents.extend_exactly(piece))?;
            }
            Content::Binary(_) => self.warn(path, "left out, as it is not text; --raw takes every file"),
            Content::Prepared if *named => {
                self.sources.warn_of_prepared(path);
                let corpus = Corpus::open(path)?;
                self.documents.extend_exactly(corpus.as_ref())?;
                corpus.verify()?;
            }
            Content::Prepared => self.warn(path, "left out, as it is a prepared corpus; name it to use it"),
            Content::Unsupported(what) if *named => return Err(Error::input(path, format!("this is {what}"))),
            Content::Unsupported(what) => self.warn(path, format!("left out, as it is {what}")),
        }
        self.documents.end();
        Ok(())
    }

    /// Sees to it that a field which the user named is never ignored in silence, and returns all warnings.
    pub(super) fn finish(mut self) -> Result<Vec<String>> {
        if self.doubts > MAX_WARNINGS {
            self.log(format!("and {} more such warnings", self.doubts - MAX_WARNINGS));
        }
        let (Some(field), Some(first)) = (self.sources.named_field(), &self.first_plain_file) else {
            return Ok(self.warnings);
        };
        if !self.has_read_records && !self.sources.field_is_used_elsewhere {
            let cause = format!("plain text, and no records with a {field:?} field; leave out --text-field");
            return Err(Error::inputs(&self.sources.paths, cause));
        }
        let others = if self.plain_files > 1 { format!(" and {} more", self.plain_files - 1) } else { String::new() };
        self.log(format!(
            "{}{others}: taken whole as plain text, to which --text-field does not apply",
            first.display()
        ));
        Ok(self.warnings)
    }

    fn add_text(&mut self, file: DataFile) -> Result<()> {
        let path = file.path.clone();
        let raw = self.sources.raw;
        let stream = if raw { file.stream } else { file.into_utf8()? };
        self.count_plain_file(&path);
        let mut is_utf8 = true;
        each_piece(&path, stream, |piece| {
            is_utf8 = is_utf8 && (raw || is_utf8_inside(piece));
            self.documents.extend(piece)
        })?;
        if !is_utf8 {
            let advice = "if it has another encoding, convert it with iconv";
            self.warn(&path, format!("is not all UTF-8, and is taken as it is; {advice}"));
        }
        Ok(())
    }

    fn add_records(&mut self, file: DataFile, format: Format) -> Result<()> {
        let path = file.path.clone();
        let name = self.sources.field();
        let wanted = Wanted::any_of(&[name]);
        let mut nulls = 0;
        if format == Format::Json {
            let mut records = JsonRecords::new(path.clone(), file.into_utf8()?, wanted);
            while let Some(record) = records.next() {
                self.add_record(&record?, &mut nulls)?;
                while let Some(text) = records.take_line(|line| json_line::text_in(line, name))? {
                    self.documents.add(text.as_bytes())?;
                }
            }
        } else {
            for record in file.records(format, &wanted)? {
                self.add_record(&record?, &mut nulls)?;
            }
        }
        self.end_records(&path, nulls);
        Ok(())
    }

    fn add_record(&mut self, record: &Record, nulls: &mut u64) -> Result<()> {
        match field::text_of(record, self.sources)? {
            Some(text) => self.documents.add(text.as_bytes())?,
            None => *nulls += 1,
        }
        Ok(())
    }

    fn add_parquet(&mut self, file: DataFile) -> Result<()> {
        let path = file.path.clone();
        let reader = ColumnReader::open(file, self.documents.draft.folder())?;
        let column =
            field::parquet_column(&reader, self.sources.field()).map_err(|cause| Error::input(&path, cause))?;
        let nulls = reader.for_each(column, |text| self.documents.add(text))?;
        self.end_records(&path, nulls);
        Ok(())
    }

    fn end_records(&mut self, path: &Path, nulls: u64) {
        self.has_read_records = true;
        if nulls > 0 {
            self.warn(path, format!("left out {nulls} of its records, whose {:?} is null", self.sources.field()));
        }
    }

    fn count_plain_file(&mut self, path: &Path) {
        self.first_plain_file.get_or_insert_with(|| path.to_owned());
        self.plain_files += 1;
    }

    fn warn(&mut self, path: &Path, warning: impl Display) {
        self.doubts += 1;
        if self.doubts <= MAX_WARNINGS {
            self.log(format!("{}: {warning}", path.display()));
        }
    }

    fn log(&mut self, warning: String) {
        tracing::warn!("{warning}");
        self.warnings.push(warning);
    }
}

fn each_piece(path: &Path, mut stream: Stream, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    loop {
        let piece = stream.fill_buf().map_err(|cause| Error::input(path, cause))?;
        let len = piece.len();
        if len == 0 {
            return Ok(());
        }
        take(piece)?;
        stream.consume(len);
    }
}

/// Whether a piece is UTF-8, but for a character that is cut at either end.
fn is_utf8_inside(piece: &[u8]) -> bool {
    let cut = piece.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
    std::str::from_utf8(&piece[cut..]).err().is_none_or(|error| error.error_len().is_none())
}
