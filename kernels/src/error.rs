//! What can go wrong on a device.

/// A device's failure, in words for its user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The user asked for something that this machine does not have, or that does not fit in it.
    #[error("{0}")]
    Usage(String),
    /// The device or its libraries failed.
    #[error("{0}")]
    Device(String),
}

/// A device's result.
pub type Result<T> = std::result::Result<T, Error>;
