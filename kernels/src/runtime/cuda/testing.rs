//! Finds a GPU or NVRTC for a test, or says that the test is skipped.
//!
//! With `BROOD_TEST_GPU=1` a missing GPU fails the test instead, and with `BROOD_TEST_NVRTC=1` a missing NVRTC does.

use std::io::Write;

use super::nvrtc::Nvrtc;
use super::{Gpu, count};
use crate::error::{Error, Result};

/// The shared memory of an Ampere or Ada card for desktops.
pub(crate) const SMALL_SHARED_BYTES: usize = 99 << 10;

/// Writes straight to stderr, which the harness does not capture.
pub(crate) fn say_skipped(cause: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "SKIPPED {}: {cause}", std::thread::current().name().unwrap_or_default()).unwrap();
}

/// Fails if the environment variable `required_by` is set.
pub(crate) fn or_skip<T>(found: Result<T>, required_by: &str) -> Option<T> {
    if let Err(cause) = &found {
        assert!(std::env::var_os(required_by).is_none(), "{cause}");
        say_skipped(cause);
    }
    found.ok()
}

pub(crate) fn gpu() -> Option<Gpu> {
    let found = match count() {
        Ok(0) => Err(Error::Usage("no GPU".into())),
        counted => counted.and_then(|_| Gpu::open(0, None)),
    };
    or_skip(found, "BROOD_TEST_GPU")
}

pub(crate) fn nvrtc() -> Option<&'static Nvrtc> {
    or_skip(Nvrtc::get(13, 90), "BROOD_TEST_NVRTC")
}
