//! The tiny checkpoints, and changed copies of them.

use std::fs;
use std::path::{Path, PathBuf};

use brood_kernels::Device;
use brood_models::engine::{Decoder, Dtype, Feed, LoadOptions, Output, SamplingParams, Want, load};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

pub const ALL: [&str; 11] = [
    "llama",
    "mistral",
    "qwen3_5",
    "gemma4",
    "openelm",
    "llama_odd",
    "qwen3_5_odd",
    "gemma4_odd",
    "qwen2_odd",
    "qwen3_odd",
    "gemma3_odd",
];

pub fn path(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("BROOD_FIXTURES").unwrap_or("tests/fixtures".into())).join(name)
}

pub fn read<T: DeserializeOwned>(file: &Path) -> T {
    serde_json::from_slice(&fs::read(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()))).unwrap()
}

pub fn open(name: &str, device: &Device, dtype: Option<Dtype>, slots: usize) -> Box<dyn Decoder> {
    load(&path(name), device, &LoadOptions { dtype, slots, ..LoadOptions::default() }).unwrap()
}

/// Sets some of the text model's settings.
pub fn change(config: &mut Value, changes: &Value) {
    let text = if config.get("text_config").is_some() { &mut config["text_config"] } else { config };
    text.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
}

/// A copy of a fixture with some settings changed.
pub fn changed(name: &str, changes: &Value) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in path(name).read_dir().unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    let mut config = read(&copy.path().join("config.json"));
    change(&mut config, changes);
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    copy
}

/// Feeds slot 0 alone.
pub fn feed(decoder: &mut dyn Decoder, ids: &[u32], want: Want<'_>) -> Output {
    decoder.step(&[Feed { slot: 0, ids, want }]).unwrap().remove(0)
}

pub fn logits(decoder: &mut dyn Decoder, ids: &[u32]) -> Vec<f32> {
    let Output::Logits(logits) = feed(decoder, ids, Want::Logits) else { panic!("logits were wanted") };
    logits
}

pub fn logprobs(decoder: &mut dyn Decoder, ids: &[u32], targets: &[u32]) -> Vec<f32> {
    let Output::Logprobs(all) = feed(decoder, ids, Want::Logprobs(targets)) else { panic!("logprobs were wanted") };
    all
}

/// The greedy ids after a prompt, and their logprobs.
pub fn greedy(decoder: &mut dyn Decoder, prompt: &[u32], steps: usize) -> (Vec<u32>, Vec<f32>) {
    decoder.clear(0);
    let mut unread = prompt.to_vec();
    let step = |_| {
        let Output::Token { id, logprob } = feed(decoder, &unread, Want::Token(SamplingParams::GREEDY)) else {
            panic!()
        };
        unread = vec![id];
        (id, logprob)
    };
    (0..steps).map(step).unzip()
}

/// The greatest difference, which is NaN if any is.
pub fn distance(found: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).max_by(f32::total_cmp).unwrap()
}
