//! Base plus delta, in the base's own formats: as a hash, and as a folder in the Hugging Face layout.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use brood_kernels::llm::{Engine, TunedMatrix};
use serde_json::{Map, json};

use super::Tuner;
use crate::engine::checkpoint::{Checkpoint, Tensor};
use crate::engine::names::HEAD;
use crate::error::{Error, Result};

const WEIGHTS_FILE: &str = "model.safetensors";
/// The extensions of the files that describe a model or its tokenizer.
const SETTINGS_EXTENSIONS: [&str; 6] = ["json", "jinja", "txt", "model", "tiktoken", "py"];

pub(super) fn hash_of_tensor(name: &str, tensor: &Tensor, bytes: &[u8]) -> blake3::Hash {
    let sides: Vec<_> = tensor.shape.iter().map(usize::to_string).collect();
    let header = format!("{name}\n{}\n{}\n", tensor.dtype, sides.join(","));
    blake3::Hasher::new().update(header.as_bytes()).update(bytes).finalize()
}

/// The hashes must be in the order of their tensors' names.
pub(super) fn hash_of_all<'a>(tensors: impl IntoIterator<Item = &'a blake3::Hash>) -> String {
    let mut hasher = blake3::Hasher::new();
    tensors.into_iter().for_each(|hash| _ = hasher.update(hash.as_bytes()));
    hasher.finalize().to_hex().to_string()
}

/// Gives `take` each tuned tensor's bytes in the order of `tensors`, and returns the hash of them all.
fn for_each_tensor(
    engine: &mut Engine,
    tensors: &[(&String, &Tensor)],
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<String> {
    let tuned: Vec<TunedMatrix> = engine.tuned_matrices().cloned().collect();
    let mut hashes = BTreeMap::new();
    for &(name, tensor) in tensors {
        let mut bytes = tensor.read(name)?;
        for matrix in tuned.iter().filter(|tuned| tuned.matrix.name == *name) {
            matrix.add_deltas(&engine.deltas(matrix.id).map_err(Error::from_device)?, &mut bytes);
        }
        hashes.insert(name, hash_of_tensor(name, tensor, &bytes));
        take(&bytes)?;
    }
    Ok(hash_of_all(hashes.values()))
}

/// With the widest formats first, so that every tensor is aligned in a file.
fn ordered(checkpoint: Option<&Checkpoint>) -> Result<Vec<(&String, &Tensor)>> {
    let checkpoint = checkpoint.ok_or_else(|| Error::Input("random weights cannot be exported".into()))?;
    let mut tensors: Vec<_> = checkpoint.0.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype.bitsize()));
    Ok(tensors)
}

fn safetensors_header(tensors: &[(&String, &Tensor)]) -> Vec<u8> {
    let mut entries = Map::from_iter([("__metadata__".to_owned(), json!({"format": "pt"}))]);
    let mut end = 0;
    for &(name, tensor) in tensors {
        let offsets = [end, end + tensor.byte_len()];
        entries.insert(name.clone(), json!({"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let mut header = json!(entries).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes(), &header[..]].concat()
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::file(path, format!("cannot be written: {error}"))
}

/// A reader sees the old file or the whole new one.
fn write_file<T>(path: &Path, write: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let mut file = File::create(&partial).map_err(unwritable(path))?;
    let written = write(&mut file).and_then(|result| {
        file.sync_all().and_then(|()| fs::rename(&partial, path)).map_err(unwritable(path))?;
        Ok(result)
    });
    written.inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Copies those small files of `from` whose names are wanted.
fn copy_settings(from: &Path, to: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
    let entries = from.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>);
    for entry in entries.map_err(|error| crate::files::unreadable(from, error))? {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        let is_settings = path.extension().is_some_and(|own| SETTINGS_EXTENSIONS.iter().any(|wanted| own == *wanted));
        let is_of_weights = name.ends_with(".index.json") || name.starts_with("adapter_");
        if is_settings && !is_of_weights && path.is_file() && is_wanted(&name) {
            copy_file(&path, &to.join(name))?;
        }
    }
    Ok(())
}

fn copy_file(from: &Path, to: &Path) -> Result<()> {
    let mut source = crate::files::open(from)?;
    write_file(to, |file| io::copy(&mut source, file).map(drop).map_err(unwritable(to)))
}

/// An adapter that changes the head or the embeddings alone leaves them no longer tied.
fn copy_config_untied(from: &Path, to: &Path) -> Result<()> {
    let mut config = crate::files::read_optional_json(from)?;
    config["tie_word_embeddings"] = false.into();
    if let Some(text_config) = config.get_mut("text_config").filter(|text_config| text_config.is_object()) {
        text_config["tie_word_embeddings"] = false.into();
    }
    write_file(to, |file| writeln!(file, "{config:#}").map_err(unwritable(to)))
}

impl Tuner {
    /// The hash of the tensors that [`Self::export`] writes.
    pub fn weights_hash(&mut self) -> Result<String> {
        for_each_tensor(&mut self.engine, &ordered(self.checkpoint.as_ref())?, |_| Ok(()))
    }

    /// Writes the model with its tokenizer, its template and every tensor that was not tuned, and returns its
    /// [hash](Self::weights_hash). `config.json` comes last, so a new folder is a model only once it is whole.
    pub fn export(&mut self, folder: &Path) -> Result<String> {
        let tensors = ordered(self.checkpoint.as_ref())?;
        fs::create_dir_all(folder).map_err(unwritable(folder))?;
        if folder.canonicalize().ok() == self.folder.canonicalize().ok() {
            return Err(Error::file(folder, "this is the base model itself; export to another folder"));
        }
        let path = folder.join(WEIGHTS_FILE);
        let hash = write_file(&path, |file| {
            file.write_all(&safetensors_header(&tensors)).map_err(unwritable(&path))?;
            for_each_tensor(&mut self.engine, &tensors, |bytes| file.write_all(bytes).map_err(unwritable(&path)))
        })?;
        let is_of_tokenizer =
            |name: &str| ["token", "vocab", "merges", "chat_template"].iter().any(|part| name.contains(part));
        let is_replaced = |name: &str| self.tokenizer.is_some() && is_of_tokenizer(name);
        copy_settings(&self.folder, folder, |name| name != "config.json" && !is_replaced(name))?;
        if let Some(file) = &self.tokenizer {
            let beside = file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
            copy_settings(beside, folder, is_of_tokenizer)?;
            if file.exists() {
                copy_file(file, &folder.join("tokenizer.json"))?;
            }
        }
        let is_untied = self.is_merged && tensors.iter().any(|(name, _)| *name == HEAD);
        let write_config = if is_untied { copy_config_untied } else { copy_file };
        write_config(&self.folder.join("config.json"), &folder.join("config.json"))?;
        Ok(hash)
    }
}
