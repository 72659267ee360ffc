//! EGG models as safetensors files, in format version 1.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use brood_egg::{Model, Shape, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

const FORMAT: &str = "egg";
const VERSION: &str = "1";
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The tensor whose length gives the model's width.
const WIDTH_TENSOR: &str = "head_norm";

/// Why some bytes are not an EGG model. Text taken from the file is printed escaped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Damage {
    #[error("cannot be read: {0}")]
    Unreadable(String),
    #[error("the file is a Git LFS pointer, not the model; run `git lfs pull`")]
    LfsPointer,
    #[error("not a safetensors file")]
    NotSafetensors,
    #[error("the safetensors header is damaged ({}); copy the file again", brood_escape::line(.0))]
    Header(String),
    #[error("the file is truncated: it has {found} bytes and needs at least {needed}; copy it again")]
    Truncated { found: u64, needed: u64 },
    #[error("the file goes on after its last tensor; copy it again")]
    TrailingBytes,
    #[error("not an EGG model: its metadata lacks format = {FORMAT:?}")]
    NotEgg,
    #[error("the metadata has no format_version; this brood reads version {VERSION}")]
    NoVersion,
    #[error("format_version is {0:?}, but this brood reads only version {VERSION}; use a newer brood")]
    Version(String),
    #[error("the model's size is outside the format: {0}")]
    Size(String),
    #[error("tensor {0:?} is missing")]
    Missing(String),
    #[error("tensor {0:?} is not part of an EGG model")]
    Extra(String),
    #[error("tensor {name:?} has type {found}, but must be I8")]
    Dtype { name: String, found: String },
    #[error("tensor {name:?} has shape {found:?}, but must be {expected:?} to match {WIDTH_TENSOR:?}")]
    Misshapen { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("tensor {0:?} holds a weight of -128, but weights must be within ±127")]
    Minus128(String),
}

fn by_name(shape: Shape) -> BTreeMap<String, Tensor> {
    shape.tensors().collect()
}

fn tensor_bytes(model: &Model, tensor: Tensor) -> impl Iterator<Item = u8> {
    model.weights()[tensor.range()].iter().map(|weight| weight.cast_unsigned())
}

/// The BLAKE3, in hex, of the model's tensors joined in the byte order of their names.
pub fn weights_hash(model: &Model) -> String {
    let mut hasher = blake3::Hasher::new();
    for tensor in by_name(model.shape()).into_values() {
        hasher.update(&tensor_bytes(model, tensor).collect::<Vec<_>>());
    }
    hasher.finalize().to_hex().to_string()
}

/// The model's file. Equal models give equal bytes.
pub fn to_bytes(model: &Model) -> Vec<u8> {
    // `safetensors::serialize` writes the metadata in the order of a randomly seeded hash map.
    #[derive(serde::Serialize)]
    struct Header<'a> {
        __metadata__: BTreeMap<&'a str, &'a str>,
        #[serde(flatten)]
        tensors: BTreeMap<&'a str, TensorInfo>,
    }

    let tensors = by_name(model.shape());
    let mut end = 0;
    let infos = tensors.iter().map(|(name, tensor)| {
        let start = end;
        end += tensor.range().len();
        (name.as_str(), TensorInfo { dtype: Dtype::I8, shape: tensor.dimensions(), data_offsets: (start, end) })
    });
    let header =
        Header { __metadata__: [("format", FORMAT), ("format_version", VERSION)].into(), tensors: infos.collect() };
    let mut header = serde_json::to_vec(&header).expect("strings and integers are valid JSON");
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut bytes = Vec::with_capacity(8 + header.len() + end);
    bytes.extend((header.len() as u64).to_le_bytes());
    bytes.extend(header);
    tensors.into_values().for_each(|tensor| bytes.extend(tensor_bytes(model, tensor)));
    bytes
}

/// Reads a model's file.
pub fn from_bytes(bytes: &[u8]) -> Result<Model, Damage> {
    read(bytes)
}

