//! A prepared file while it is written, and how processes avoid writing the same one twice.
//!
//! A lock may not reach across the nodes of a network file system, so it only saves work: every writer has a file of
//! its own.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::{Corpus, HEADER_LEN};
use crate::error::{Error, Result};
use crate::hash::Hash;

/// How long another process's draft may stand still before this one writes its own. The other may be frozen.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// A draft that is this old, and that nobody has locked, is removed.
const ABANDONED: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(20);
/// Syncing as the file grows keeps the last sync well within [`STALL_TIMEOUT`].
const SYNC_EVERY: u64 = 256 << 20;

/// A prepared file under a temporary name. It is removed unless it is published.
pub(crate) struct Draft {
    file: File,
    path: PathBuf,
    hasher: blake3::Hasher,
    /// Short writes gather here, since BLAKE3 is several times faster on long ones.
    pending: Vec<u8>,
    published: bool,
    /// The locked file that others watch, with its path. It is as long as the draft, but holds nothing.
    marker: Option<(File, PathBuf)>,
}

/// The end of a wait for the right to write.
pub(crate) enum Claim {
    /// Another process wrote the corpus.
    Done(Corpus),
    /// This one must.
    Mine(Box<Draft>),
}

impl Draft {
    /// Waits until `done` finds the corpus, or no other process is getting on with it under the marker at `path`.
    pub(crate) fn claim(path: &Path, done: impl Fn() -> Option<Corpus>) -> Result<Claim> {
        let failed = |cause| Error::storage(path, cause);
        let mut size = 0;
        let mut last_growth = Instant::now();
        while last_growth.elapsed() < STALL_TIMEOUT {
            if let Some(corpus) = done() {
                return Ok(Claim::Done(corpus));
            }
            let Ok(file) = File::options().read(true).write(true).create(true).truncate(false).open(path) else {
                break;
            };
            let opened = file.metadata().map_err(failed)?;
            match file.try_lock() {
                // The last holder may have removed the file since it was opened here.
                Ok(()) if path.metadata().is_ok_and(|named| named.ino() == opened.ino()) => {
                    let mut draft = Self::unshared(path)?;
                    draft.marker = Some((file, path.to_owned()));
                    return Ok(match done() {
                        Some(corpus) => Claim::Done(corpus),
                        None => Claim::Mine(Box::new(draft)),
                    });
                }
                Ok(()) | Err(TryLockError::WouldBlock) => std::thread::sleep(POLL),
                // Some network file systems have no locks.
                Err(TryLockError::Error(_)) => break,
            }
            if opened.len() != size {
                size = opened.len();
                last_growth = Instant::now();
            }
        }
        Ok(Claim::Mine(Box::new(Self::unshared(path)?)))
    }

    /// A draft beside `path` that no other process knows of.
    pub(crate) fn unshared(path: &Path) -> Result<Self> {
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let own = path.with_extension(format!("{}-{nanos}.part", std::process::id()));
        let file = File::create_new(&own).map_err(|cause| Error::storage(path, cause))?;
        let _ = file.try_lock();
        Self::start(file, own).map_err(|cause| Error::storage(path, cause))
    }

    /// Removes the drafts in `folder` whose writers were killed. Locks may not reach across nodes, so age counts too.
    pub(crate) fn sweep(folder: &Path) {
        let abandoned = |path: &PathBuf| {
            let file = File::options().write(true).open(path).ok()?;
            let age = file.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            (age > ABANDONED && file.try_lock().is_ok()).then_some(file)
        };
        let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "part")) {
            if let Some(_lock) = abandoned(&path) {
                let _ = fs::remove_file(&path);
            }
        }
    }

    fn start(mut file: File, path: PathBuf) -> io::Result<Self> {
        file.write_all(&[0; HEADER_LEN])?;
        Ok(Self { file, path, hasher: blake3::Hasher::new(), pending: Vec::new(), published: false, marker: None })
    }

    /// The bytes of text so far.
    pub(crate) fn len(&self) -> u64 {
        self.hasher.count() + self.pending.len() as u64
    }

    /// The folder that the draft lies in, which has room for large files.
    pub(crate) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub(crate) fn write(&mut self, mut text: &[u8]) -> Result<()> {
        const BLOCK: usize = 1 << 18;
        while !text.is_empty() {
            let (now, later) = text.split_at(text.len().min(BLOCK - self.pending.len()));
            self.pending.extend_from_slice(now);
            if self.pending.len() == BLOCK {
                self.flush()?;
            }
            text = later;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.hasher.update(&self.pending);
        let failed = |cause| Error::storage(&self.path, cause);
        self.file.write_all(&self.pending).map_err(failed)?;
        self.pending.clear();
        if let Some((marker, _)) = &self.marker {
            let _ = marker.set_len(self.hasher.count());
        }
        if self.hasher.count().is_multiple_of(SYNC_EVERY) {
            self.file.sync_data().map_err(failed)?;
        }
        Ok(())
    }

    /// The hash of the text so far.
    pub(crate) fn hash(&mut self) -> Result<Hash> {
        self.flush()?;
        Ok(self.hasher.finalize().into())
    }

    /// Completes the file, and gives it its name in one step.
    pub(crate) fn publish(mut self, target: &Path) -> Result<Corpus> {
        let hash = self.hash()?;
        self.write_header_and_rename(hash, target).map_err(|cause| Error::storage(target, cause))?;
        self.published = true;
        Corpus::open(target)
    }

    fn write_header_and_rename(&self, hash: Hash, target: &Path) -> io::Result<()> {
        let header = super::header(&super::map(&self.file)?[HEADER_LEN..], hash);
        self.file.write_all_at(&header, 0)?;
        self.file.sync_all()?;
        fs::rename(&self.path, target)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.published {
            let _ = fs::remove_file(&self.path);
        }
        if let Some((_, marker)) = &self.marker {
            let _ = fs::remove_file(marker);
        }
    }
}
