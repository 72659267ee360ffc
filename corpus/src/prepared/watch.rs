//! Notices when a prepared file is changed under the process that has it mapped.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::split::PatchedMap;
use super::{Corpus, Split};
use crate::error::{Error, Result};

/// What the file system tells of a file's bytes without their being read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    inode: u64,
    len: u64,
    modified: (i64, i64),
    /// Tools can set the time of modification back, but not this one. A rename or a `chmod` moves it too.
    changed: (i64, i64),
}

impl Stamp {
    pub(super) fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            len: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

/// Makes sure that work on some corpora saw the text that their hashes name. It costs an `fstat` for each.
#[derive(Default)]
pub struct Watch {
    files: Vec<WatchedFile>,
}

struct WatchedFile {
    corpus: Corpus,
    /// The training text, if the corpus is split.
    patched: Option<Arc<PatchedMap>>,
    /// From when the text was last known to be right.
    stamp: Stamp,
}

/// What has become of a file whose text is right.
#[derive(PartialEq)]
enum Since {
    Untouched,
    /// It may have held something else meanwhile.
    Touched,
}

impl Watch {
    /// Watches a corpus.
    pub fn with(mut self, corpus: &Corpus) -> Self {
        self.files.push(WatchedFile { corpus: corpus.clone(), patched: None, stamp: corpus.stamp() });
        self
    }

    /// Watches both parts of a corpus.
    pub fn with_split(mut self, split: &Split) -> Self {
        let corpus = split.patched.corpus.clone();
        self.files.push(WatchedFile { stamp: corpus.stamp(), corpus, patched: Some(split.patched.clone()) });
        self
    }

    /// The result of `read`, if the text was right for all of its time. Where a file was touched but still has its hash,
    /// as after `touch` or `mv`, `read` runs again.
    pub fn read<T>(&mut self, mut read: impl FnMut() -> T) -> Result<T> {
        loop {
            let result = read();
            let mut is_untouched = true;
            for file in &mut self.files {
                is_untouched &= file.check()? == Since::Untouched;
            }
            if is_untouched {
                return Ok(result);
            }
        }
    }
}

impl WatchedFile {
    fn check(&mut self) -> Result<Since> {
        let metadata = self.corpus.file().metadata().map_err(|cause| self.error(&format!("is gone ({cause})")))?;
        let stamp = Stamp::of(&metadata);
        if stamp.len < self.stamp.len {
            return Err(self.error("was cut short"));
        }
        self.check_readable()?;
        // Deleting a file, as `brood prepare` does in replacing it, leaves its bytes to those who have it open.
        let is_only_deleted = metadata.nlink() == 0 && Stamp { changed: self.stamp.changed, ..stamp } == self.stamp;
        if stamp == self.stamp || is_only_deleted {
            return Ok(Since::Untouched);
        }
        let is_intact = self.corpus.matches_hash() && self.patched.as_ref().is_none_or(|map| map.has_its_patches());
        self.check_readable()?;
        if !is_intact || stamp.len != self.stamp.len {
            return Err(self.error("was overwritten"));
        }
        self.stamp = stamp;
        Ok(Since::Touched)
    }

    fn check_readable(&self) -> Result<()> {
        if self.corpus.is_lost() || self.patched.as_ref().is_some_and(|map| map.is_lost()) {
            return Err(self.error("was cut short, or its disk failed,"));
        }
        Ok(())
    }

    fn error(&self, what: &str) -> Error {
        let advice = "restore it or prepare it again, and then repeat the command";
        Error::input(self.corpus.path(), format!("the prepared corpus {what} while it was in use; {advice}"))
    }
}
