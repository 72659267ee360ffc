//! What can go wrong while a corpus is read or stored.

use std::fmt::Display;
use std::path::Path;

/// A failure, in words for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The user's files are missing, damaged or not text.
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

    pub(crate) fn line(path: &Path, line: u64, cause: impl Display) -> Self {
        Self::Input(format!("{}:{line}: {cause}", path.display()))
    }

    pub(crate) fn storage(path: &Path, cause: impl Display) -> Self {
        let folder = path.parent().unwrap_or(path).display();
        Self::Storage(format!("cannot store the corpus in {folder}: {cause}; use a writable folder with room for it"))
    }
}
