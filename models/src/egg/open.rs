//! Finds the model that a path names.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use brood_egg::Model;

use super::file;
use crate::error::{Error, Result};

/// The name of the newest model in a run folder.
pub const MODEL_FILE: &str = "model.safetensors";

/// Reads an EGG file, or a run folder's [`MODEL_FILE`]. A run replaces that by renaming, so it may be running.
pub fn open(path: &Path) -> Result<Model> {
    let is_folder = path.is_dir();
    let file = if is_folder { path.join(MODEL_FILE) } else { path.to_owned() };
    let named = |path: &Path, problem: String| Error::Input(format!("{}: {problem}", path.display()));
    let reader = File::open(&file).map_err(|error| match error.kind() {
        ErrorKind::NotFound if is_folder => named(
            path,
            format!("the folder has no {MODEL_FILE}, which a run writes with its first snapshot, and no config.json"),
        ),
        ErrorKind::NotFound => {
            named(path, "no such model; give an EGG .safetensors file, a folder, or a hub id such as OWNER/NAME".into())
        }
        _ => named(&file, format!("cannot be read: {error}")),
    })?;
    let hint =
        if file.with_file_name("config.json").exists() { "; for a pretrained model, give its folder" } else { "" };
    file::read(reader).map_err(|damage| named(&file, format!("{damage}{hint}")))
}
