//! Opens the files of a checkpoint, and reads the small ones as text or JSON.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::python_json;

/// The most that a file of settings may hold.
pub(crate) const MAX_SETTINGS_BYTES: u64 = 16 << 20;
/// The same for a tokenizer's files. The largest tokenizers have about 35 MB.
pub(crate) const MAX_TOKENIZER_BYTES: u64 = 256 << 20;

pub(crate) fn unreadable(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => Error::file(path, "the file is missing; download it again"),
        _ => Error::file(path, format!("cannot be read: {error}")),
    }
}

/// Whether a folder has an entry of this path. A dangling link counts, so that the error names it.
pub(crate) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Opens a plain file. Opening a pipe could wait for ever.
pub(crate) fn open(path: &Path) -> Result<File> {
    if !fs::metadata(path).map_err(|error| unreadable(path, error))?.is_file() {
        return Err(Error::file(path, "this is not a file"));
    }
    File::open(path).map_err(|error| unreadable(path, error))
}

pub(crate) fn refuse_lfs_pointer(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.starts_with(b"version https://git-lfs") {
        return Err(Error::file(
            path,
            "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
        ));
    }
    Ok(())
}

/// A file's text, without a byte order mark.
pub(crate) fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let file = open(path)?;
    if file.metadata().map_err(|error| unreadable(path, error))?.len() > max_bytes {
        return Err(Error::file(path, format!("the file is over {} MiB, too large to be settings", max_bytes >> 20)));
    }
    let text = io::read_to_string(file.take(max_bytes)).map_err(|error| unreadable(path, error))?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub(crate) fn read_json(path: &Path, max_bytes: u64) -> Result<Map<String, Value>> {
    python_json::parse(&read_text(path, max_bytes)?)
        .map_err(|error| Error::file(path, format!("not a JSON object: {error}")))
}

/// The same for a file that a checkpoint need not have. It is then null.
pub(crate) fn read_optional_json(path: &Path) -> Result<Value> {
    if is_present(path) { read_json(path, MAX_TOKENIZER_BYTES).map(Value::Object) } else { Ok(Value::Null) }
}