/// Checks the header before it reads any weight, so that a large file of another kind is refused at once.
pub(super) fn read(reader: impl Read) -> Result<Model, Damage> {
    let mut source = Source { reader, position: 0 };
    let header = read_header(&mut source)?;
    check_format(&header)?;
    let infos: BTreeMap<String, &TensorInfo> = header.tensors().into_iter().collect();
    let shape = stated_shape(&infos)?;
    check_tensors(shape, &infos)?;
    let data = source.exactly(shape.parameters() as u64)?;
    if !source.up_to(1)?.is_empty() {
        return Err(Damage::TrailingBytes);
    }

    let mut weights = Vec::with_capacity(data.len());
    for (name, _) in shape.tensors() {
        let (start, end) = infos[&name].data_offsets;
        if data[start..end].contains(&i8::MIN.cast_unsigned()) {
            return Err(Damage::Minus128(name));
        }
        weights.extend(data[start..end].iter().map(|byte| byte.cast_signed()));
    }
    Model::new(shape, weights).map_err(|error| Damage::Size(error.to_string()))
}

/// Memory follows the bytes that arrive, not the sizes that a header claims.
struct Source<R> {
    reader: R,
    position: u64,
}

impl<R: Read> Source<R> {
    fn up_to(&mut self, len: u64) -> Result<Vec<u8>, Damage> {
        let mut bytes = Vec::new();
        (&mut self.reader).take(len).read_to_end(&mut bytes).map_err(|error| Damage::Unreadable(error.to_string()))?;
        self.position += bytes.len() as u64;
        Ok(bytes)
    }

    fn exactly(&mut self, len: u64) -> Result<Vec<u8>, Damage> {
        let needed = self.position + len;
        let bytes = self.up_to(len)?;
        if self.position < needed { Err(Damage::Truncated { found: self.position, needed }) } else { Ok(bytes) }
    }
}

fn read_header(source: &mut Source<impl Read>) -> Result<Metadata, Damage> {
    let start = source.exactly(8)?;
    if start == b"version " && source.up_to(15)? == b"https://git-lfs" {
        return Err(Damage::LfsPointer);
    }
    let len = start.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    if !(2..=MAX_HEADER_BYTES).contains(&len) {
        return Err(Damage::NotSafetensors);
    }
    // Deserializing checks that the tensors fill the data without gap or overlap, each as long as its shape.
    serde_json::from_slice(&source.exactly(len)?).map_err(|error| Damage::Header(error.to_string()))
}

fn check_format(header: &Metadata) -> Result<(), Damage> {
    let value = |key| header.metadata().as_ref().and_then(|metadata| metadata.get(key)).map(String::as_str);
    match (value("format"), value("format_version")) {
        (Some(FORMAT), Some(VERSION)) => Ok(()),
        (Some(FORMAT), Some(other)) => Err(Damage::Version(other.to_owned())),
        (Some(FORMAT), None) => Err(Damage::NoVersion),
        _ => Err(Damage::NotEgg),
    }
}

fn stated_shape(infos: &BTreeMap<String, &TensorInfo>) -> Result<Shape, Damage> {
    let width = infos.get(WIDTH_TENSOR).ok_or_else(|| Damage::Missing(WIDTH_TENSOR.to_owned()))?;
    let index = |name: &String| name.strip_prefix("layers.")?.split_once('.')?.0.parse::<u64>().ok();
    let layers = infos.keys().filter_map(index).collect::<BTreeSet<_>>().len().max(1);
    let hidden = width.shape.last().copied().unwrap_or(1);
    Shape::new(hidden as u64, layers as u64).map_err(|error| Damage::Size(error.to_string()))
}

fn check_tensors(shape: Shape, infos: &BTreeMap<String, &TensorInfo>) -> Result<(), Damage> {
    let expected = by_name(shape);
    if let Some(name) = infos.keys().find(|name| !expected.contains_key(*name)) {
        return Err(Damage::Extra(name.clone()));
    }
    for (name, tensor) in expected {
        let Some(info) = infos.get(&name) else { return Err(Damage::Missing(name)) };
        if info.dtype != Dtype::I8 {
            return Err(Damage::Dtype { name, found: info.dtype.to_string() });
        }
        if info.shape != tensor.dimensions() {
            return Err(Damage::Misshapen { name, found: info.shape.clone(), expected: tensor.dimensions() });
        }
    }
    Ok(())
}
