//! What can go wrong while users' files are read, or a corpus is stored.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// A failure, in words for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The user's files are missing, damaged or not what is needed.
    #[error("{0}")]
    Input(String),
    /// The corpus could not be stored or mapped.
    #[error("{0}")]
    Storage(String),
}

/// The result of reading or storing a corpus.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn input(path: &Path, cause: impl Display) -> Self {
        Self::Input(format!("{}: {cause}", path.display()))
    }

    /// The fault of several paths together.
    pub(crate) fn inputs(paths: &[PathBuf], cause: impl Display) -> Self {
        let named: Vec<_> = paths.iter().take(3).map(|path| path.display().to_string()).collect();
        let more = if paths.len() > named.len() { " and the rest" } else { "" };
        Self::Input(format!("{}{more}: {cause}", named.join(", ")))
    }

    pub(crate) fn storage(path: &Path, cause: impl Display) -> Self {
        let folder = path.parent().unwrap_or(path).display();
        Self::Storage(format!("cannot store the corpus in {folder}: {cause}; use a writable folder with room for it"))
    }
}
