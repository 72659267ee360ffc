//! Finds the tensors of a folder in the hub's layout, in one safetensors file or in the shards of an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use brood_kernels::llm::{Dtype, Values};
use memmap2::Mmap;
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::Value;

use super::adapter::{Adapter, LowRankUpdate, Merged};
use crate::error::{Error, Result};
use crate::files::{self, MAX_SETTINGS_BYTES, unreadable};
use crate::other_formats::explain_folder;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

struct Shard {
    path: PathBuf,
    file: File,
    map: Mmap,
}

/// A tensor of the model: as its file has it, or as an adapter changes it.
#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) shape: Vec<usize>,
    /// The format of its [values](Self::values).
    pub(crate) dtype: safetensors::Dtype,
    stored_dtype: safetensors::Dtype,
    shard: Arc<Shard>,
    bytes: Range<usize>,
    update: Option<Arc<LowRankUpdate>>,
}

impl Tensor {
    pub(crate) fn refuse(&self, name: &str, problem: impl Display) -> Error {
        Error::file(&self.shard.path, format!("tensor {name} {problem}"))
    }

    pub(super) fn with_update(self, update: LowRankUpdate) -> Self {
        Self { update: Some(update.into()), ..self }
    }

    pub(super) fn in_format_of(self, other: &Self) -> Self {
        Self { dtype: other.dtype, ..self }
    }

    fn is_as_stored(&self) -> bool {
        self.update.is_none() && self.dtype == self.stored_dtype
    }

    /// Its bytes, in whatever format.
    pub(crate) fn read(&self, name: &str) -> Result<Vec<u8>> {
        let values = match self.values(name) {
            Err(_) if self.is_as_stored() => return Ok(self.shard.map[self.bytes.clone()].to_vec()),
            values => values?,
        };
        let mut bytes = vec![0; self.byte_len()];
        values.read(0, &mut bytes).map_err(Error::from_device)?;
        Ok(bytes)
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    pub(crate) fn values(&self, name: &str) -> Result<Arc<dyn Values>> {
        let dtype = self.float_dtype(name, self.stored_dtype)?;
        let stored = Arc::new(Stored { dtype, shard: self.shard.clone(), bytes: self.bytes.clone() });
        if self.is_as_stored() {
            return Ok(stored);
        }
        Ok(Arc::new(Merged { stored, update: self.update.clone(), dtype: self.float_dtype(name, self.dtype)? }))
    }

    fn float_dtype(&self, name: &str, dtype: safetensors::Dtype) -> Result<Dtype> {
        match dtype {
            safetensors::Dtype::F32 => Ok(Dtype::F32),
            safetensors::Dtype::F16 => Ok(Dtype::F16),
            safetensors::Dtype::BF16 => Ok(Dtype::Bf16),
            safetensors::Dtype::F64 => Err(self.refuse(name, "is F64; save it as f32, f16 or bf16")),
            other => {
                let advice = "quantised checkpoints are not supported; use one in f32, f16 or bf16";
                Err(self.refuse(name, format!("is {other:?}, and {advice}")))
            }
        }
    }
}

struct Stored {
    dtype: Dtype,
    shard: Arc<Shard>,
    bytes: Range<usize>,
}

impl Values for Stored {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Goes round the map, whose pages would count against this process beside the converted copy.
    fn read(&self, first: usize, bytes: &mut [u8]) -> brood_kernels::Result<()> {
        let read = self.shard.file.read_exact_at(bytes, (self.bytes.start + first * self.dtype.bytes()) as u64);
        read.map_err(|error| brood_kernels::Error::Usage(unreadable(&self.shard.path, error).to_string()))
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(&self.shard.map[self.bytes.clone()])
    }
}

/// Every tensor, by name.
pub(crate) struct Checkpoint(pub(crate) BTreeMap<String, Tensor>);

impl Checkpoint {
    /// The weights in `folder`, with the adapter in another or the same folder merged into them.
    pub(crate) fn open(folder: &Path, adapter: Option<&Path>) -> Result<Self> {
        let mut checkpoint = Self::read_headers(folder)?;
        if let Some(adapter) = adapter {
            Adapter::open(adapter)?.merge_into(&mut checkpoint)?;
        }
        Ok(checkpoint)
    }

    /// Whether a folder has weights of its own.
    pub(crate) fn exists(folder: &Path) -> bool {
        [SINGLE, INDEX].iter().any(|name| files::is_present(&folder.join(name)))
    }

    /// Leaves what an adapter has changed in `f32`, where it would be rounded to the base's format.
    pub(super) fn keep_adapter_exact(&mut self) {
        for tensor in self.0.values_mut().filter(|tensor| !tensor.is_as_stored()) {
            tensor.dtype = safetensors::Dtype::F32;
        }
    }

    /// Other safetensors files in the folder are left unopened.
    fn read_headers(folder: &Path) -> Result<Self> {
        let has = |name: &str| files::is_present(&folder.join(name));
        if has(SINGLE) {
            return read_shard(&folder.join(SINGLE)).map(Self);
        }
        if !has(INDEX) {
            let advice = explain_folder(folder).unwrap_or("download the weights".into());
            return Err(Error::file(folder, format!("the folder has no {SINGLE} and no {INDEX}; {advice}")));
        }
        let index_path = folder.join(INDEX);
        let index = files::read_json(&index_path, MAX_SETTINGS_BYTES)?;
        let homes = index.get("weight_map").and_then(Value::as_object);
        let homes = homes.ok_or_else(|| Error::file(&index_path, "it has no weight_map; download it again"))?;
        let shards = homes.values().map(|home| shard_name(&index_path, home)).collect::<Result<BTreeSet<_>>>()?;
        let mut tensors = BTreeMap::new();
        for shard in shards {
            let mut found = read_shard(&folder.join(shard))?;
            found.retain(|name, _| homes.get(name).is_none_or(|home| home == shard));
            tensors.append(&mut found);
        }
        Ok(Self(tensors))
    }
}

fn shard_name<'a>(index: &Path, home: &'a Value) -> Result<&'a str> {
    let is_inside = |name: &&str| {
        !name.contains(char::is_control)
            && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
    };
    home.as_str()
        .filter(is_inside)
        .ok_or_else(|| Error::file(index, format!("the shard {home} is not a file in its folder")))
}

pub(super) fn read_shard(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let file = files::open(path)?;
    #[allow(unsafe_code)]
    // SAFETY: the map is only read, as numbers for which any bits are valid. As with every mapped file, it must not
    // be cut short while it is in use.
    let map = unsafe { Mmap::map(&file) }.map_err(|error| unreadable(path, error))?;
    files::refuse_lfs_pointer(path, &map)?;
    let (header_len, header) =
        SafeTensors::read_metadata(&map).map_err(|error| Error::file(path, damage(&error, &map)))?;
    let (start, shard) = (size_of::<u64>() + header_len, Arc::new(Shard { path: path.into(), file, map }));
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
        let dtype = info.dtype;
        (
            name,
            Tensor { shape: info.shape.clone(), dtype, stored_dtype: dtype, shard: shard.clone(), bytes, update: None },
        )
    });
    Ok(tensors.collect())
}

fn damage(error: &SafeTensorError, file: &[u8]) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => {
            format!(
                "the file is truncated or padded: its {} bytes do not match its header; download it again",
                file.len()
            )
        }
        _ => format!("not a safetensors file ({}); download it again", brood_escape::line(&error.to_string())),
    }
}
