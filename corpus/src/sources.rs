//! A user's files, and how they become one text.

use std::fmt::Display;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use crate::documents::Documents;
use crate::draft::{Claim, Draft};
use crate::error::{Error, Result};
use crate::format::{self, Content};
use crate::head::Stream;
use crate::listing::{Entry, Listing};
use crate::prepared::{Corpus, is_prepared};
use crate::{jsonl, parquet};

/// The files and folders of a corpus, and how to read them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sources {
    /// Files, folders and pipes, in order. `-` is standard input.
    pub paths: Vec<PathBuf>,
    /// The field of JSON lines, or the column of Parquet, that holds the text.
    pub text_field: String,
    /// Keeps BOMs, encodings and line ends, and takes binary files too.
    pub raw: bool,
    /// Files and folders to pass over where a folder holds them, such as the run's own output.
    pub leave_out: Vec<PathBuf>,
}

impl Sources {
    /// `paths`, read in the default way.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        let paths = paths.into_iter().map(Into::into).collect();
        Self { paths, text_field: "text".into(), raw: false, leave_out: Vec::new() }
    }

    /// Writes the corpus to a prepared file at `out`. It replaces an older prepared file, and nothing else.
    pub fn prepare(&self, out: &Path) -> Result<Corpus> {
        let occupied = out.metadata().is_ok_and(|found| !found.is_file() || found.len() > 0) && !is_prepared(out);
        let Some(name) = out.file_name().filter(|_| !occupied) else {
            return Err(Error::input(out, "exists and is not a prepared corpus; give --out the name of a new file"));
        };
        let mut sources = self.clone();
        sources.leave_out.push(out.to_owned());
        let listing = Listing::of(&sources)?;
        let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder).map_err(|cause| Error::storage(out, cause))?;
        match Draft::claim(&folder.join(format!(".{}.part", name.display())), || None)? {
            Claim::Done(corpus) => Ok(corpus),
            Claim::Mine(mut draft) => self.write(&listing, &mut draft).and_then(|()| draft.publish(out)),
        }
    }

    /// The one prepared file that these sources are, if they are.
    pub(crate) fn prepared(&self) -> Option<&Path> {
        match &self.paths[..] {
            [path] if is_prepared(path) => Some(path),
            _ => None,
        }
    }

    pub(crate) fn write(&self, listing: &Listing, draft: &mut Draft) -> Result<()> {
        let mut reader = Reader { sources: self, documents: Documents::new(draft, self.raw), warnings: 0 };
        listing.entries.iter().try_for_each(|entry| reader.add(entry))?;
        if reader.warnings > MOST_WARNINGS {
            tracing::warn!("and {} more such warnings", reader.warnings - MOST_WARNINGS);
        }
        if draft.len() == 0 {
            let paths: Vec<_> = self.paths.iter().take(3).map(|path| path.display().to_string()).collect();
            let more = if self.paths.len() > paths.len() { " and the rest" } else { "" };
            return Err(Error::Input(format!("{}{more}: the corpus is empty; pass files with text", paths.join(", "))));
        }
        Ok(())
    }
}

const MOST_WARNINGS: u64 = 10;

struct Reader<'a> {
    sources: &'a Sources,
    documents: Documents<'a>,
    warnings: u64,
}

impl Reader<'_> {
    /// What is not text is an error where the user named it, and is left out where a folder holds it.
    fn add(&mut self, Entry { path, named, .. }: &Entry) -> Result<()> {
        let field = &self.sources.text_field;
        let mut nulls = 0;
        match format::open(path, self.sources).map_err(|cause| Error::input(path, cause))? {
            Content::Text(stream) => self.add_text(path, stream)?,
            Content::JsonLines(stream) => nulls = jsonl::read(path, stream, field, &mut self.documents)?,
            Content::Parquet(stream) => nulls = parquet::read(path, stream, field, &mut self.documents)?,
            Content::Binary(stream) if *named => {
                self.warn(path, "does not look like text, so its bytes are taken as they are");
                each_piece(path, stream, |piece| self.documents.extend_exactly(piece))?;
            }
            Content::Binary(_) => self.warn(path, "left out, as it is not text; --raw takes every file"),
            Content::Prepared if *named => self.documents.extend_exactly(Corpus::open(path)?.as_ref())?,
            Content::Prepared => self.warn(path, "left out, as it is a prepared corpus; name it to use it"),
            Content::Foreign(what) if *named => return Err(Error::input(path, format!("this is {what}"))),
            Content::Foreign(what) => self.warn(path, format!("left out, as it is {what}")),
        }
        if nulls > 0 {
            self.warn(path, format!("left out {nulls} of its records, whose {field:?} is null"));
        }
        self.documents.end();
        Ok(())
    }

    fn add_text(&mut self, path: &Path, stream: Stream) -> Result<()> {
        let mut utf8 = true;
        each_piece(path, stream, |piece| {
            utf8 = utf8 && (self.sources.raw || is_utf8_inside(piece));
            self.documents.extend(piece)
        })?;
        if !utf8 {
            self.warn(
                path,
                "is not all UTF-8, and is taken as it is; if it has another encoding, convert it with iconv",
            );
        }
        Ok(())
    }

    fn warn(&mut self, path: &Path, warning: impl Display) {
        self.warnings += 1;
        if self.warnings <= MOST_WARNINGS {
            tracing::warn!("{}: {warning}", path.display());
        }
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
