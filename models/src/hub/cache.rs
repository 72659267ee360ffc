//! One model's folder in the hub cache.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/NAME` links to it, `refs/REVISION` names a commit, and
//! `.no_exist/COMMIT/NAME` says that the commit has no such file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::id::{HubId, is_hex, is_plain_name};
use crate::error::{Error, Result};

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, id: &HubId) -> Self {
        let name = format!("models--{}", id.name.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The commit that `revision` stood for when it was first fetched.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        if is_hex(revision, 40) {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_plain_name(commit))
    }

    fn place(&self, kind: &str, commit: &str, name: &str) -> PathBuf {
        self.folder.join(kind).join(commit).join(name)
    }

    pub(super) fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.place("snapshots", commit, name)).filter(|path| path.is_file())
    }

    pub(super) fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.place(".no_exist", commit, name).is_file()
    }

    /// Only of a commit that is known to exist. In a read-only cache the hub is asked again next time.
    pub(super) fn note_absent(&self, commit: &str, name: &str) {
        let path = self.place(".no_exist", commit, name);
        if self.folder.join("snapshots").join(commit).is_dir() {
            let _ = make_parent(&path).and_then(|()| File::create(path));
        }
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Waits for any other process that is downloading the blob. The lock ends with the file.
    pub(super) fn lock(&self, etag: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let file = make_parent(&self.blob(etag)).and_then(|()| make_parent(&path)).and_then(|()| File::create(&path));
        let file = file.map_err(|cause| self.unwritable(&cause))?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another process that is downloading the same file");
            file.lock().map_err(|cause| self.unwritable(&cause))?;
        }
        Ok(file)
    }

    /// Gives a blob its name in the commit.
    pub(super) fn link(&self, revision: &str, commit: &str, name: &str, etag: &str) -> Result<PathBuf> {
        let (path, reference) = (self.place("snapshots", commit, name), self.folder.join("refs").join(revision));
        let _lock = self.lock(etag)?;
        let link = || {
            make_parent(&path)?;
            if !path.is_file() {
                let _ = fs::remove_file(&path);
                // Some network drives have no links.
                let linked = std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), &path);
                linked.or_else(|_| fs::rename(self.blob(etag), &path))?;
            }
            if self.commit(revision).is_none() {
                let draft = self.blob(&format!("{etag}.ref"));
                make_parent(&reference)?;
                fs::write(&draft, commit).and_then(|()| fs::rename(&draft, &reference))?;
            }
            Ok(())
        };
        link().map_err(|cause| self.unwritable(&cause)).map(|()| path)
    }

    pub(super) fn unwritable(&self, cause: &io::Error) -> Error {
        let folder = self.folder.display();
        Error::Download(format!("cannot write to {folder}: {cause}; set HF_HOME to a writable folder with room"))
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
