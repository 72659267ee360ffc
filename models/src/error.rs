//! What can go wrong with a model.

pub(crate) use brood_kernels::OptionName;

/// A failure, in words for its user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model, the prompt, the text or a setting cannot be used.
    #[error("{0}")]
    Input(String),
    /// The device failed.
    #[error("{0}")]
    Device(String),
    /// The hub failed, or its files could not be stored.
    #[error("{0}")]
    Download(String),
}

/// A model's result.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn file(path: &std::path::Path, problem: impl std::fmt::Display) -> Self {
        Self::Input(format!("{}: {problem}", path.display()))
    }

    /// The same kind of failure, in other words.
    pub(crate) fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        let (Self::Input(message) | Self::Device(message) | Self::Download(message)) = &mut self;
        *message = reword(message);
        self
    }

    pub(crate) fn from_device(error: brood_kernels::Error) -> Self {
        match error {
            brood_kernels::Error::Usage(message) => Self::Input(message),
            brood_kernels::Error::Device(message) => Self::Device(message),
        }
    }
}
