//! A user's files, and how they become one text.

mod builder;
mod documents;
mod field;
mod format;
mod json_line;
mod json_probe;

use std::path::{Path, PathBuf};

use builder::Builder;
use format::Content;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::files::{Listing, ListingOptions, Purpose};
use crate::hash::Hash;
use crate::prepared::{Claim, Corpus, Draft, is_prepared};

/// The files and folders of a corpus, and how to read them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sources {
    /// Files, folders and pipes, in order. `-` is standard input.
    pub paths: Vec<PathBuf>,
    /// The field or column that the user named as holding the text. Without one it is `text`.
    pub text_field: Option<String>,
    /// `text_field` is meant for other sources of the same command, so these need not hold any records.
    pub field_is_used_elsewhere: bool,
    /// Keeps BOMs, encodings and line ends, and takes binary files too.
    pub raw: bool,
    /// Files and folders to skip where a folder holds them, such as the run's own output.
    pub leave_out: Vec<PathBuf>,
    /// What the text is for.
    pub purpose: Purpose,
    /// The rules by which files are read.
    pub reader: ReaderVersion,
}

/// The rules that decide what text some files give. A run keeps those that it started with, or it could not resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReaderVersion {
    /// Only JSON lines and Parquet hold records. Other JSON, CSV and the metadata of saved data sets are text.
    V1,
    /// Every format of records is read as such.
    V2,
}

impl ReaderVersion {
    /// What new runs use.
    pub const LATEST: Self = Self::V2;
}

impl Sources {
    /// `paths`, read in the default way.
    pub fn new(paths: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        Self {
            paths: paths.into_iter().map(Into::into).collect(),
            text_field: None,
            field_is_used_elsewhere: false,
            raw: false,
            leave_out: Vec::new(),
            purpose: Purpose::Training,
            reader: ReaderVersion::LATEST,
        }
    }

    /// Writes the corpus to a prepared file at `out`. It replaces an older prepared file, and nothing else.
    pub fn prepare(&self, out: &Path) -> Result<Corpus> {
        let occupied = out.metadata().is_ok_and(|found| !found.is_file() || found.len() > 0) && !is_prepared(out);
        let Some(name) = out.file_name().filter(|_| !occupied) else {
            return Err(Error::input(out, "exists and is not a prepared corpus; give --out the name of a new file"));
        };
        let mut sources = self.clone();
        sources.leave_out.push(out.to_owned());
        let listing = sources.listing()?;
        let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder).map_err(|cause| Error::storage(out, cause))?;
        match Draft::claim(&folder.join(format!(".{}.part", name.display())), || None)? {
            Claim::Done(corpus) => Ok(corpus),
            Claim::Mine(mut draft) => {
                self.write(&listing, &mut draft)?;
                draft.publish(out)
            }
        }
    }

    /// Whether any of the files holds records. A pipe may: it cannot be looked at without being used up.
    pub fn may_hold_records(&self) -> Result<bool> {
        for entry in &self.listing()?.entries {
            if !entry.path.is_file() {
                return Ok(true);
            }
            if let Content::Records(..) | Content::Parquet(_) = format::identify(entry, self)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn field(&self) -> &str {
        self.text_field.as_deref().unwrap_or("text")
    }

    /// The field that the user named, where the reader sees to it that it is obeyed.
    fn named_field(&self) -> Option<&str> {
        self.text_field.as_deref().filter(|_| self.reader != ReaderVersion::V1)
    }

    pub(crate) fn listing(&self) -> Result<Listing> {
        let purpose = (self.reader != ReaderVersion::V1).then_some(self.purpose);
        Listing::of(&self.paths, &ListingOptions { leave_out: &self.leave_out, purpose })
    }

    /// A hash that changes whenever the text may. Pipes have none.
    pub(crate) fn key(&self, listing: &Listing) -> Option<Hash> {
        let Self { reader, raw, text_field, field_is_used_elsewhere, .. } = self;
        listing.key(&format!("{reader:?} {raw} {text_field:?} {field_is_used_elsewhere}"))
    }

    /// The one prepared file that these sources are, if they are.
    pub(crate) fn prepared(&self) -> Option<&Path> {
        match &self.paths[..] {
            [path] if is_prepared(path) => Some(path),
            _ => None,
        }
    }

    /// A prepared corpus is what is left after a field was chosen, so the same flags may well be given for both.
    pub(crate) fn warn_of_prepared(&self, path: &Path) {
        if self.named_field().is_some() && !self.field_is_used_elsewhere {
            tracing::warn!("{}: a prepared corpus has no fields, so --text-field does not apply", path.display());
        }
    }

    /// Returns the warnings that it logged.
    pub(crate) fn write(&self, listing: &Listing, draft: &mut Draft) -> Result<Vec<String>> {
        let mut builder = Builder::new(self, draft);
        for entry in &listing.entries {
            builder.add(entry)?;
        }
        let warnings = builder.finish()?;
        if draft.len() == 0 {
            return Err(Error::inputs(&self.paths, "the corpus is empty; pass files with text"));
        }
        Ok(warnings)
    }
}
