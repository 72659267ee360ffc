//! Files that are whole or absent, whenever the process or the machine stops.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use brood_proto::Error;

use super::lock::LockedDir;

pub(super) fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let path = path.display();
        Error::Failure(format!("cannot write {path}: {error}; make room or fix that, and the same command resumes"))
    }
}

/// The error for a file of a run folder that cannot be read.
pub fn cannot_read(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::Failure(format!("cannot read {}: {error}", path.display()))
}

/// A file's bytes, or `None` if it is not there.
pub(super) fn read(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    match fs::read(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some).map_err(cannot_read(path)),
    }
}

/// Writes a file of `dir` by temporary file, fsync and rename. The lock makes one temporary name enough.
pub(super) fn replace(dir: &LockedDir, path: &Path, parts: &[&[u8]]) -> Result<(), Error> {
    let temporary = path.with_file_name(".draft");
    dir.check()?;
    let written = File::create(&temporary).and_then(|mut file| {
        parts.iter().try_for_each(|part| file.write_all(part))?;
        file.sync_all()
    });
    // A large file takes long enough for the folder to be replaced meanwhile.
    dir.check()?;
    if let Err(error) = written.and_then(|()| fs::rename(&temporary, path)) {
        let _ = fs::remove_file(&temporary);
        return Err(cannot_write(path)(error));
    }
    // Some network file systems cannot sync a folder. Their renames are durable as they are.
    if let Some(folder) = path.parent() {
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
    }
    Ok(())
}

/// Files named by a prefix and a step.
#[derive(Clone, Copy)]
pub(super) struct NumberedFiles(pub &'static str);

impl NumberedFiles {
    pub fn path(self, dir: &Path, step: u64) -> PathBuf {
        dir.join(format!("{}-{step:08}", self.0))
    }

    /// The steps that have a file, oldest first.
    pub fn steps(self, dir: &Path) -> Result<Vec<u64>, Error> {
        let step = |name: &str| name.strip_prefix(self.0)?.strip_prefix('-')?.parse::<u64>().ok();
        let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(cannot_read(dir))?;
        let mut steps: Vec<u64> = entries.iter().filter_map(|entry| step(entry.file_name().to_str()?)).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    pub fn retain(self, dir: &LockedDir, keep: impl Fn(u64) -> bool) -> Result<(), Error> {
        for step in self.steps(dir)?.into_iter().filter(|&step| !keep(step)) {
            let path = self.path(dir, step);
            dir.check()?;
            fs::remove_file(&path).map_err(cannot_write(&path))?;
        }
        Ok(())
    }
}

/// A file that grows at its end. What is added waits in memory until it is flushed.
pub(super) struct Log {
    path: PathBuf,
    file: File,
    pub pending: Vec<u8>,
}

impl Log {
    /// Opens or creates a file of `dir`, and cuts it to `length`.
    pub fn open(dir: &LockedDir, path: PathBuf, length: u64) -> Result<Self, Error> {
        dir.check()?;
        let file = File::options().append(true).create(true).open(&path);
        let file = file.and_then(|file| file.set_len(length).map(|()| file)).map_err(cannot_write(&path))?;
        Ok(Self { path, file, pending: Vec::new() })
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.file.write_all(&std::mem::take(&mut self.pending)).map_err(cannot_write(&self.path))
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        self.flush()?;
        self.file.sync_data().map_err(cannot_write(&self.path))
    }
}
