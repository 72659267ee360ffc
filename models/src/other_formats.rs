//! Recognises models in forms that brood does not read, to say what they are and what to do.

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub(crate) const GGUF: &str = "a GGUF model, llama.cpp's format, which brood does not read; give the safetensors model that \
    it was made from, and quantise that on load if you wish";
const PYTORCH: &str = "a PyTorch pickle, which brood does not read; load it in transformers, and `save_pretrained` writes \
    safetensors";
const EXPORTED: &str =
    "a model that was exported for another runtime; give the safetensors model that it was made from";
const ORIGINAL: &str = "a model in Meta's or Mistral's own layout; give its Hugging Face version, which has a config.json and model.safetensors";
const SHARDED: &str =
    "a distributed training checkpoint; merge it into the Hugging Face layout with its trainer's tool";

/// Completes the sentence "this is …" or "the folder holds …", by a file's name.
fn by_name(name: &str) -> Option<&'static str> {
    let name = name.to_lowercase();
    Some(match name.rsplit_once('.')?.1 {
        "gguf" | "ggml" | "llamafile" => GGUF,
        "pth" | "safetensors" if name.starts_with("consolidated") => ORIGINAL,
        "distcp" => SHARDED,
        "pt" if name.contains("world_size") || name.contains("_states") => SHARDED,
        "py" if name == "zero_to_fp32.py" => SHARDED,
        "bin" if name.contains("model") && !name.starts_with("openvino") => PYTORCH,
        "pt" | "pth" | "ckpt" if !["optimizer", "scheduler", "rng_state"].iter().any(|it| name.starts_with(it)) => {
            PYTORCH
        }
        "onnx" | "tflite" | "litertlm" | "engine" | "mlpackage" | "pte" | "h5" | "msgpack" | "npz" | "nemo" => EXPORTED,
        "xml" if name.starts_with("openvino") => EXPORTED,
        _ => return None,
    })
}

/// What a file is that was given as a model, if it is known.
pub(crate) fn explain_file(path: &Path) -> Option<String> {
    let mut magic = [0; 4];
    let has_magic = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok();
    let what = if has_magic && magic == *b"GGUF" { GGUF } else { by_name(path.file_name()?.to_str()?)? };
    Some(format!("this is {what}"))
}

/// What a folder holds in place of a model, if it is known.
pub(crate) fn explain_folder(folder: &Path) -> Option<String> {
    let entries = folder.read_dir().ok()?.flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    if let Some((name, what)) = names.iter().find_map(|name| Some((name, by_name(name)?))) {
        return Some(format!("the folder's {name:?} is {what}"));
    }
    if names.iter().any(|name| name == "snapshots") && names.iter().any(|name| name == "blobs") {
        return Some("this is a model's folder in the hub cache; give its hub id, or a folder under snapshots".into());
    }
    if let Some(shard) = names.iter().find(|name| name.starts_with("model") && name.contains("-of-")) {
        let missing = if folder.join("config.json").exists() { "model.safetensors.index.json" } else { "config.json" };
        return Some(format!("the folder has the shard {shard:?}, but no {missing}; copy or download that too"));
    }
    let is_model = |name: &&String| {
        ["config.json", "adapter_config.json"].iter().any(|config| folder.join(name).join(config).is_file())
    };
    let inner = names.iter().filter(is_model).max_by_key(|name| name.len())?;
    Some(format!("the folder is no model, but holds some; give one of them, such as {:?}", folder.join(inner)))
}
