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

    pub(super) fn make_blobs_folder(&self) -> io::Result<()> {
        fs::create_dir_all(self.folder.join("blobs"))
    }

    /// Waits for any other process that is downloading the blob, Python's too. The lock ends with the file. It only
    /// saves work: on some network file systems it fails, or excludes no other node.
    pub(super) fn lock(&self, etag: &str) -> Option<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let file = make_parent(&path).and_then(|()| File::create(&path)).ok()?;
        if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
            tracing::info!("waiting for another process that is downloading the same file");
            file.lock().ok()?;
        }
        Some(file)
    }

    /// Gives a blob its name in the commit. Others may do the same at once, so each file is put in place by renaming.
    pub(super) fn link(&self, revision: &str, commit: &str, name: &str, etag: &str) -> Result<PathBuf> {
        let path = self.place("snapshots", commit, name);
        let linked = make_parent(&path).and_then(|()| {
            let draft = unique_name(&path)?;
            // Some network drives have no links.
            let has_links = std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), &draft).is_ok();
            fs::rename(if has_links { draft } else { self.blob(etag) }, &path)
        });
        if !path.is_file() {
            linked.map_err(|cause| self.unwritable(&cause))?;
        }
        if self.commit(revision).is_none() {
            self.write_reference(revision, commit).map_err(|cause| self.unwritable(&cause))?;
        }
        Ok(path)
    }

    fn write_reference(&self, revision: &str, commit: &str) -> io::Result<()> {
        let reference = self.folder.join("refs").join(revision);
        let draft = unique_name(&self.blob("ref"))?;
        make_parent(&reference)?;
        fs::write(&draft, commit)?;
        fs::rename(&draft, &reference)
    }

    pub(super) fn unwritable(&self, cause: &io::Error) -> Error {
        let folder = self.folder.display();
        Error::Download(format!("cannot write to {folder}: {cause}; set HF_HOME to a writable folder with room"))
    }
}

/// A path beside this one that no other process, on any node, will choose.
pub(super) fn unique_name(path: &Path) -> io::Result<PathBuf> {
    let random = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(path.with_added_extension(format!("{random:016x}")))
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
