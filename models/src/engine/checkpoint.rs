//! Finds the tensors of a folder in the hub's layout, in one safetensors file or in the shards of an index.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use brood_kernels::decode::{Dtype, Values};
use memmap2::Mmap;
use safetensors::{SafeTensorError, SafeTensors};
use serde_json::{Map, Value};

use crate::error::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const MAX_JSON_BYTES: u64 = 16 << 20;
const LFS_POINTER: &[u8] = b"version https://git-lfs";
const IS_POINTER: &str = "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder";

fn unreadable(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => Error::file(path, "the file is missing; download it again"),
        _ => Error::file(path, format!("cannot be read: {error}")),
    }
}

/// Opens a plain file. Opening a pipe could wait for ever.
fn open(path: &Path) -> Result<File> {
    if !fs::metadata(path).map_err(|error| unreadable(path, error))?.is_file() {
        return Err(Error::file(path, "this is not a file"));
    }
    File::open(path).map_err(|error| unreadable(path, error))
}

pub(super) fn read_json(path: &Path) -> Result<Map<String, Value>> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_JSON_BYTES + 1).read_to_end(&mut bytes).map_err(|error| unreadable(path, error))?;
    if bytes.len() as u64 > MAX_JSON_BYTES {
        return Err(Error::file(
            path,
            format!("the file is over {} MiB, too large to be settings", MAX_JSON_BYTES >> 20),
        ));
    }
    if bytes.starts_with(LFS_POINTER) {
        return Err(Error::file(path, IS_POINTER));
    }
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(|error| Error::file(path, format!("not a JSON object: {error}")))
}

struct Shard {
    path: PathBuf,
    file: File,
    map: Mmap,
}

/// A tensor as its file describes it.
pub(super) struct Tensor {
    pub(super) shape: Vec<usize>,
    dtype: safetensors::Dtype,
    shard: Arc<Shard>,
    bytes: Range<usize>,
}

impl Tensor {
    pub(super) fn refuse(&self, name: &str, problem: impl Display) -> Error {
        Error::file(&self.shard.path, format!("tensor {name} {problem}"))
    }

    pub(super) fn values(&self, name: &str) -> Result<Arc<dyn Values>> {
        let dtype = match self.dtype {
            safetensors::Dtype::F32 => Dtype::F32,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F64 => return Err(self.refuse(name, "is F64; save it as f32, f16 or bf16")),
            other => {
                let advice = "quantised checkpoints are not supported; use one in f32, f16 or bf16";
                return Err(self.refuse(name, format!("is {other:?}, and {advice}")));
            }
        };
        Ok(Arc::new(Stored { dtype, shard: self.shard.clone(), bytes: self.bytes.clone() }))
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
pub(super) struct Checkpoint(pub(super) BTreeMap<String, Tensor>);

impl Checkpoint {
    /// Reads the headers alone. Other safetensors files in the folder are left unopened.
    pub(super) fn open(folder: &Path) -> Result<Self> {
        // A dangling link counts, so that the error names it.
        let has = |name: &str| folder.join(name).symlink_metadata().is_ok();
        if has(SINGLE) {
            return read_shard(&folder.join(SINGLE)).map(Self);
        }
        if !has(INDEX) {
            let pickled = has("pytorch_model.bin") || has("pytorch_model.bin.index.json");
            let advice = if pickled { "convert its pytorch_model.bin to safetensors" } else { "download the weights" };
            return Err(Error::file(folder, format!("the folder has no {SINGLE} and no {INDEX}; {advice}")));
        }
        let index_path = folder.join(INDEX);
        let index = read_json(&index_path)?;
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

fn read_shard(path: &Path) -> Result<BTreeMap<String, Tensor>> {
    let file = open(path)?;
    #[allow(unsafe_code)]
    // SAFETY: the map is only read, as numbers for which any bits are valid. As with every mapped file, it must not
    // be cut short while it is in use.
    let map = unsafe { Mmap::map(&file) }.map_err(|error| unreadable(path, error))?;
    if map.starts_with(LFS_POINTER) {
        return Err(Error::file(path, IS_POINTER));
    }
    let (header_len, header) =
        SafeTensors::read_metadata(&map).map_err(|error| Error::file(path, damage(&error, &map)))?;
    let (start, shard) = (size_of::<u64>() + header_len, Arc::new(Shard { path: path.into(), file, map }));
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
        (name, Tensor { shape: info.shape.clone(), dtype: info.dtype, shard: shard.clone(), bytes })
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
        _ => format!("not a safetensors file ({}); download it again", error.to_string().escape_debug()),
    }
}
