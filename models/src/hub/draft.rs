//! A blob while it is downloaded.
//!
//! Locks may not reach across the nodes of a network file system, so no two processes ever write to one file. Each has
//! its own draft, `ETAG.RANDOM.incomplete`, and resumes another's by copying it.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ring::digest::{Context, SHA256};

use super::cache::unique_name;

/// A draft that has not grown for this long is not waited for.
const STALLED: Duration = Duration::from_secs(5);
/// One that has not grown for this long is removed once it is copied.
const ABANDONED: Duration = Duration::from_secs(60);

/// Unless it is published, its file stays for the next download to resume.
pub(super) struct Draft {
    blob: PathBuf,
    path: PathBuf,
    file: File,
    len: u64,
    hash: Context,
}

/// Another process's draft of the same blob.
struct Other {
    path: PathBuf,
    len: u64,
    /// The time since it last grew.
    idle: Duration,
}

impl Draft {
    pub(super) fn create(blob: &Path) -> io::Result<Self> {
        let path = unique_name(blob)?.with_added_extension("incomplete");
        Ok(Self { blob: blob.into(), file: File::create_new(&path)?, path, len: 0, hash: Context::new(&SHA256) })
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// In hex.
    pub(super) fn sha256(&self) -> String {
        self.hash.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    pub(super) fn clear(&mut self) -> io::Result<()> {
        self.len = 0;
        self.hash = Context::new(&SHA256);
        self.file.set_len(0)?;
        self.file.rewind()
    }

    /// Whether another process has removed its file.
    pub(super) fn is_lost(&self) -> bool {
        !self.path.exists()
    }

    fn others(&self) -> Vec<Other> {
        let prefix = format!("{}.", self.blob.file_name().unwrap_or_default().display());
        let describe = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            if !name.starts_with(&prefix) || !name.ends_with(".incomplete") || entry.path() == self.path {
                return None;
            }
            // Opening it makes a network file system look again.
            let metadata = File::open(entry.path()).ok()?.metadata().ok()?;
            // Another node's clock may be ahead.
            let idle = metadata.modified().ok()?.elapsed().unwrap_or_else(|ahead| ahead.duration());
            Some(Other { path: entry.path(), len: metadata.len(), idle })
        };
        self.blob.with_file_name("").read_dir().into_iter().flatten().flatten().filter_map(describe).collect()
    }

    /// The length of a draft that another process is getting on with. Of those that start together, the one whose
    /// draft has the first name goes ahead.
    pub(super) fn progress_elsewhere(&self) -> Option<u64> {
        let is_ahead = |other: &Other| other.idle < STALLED && (other.len > 0 || other.path < self.path);
        self.others().into_iter().filter(is_ahead).map(|other| other.len).max()
    }

    /// Copies the longest other draft.
    pub(super) fn resume(&mut self) -> io::Result<()> {
        let Some(longest) = self.others().into_iter().max_by_key(|other| other.len) else { return Ok(()) };
        let Ok(mut source) = File::open(&longest.path) else { return Ok(()) };
        if io::copy(&mut source, self).is_err() {
            return self.clear();
        }
        if longest.idle > ABANDONED {
            let _ = fs::remove_file(longest.path);
        }
        Ok(())
    }

    /// Gives it the blob's name in one step, and removes the other drafts.
    pub(super) fn publish(&self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, &self.blob)?;
        for other in self.others() {
            let _ = fs::remove_file(other.path);
        }
        Ok(())
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.file.write(bytes)?;
        self.hash.update(&bytes[..len]);
        self.len += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if self.len == 0 || self.blob.is_file() {
            let _ = fs::remove_file(&self.path);
        } else {
            // The next download then need not wait to see that it has stopped.
            let _ = self.file.set_modified(SystemTime::now() - 2 * ABANDONED);
        }
    }
}
