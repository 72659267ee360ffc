//! The lock that lets one process write a run folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use brood_proto::Error;

use super::files::cannot_write;

pub(super) const FILE: &str = "lock";

/// The path of a run folder, with the right to write there. The lock lasts until the last clone is dropped.
///
/// A path may come to name another folder, as when a live run's is deleted and a new run takes its name. So whatever
/// creates, renames or removes a file [checks](Self::check) first. Files that are open stay in the old folder.
#[derive(Clone, Debug)]
pub struct LockedDir {
    dir: PathBuf,
    /// The kernel lets go of it when the process ends, however it ends. An error says why the folder is only read.
    lock: Result<Arc<File>, Error>,
}

impl LockedDir {
    /// Makes the folder if it is not there, and takes its lock. One that cannot be written is refused, unless it
    /// `may_be_read_only`.
    pub(super) fn acquire(dir: &Path, may_be_read_only: bool) -> Result<Self, Error> {
        let open = |()| File::options().create(true).append(true).open(dir.join(FILE));
        let lock = match fs::create_dir_all(dir).and_then(open) {
            Ok(lock) => lock,
            Err(error) => {
                let refusal = Error::Usage(format!("cannot use {} as a run folder: {error}", dir.display()));
                let is_read_only = matches!(error.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied);
                if is_read_only && may_be_read_only {
                    return Ok(Self { dir: dir.to_owned(), lock: Err(refusal) });
                }
                return Err(refusal);
            }
        };
        // A coordinator that was just killed may take a moment to go.
        for _ in 0..20 {
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::Error(error)) => {
                    tracing::warn!("cannot lock {} ({error}); start no other coordinator on it", dir.display())
                }
                Err(TryLockError::WouldBlock) => {
                    std::thread::sleep(Duration::from_millis(50));
                    continue;
                }
            }
            return Ok(Self { dir: dir.to_owned(), lock: Ok(Arc::new(lock)) });
        }
        Err(Error::Usage(format!("another coordinator is using {}; stop it, or choose a new --out", dir.display())))
    }

    /// Fails unless the path still leads to the lock that is held.
    pub fn check(&self) -> Result<(), Error> {
        let lock = self.lock.as_ref().map_err(Error::clone)?;
        let path = self.dir.join(FILE);
        // No other file can be given the inode of one that is open.
        let is_held = || -> io::Result<bool> {
            let held = lock.metadata()?;
            let named = path.metadata()?;
            Ok((held.dev(), held.ino()) == (named.dev(), named.ino()))
        };
        let gone = [ErrorKind::NotFound, ErrorKind::NotADirectory, ErrorKind::StaleNetworkFileHandle];
        match is_held() {
            Ok(true) => Ok(()),
            Err(error) if !gone.contains(&error.kind()) => Err(cannot_write(&path)(error)),
            _ => Err(Error::Failure(format!(
                "{} or its lock was deleted, moved or replaced during the run, so the run has stopped and writes \
                 nothing more there; if the folder still exists, the same command with its present --out resumes",
                self.dir.display()
            ))),
        }
    }

    /// Moves the time that [`last_sign_of_life`](super::last_sign_of_life) gives. A failure only makes a page take the
    /// run for stopped.
    pub(crate) fn touch(&self) {
        if let Ok(lock) = &self.lock {
            let _ = lock.set_modified(SystemTime::now());
        }
    }
}

impl Deref for LockedDir {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.dir
    }
}
