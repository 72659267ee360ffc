//! Writing, reading and refusing EGG files.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use brood_models::internal::{Damage, MODEL_FILE, from_bytes, open, to_bytes, weights_hash};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{TRAINED, trained};

/// A file taken apart, for the safetensors crate to write again.
struct Parts {
    tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
    metadata: HashMap<String, String>,
}

impl Parts {
    fn set(&mut self, name: &str, dtype: Dtype, shape: &[usize], byte: u8) {
        let data = vec![byte; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        self.tensors.insert(name.into(), (dtype, shape.to_vec(), data));
    }
}

fn read_edited<T>(edit: impl FnOnce(&mut Parts) -> T) -> Result<brood_egg::Model, Damage> {
    let bytes = to_bytes(&trained());
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let tensors =
        file.iter().map(|(name, view)| (name.into(), (view.dtype(), view.shape().into(), view.data().into())));
    let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
    let mut parts = Parts { tensors: tensors.collect(), metadata };
    edit(&mut parts);
    let views = parts
        .tensors
        .iter()
        .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    from_bytes(&safetensors::serialize(views, Some(parts.metadata)).unwrap())
}

#[test]
fn a_file_reads_back_and_other_metadata_is_ignored() {
    assert_eq!(from_bytes(&to_bytes(&trained())), Ok(trained()));
    assert_eq!(read_edited(|parts| parts.metadata.insert("note".into(), "mine".into())), Ok(trained()));
}

#[test]
fn the_bytes_are_always_the_same_and_end_with_what_is_hashed() {
    let model = trained();
    let bytes = to_bytes(&model);
    assert!(bytes[8..].starts_with(br#"{"__metadata__":{"format":"egg","format_version":"1"},"embedding":"#));
    assert!((0..8).all(|_| to_bytes(&model) == bytes));
    assert_eq!(blake3::hash(&bytes[bytes.len() - model.weights().len()..]).to_hex().as_str(), weights_hash(&model));
}

#[test]
fn wrong_tensors_are_named() {
    for name in ["embedding", "head_norm", "layers.0.gru.wf", "layers.1.mlp.down"] {
        assert_eq!(read_edited(|parts| parts.tensors.remove(name)), Err(Damage::Missing(name.into())));
    }
    for name in ["bias", "layers.2.bias", "layers.99999999999.gru.bf", "layers.01.gru.bf"] {
        assert_eq!(read_edited(|parts| parts.set(name, Dtype::I8, &[64], 0)), Err(Damage::Extra(name.into())));
    }
    let with =
        |name, dtype, shape: &[usize], byte| read_edited(|parts| parts.set(name, dtype, shape, byte)).unwrap_err();
    assert_eq!(with("head", Dtype::U8, &[256, 64], 0), Damage::Dtype { name: "head".into(), found: "U8".into() });
    let transposed = Damage::Misshapen { name: "head".into(), found: vec![64, 256], expected: vec![256, 64] };
    assert_eq!(with("head", Dtype::I8, &[64, 256], 0), transposed);
    assert_eq!(with("layers.1.gru.bh", Dtype::I8, &[64], 0x80), Damage::Minus128("layers.1.gru.bh".into()));
    assert!(matches!(with("head_norm", Dtype::I8, &[48], 0), Damage::Size(_)));
    assert!(!with("\x1b[2J", Dtype::I8, &[1], 0).to_string().contains('\x1b'));
}

#[test]
fn other_formats_and_versions_are_named() {
    let with = |key: &str, value: &str| read_edited(|parts| parts.metadata.insert(key.into(), value.into()));
    assert_eq!(with("format", "pt"), Err(Damage::NotEgg));
    assert_eq!(with("format_version", "2"), Err(Damage::Version("2".into())));
    assert_eq!(read_edited(|parts| parts.metadata.remove("format_version")), Err(Damage::NoVersion));
    assert_eq!(from_bytes(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), Err(Damage::LfsPointer));
    assert_eq!(from_bytes(b"<!DOCTYPE html><title>Not found</title>"), Err(Damage::NotSafetensors));
    assert_eq!(from_bytes(&[0; 64]), Err(Damage::NotSafetensors));
}

#[test]
fn a_file_of_the_wrong_length_is_named() {
    let bytes = to_bytes(&trained());
    for len in [0, 7, 8, 100, 50_000, bytes.len() - 1] {
        assert!(matches!(from_bytes(&bytes[..len]), Err(Damage::Truncated { found, .. }) if found == len as u64));
    }
    assert_eq!(from_bytes(&[&bytes[..], b"\n"].concat()), Err(Damage::TrailingBytes));
}

#[test]
fn no_flipped_bit_in_the_header_is_misread() {
    let (model, mut bytes) = (trained(), to_bytes(&trained()));
    for at in 0..bytes.len() - model.weights().len() {
        bytes[at] ^= 1 << (at % 8);
        assert!(from_bytes(&bytes).is_err(), "byte {at}");
        bytes[at] ^= 1 << (at % 8);
    }
}

#[test]
fn a_run_folder_opens_as_its_model() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(MODEL_FILE);
    let problem = |path| open(path).unwrap_err().to_string();
    assert!(problem(folder.path()).contains("has no model.safetensors"));
    assert!(problem(&file).contains("no such model"));
    fs::write(&file, "").unwrap();
    assert!(problem(folder.path()).starts_with(&format!("{}: the file is truncated", file.display())));
    fs::copy(TRAINED, &file).unwrap();
    assert_eq!(open(folder.path()), Ok(trained()));
}

#[test]
fn a_model_in_another_format_is_called_by_its_name() {
    for (files, model, words) in [
        (&["q4.gguf"][..], "", "GGUF"),
        (&["sha256-0a"], "sha256-0a", "GGUF"),
        (&["config.json", "q4.gguf"], "", "GGUF"),
        (&["config.json", "pytorch_model-00001-of-00002.bin", "training_args.bin"], "", "save_pretrained"),
        (&["model.onnx"], "model.onnx", "another runtime"),
        (&["params.json", "consolidated.00.pth"], "", "Hugging Face version"),
        (&["model_world_size_8_rank_0.pt"], "", "distributed training"),
        (&["config.json", "model-00001-of-00002.safetensors"], "", "no model.safetensors.index.json"),
        (&["checkpoint-90/config.json", "checkpoint-100/config.json"], "", "checkpoint-100"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for path in files.iter().map(|name| folder.path().join(name)) {
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            let is_config = path.ends_with("config.json");
            let magic = if words == "GGUF" { "GGUF" } else { "PK.." };
            std::fs::write(path, if is_config { crate::tiny::config().to_string() } else { magic.repeat(9) }).unwrap();
        }
        let error = brood_models::Model::open(folder.path().join(model)).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
