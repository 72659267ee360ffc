//! What can go wrong on a device, and how an error names the option that cures it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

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

static USES_FLAGS: AtomicBool = AtomicBool::new(false);

/// An option in an error's advice, by its name in the Rust and C APIs. The `brood` program shows it as a flag.
#[derive(Clone, Copy, Debug)]
pub struct OptionName(pub &'static str);

impl OptionName {
    /// Makes this process show options as command-line flags: `cache_dir` becomes `--cache-dir`.
    pub fn show_as_flags() {
        USES_FLAGS.store(true, Ordering::Relaxed);
    }

    /// The option with a value, to follow the word "pass": `--dtype f32`, or `` `dtype = "f32"` ``.
    pub fn set_to(self, value: impl fmt::Display) -> String {
        if USES_FLAGS.load(Ordering::Relaxed) {
            format!("{self} {value}")
        } else {
            format!("`{} = \"{value}\"`", self.0)
        }
    }
}

impl fmt::Display for OptionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if USES_FLAGS.load(Ordering::Relaxed) {
            write!(f, "--{}", self.0.replace('_', "-"))
        } else {
            write!(f, "the option `{}`", self.0)
        }
    }
}
