//! What can end a coordinator, a worker or a client.

/// A failure, in words for its user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Bad usage or input: the same command would fail again.
    #[error("{0}")]
    Usage(String),
    /// Anything else.
    #[error("{0}")]
    Failure(String),
}
