//! Finds the model that a path names.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use brood_egg::Model;

use super::file::{self, Damage};
use crate::error::{Error, Result};
use crate::other_formats::{explain_file, explain_folder};

/// The name of the newest model in a run folder.
pub const MODEL_FILE: &str = "model.safetensors";

/// Reads an EGG file, or a run folder's [`MODEL_FILE`]. A run replaces that by renaming, so it may be running.
pub fn open(path: &Path) -> Result<Model> {
    let is_folder = path.is_dir();
    let file = if is_folder { path.join(MODEL_FILE) } else { path.to_owned() };
    let reader = File::open(&file).map_err(|error| match error.kind() {
        ErrorKind::NotFound if is_folder => Error::file(
            path,
            explain_folder(path).unwrap_or_else(|| {
                format!(
                    "the folder has no {MODEL_FILE}, which a run writes with its first snapshot, and no config.json"
                )
            }),
        ),
        ErrorKind::NotFound => {
            Error::file(path, "no such model; give an EGG .safetensors file, a folder, or a hub id such as OWNER/NAME")
        }
        _ => Error::file(&file, format!("cannot be read: {error}")),
    })?;
    file::read(reader).map_err(|damage| Error::file(&file, explain(&file, &damage)))
}

fn explain(file: &Path, damage: &Damage) -> String {
    let is_beside = |name| file.with_file_name(name).exists();
    let hint = match (explain_file(file), damage) {
        (Some(other_format), _) => return other_format,
        _ if is_beside("config.json") => "; for a pretrained model, give its folder",
        _ if is_beside("adapter_config.json") => "; for a LoRA adapter, give its folder",
        (_, Damage::NotEgg) => "; a pretrained model needs its config.json beside it",
        _ => "",
    };
    format!("{damage}{hint}")
}
