//! LoRA adapters against PEFT, which made them and their expected values.

use std::fs;
use std::path::{Path, PathBuf};

use brood_models::engine::Dtype;
use brood_models::internal::into_parts;
use brood_models::tune::{Tuner, TunerSettings, inspect};
use brood_models::{Model, Options, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixture::{self, distance};

const ALL: [&str; 4] = ["patterns", "embeddings", "head", "copied_head"];

#[derive(Deserialize)]
struct Expected {
    ids: Vec<u32>,
    logprobs: Vec<f32>,
}

fn path(name: &str) -> PathBuf {
    Path::new("tests/adapters").join(name)
}

fn options(dtype: Option<Dtype>) -> Options {
    let mut options = Options::default();
    options.device = "cpu".into();
    options.dtype = dtype.map(|dtype| dtype.to_string());
    options
}

fn logprobs(folder: &Path, dtype: Option<Dtype>) -> Result<Vec<f32>> {
    let Expected { ids, .. } = fixture::read(&path(ALL[0]).join("expected.json"));
    let (mut decoder, _) = into_parts(Model::open_with(folder, &options(dtype))?);
    Ok(fixture::logprobs(&mut *decoder, &ids[..ids.len() - 1], &ids[1..]))
}

/// Copies an adapter into `folder`, with some of its settings changed.
fn copy_into(folder: TempDir, name: &str, changes: &Value) -> TempDir {
    let mut config = fixture::read(&path(name).join("adapter_config.json"));
    fixture::change(&mut config, changes);
    fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    fs::copy(path(name).join("adapter_model.safetensors"), folder.path().join("adapter_model.safetensors")).unwrap();
    folder
}

#[test]
fn adapters_agree_with_peft() {
    for name in ALL {
        let expected: Expected = fixture::read(&path(name).join("expected.json"));
        for (dtype, tolerance) in [(Some(Dtype::F32), 1e-4), (None, 0.05)] {
            let error = distance(&logprobs(&path(name), dtype).unwrap(), &expected.logprobs);
            assert!(error < tolerance, "{name} in {dtype:?} is off by {error}");
        }
    }
}

#[test]
fn an_adapter_beside_weights_is_merged_into_those() {
    let elsewhere = json!({"base_model_name_or_path": "/no/such/model"});
    let folder = copy_into(fixture::changed("qwen3_odd", &json!({})), "patterns", &elsewhere);
    assert_eq!(logprobs(folder.path(), None).unwrap(), logprobs(&path("patterns"), None).unwrap());
}

#[test]
fn tuning_starts_from_the_merged_weights_and_exports_a_whole_model() {
    for name in ALL {
        let open = |folder: &Path, dtype| Tuner::open(folder, &options(dtype), TunerSettings::default(), &mut |_| ());
        let exported = tempfile::tempdir().unwrap();
        let mut tuner = open(&path(name), Some(Dtype::F32)).unwrap();
        tuner.export(exported.path()).unwrap();
        assert_eq!(logprobs(exported.path(), None).unwrap(), logprobs(&path(name), None).unwrap(), "{name}");
        assert_eq!(open(exported.path(), None).unwrap().base(), tuner.base());
        assert_eq!(fixture::read::<Value>(&exported.path().join("config.json"))["tie_word_embeddings"], false);
    }
}

#[test]
fn what_cannot_be_merged_is_refused_by_name() {
    for (changes, words) in [
        (json!({"use_dora": true}), "DoRA"),
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"trainable_token_indices": [1]}), "trainable_token_indices"),
        (json!({"alpha_pattern": {"(": 1}}), "regular expression"),
        (json!({"base_model_name_or_path": null}), "names no base"),
        (json!({"base_model_name_or_path": "/no/such/model"}), "/no/such/model"),
        (json!({"base_model_name_or_path": "tests/adapters/head"}), "has an adapter too"),
        (json!({"base_model_name_or_path": "tests/fixtures/llama_odd"}), "another model"),
    ] {
        let folder = copy_into(tempfile::tempdir().unwrap(), "patterns", &changes);
        let error = logprobs(folder.path(), None).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
        assert_eq!(inspect(folder.path(), &options(None), &mut |_| ()).err().unwrap().to_string(), error);
    }
}
