//! Why a command ends early, and the exit status that says so.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

#[derive(Debug)]
pub enum Failure {
    /// The flags do not parse, or ask for help.
    Flags(clap::Error),
    /// Bad usage or input.
    Usage(String),
    /// A signal with this number stopped the command.
    Stopped(i32),
    /// Whoever read the results has had enough, as `head` does.
    OutputClosed,
    Other(String),
}

pub type Result<T> = std::result::Result<T, Failure>;

type WorkerResult = std::result::Result<brood_worker::Exit, brood_proto::Error>;

/// Runs a worker on the calling thread. Its panic becomes a failure, so that nothing goes on waiting for it.
pub fn catch_worker_panic(worker: impl FnOnce() -> WorkerResult) -> WorkerResult {
    let exit = catch_unwind(AssertUnwindSafe(worker));
    exit.unwrap_or_else(|_| Err(brood_proto::Error::Failure("a worker panicked".into())))
}

impl Failure {
    /// A file of the user's cannot be used.
    pub fn file(path: &Path, cause: impl Display) -> Self {
        Self::Usage(format!("{}: {cause}", path.display()))
    }

    pub fn status(&self) -> u8 {
        match self {
            Self::Flags(error) => error.exit_code() as u8,
            Self::Usage(_) => 2,
            Self::Stopped(signal) => 128 + *signal as u8,
            Self::OutputClosed => 0,
            Self::Other(_) => 1,
        }
    }
}

impl From<clap::Error> for Failure {
    fn from(error: clap::Error) -> Self {
        Self::Flags(error)
    }
}

impl From<brood_es::SettingsError> for Failure {
    fn from(error: brood_es::SettingsError) -> Self {
        Self::Usage(error.to_string())
    }
}

impl From<brood_reward::Error> for Failure {
    fn from(error: brood_reward::Error) -> Self {
        if error.is_usage() { Self::Usage(error.to_string()) } else { Self::Other(error.to_string()) }
    }
}

impl From<brood_worker::TaskError> for Failure {
    fn from(error: brood_worker::TaskError) -> Self {
        match error {
            brood_worker::TaskError::Worker(error) => error.into(),
            brood_worker::TaskError::BadInput(reason) => Self::Usage(reason),
            brood_worker::TaskError::Cancelled => Self::Other("the job was cancelled".into()),
        }
    }
}

/// Each crate's error has one variant for what the user can mend.
macro_rules! usage_is {
    ($($error:ty: $usage:pat),* $(,)?) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                let kind = if matches!(error, $usage) { Self::Usage } else { Self::Other };
                kind(error.to_string())
            }
        }
    )*};
}

usage_is! {
    brood_corpus::Error: brood_corpus::Error::Input(_),
    brood_kernels::Error: brood_kernels::Error::Usage(_),
    brood_models::Error: brood_models::Error::Input(_),
    brood_proto::Error: brood_proto::Error::Usage(_),
}
