//! The GPU against the CPU, with random weights at the widths of real models and a few of their layers.

use brood_kernels::Device;
use brood_models::engine::{Dtype, LoadOptions, load};
use serde_json::{Value, json};

use crate::fixture::{self, distance};

/// Both devices multiply the same weights in `f32`, and only add in another order. A sum of 14,336 terms then differs
/// by about √14336 · 2⁻²⁴ ≈ 10⁻⁵ of their size. Logits are of size 1, and the worst of 10⁶ after a few layers is taken.
const F32_TOLERANCE: f32 = 2e-4;
/// The GPU rounds the inputs of some 20 GEMMs to bf16, by about 2⁻⁹ each. That adds up to 2⁻⁷ for a typical logit, and
/// to five times as much for the worst.
const BF16_TOLERANCE: f32 = 1.0 / 16.0;

const MISTRAL: &str = include_str!("configs/Mistral-7B-v0.1.json");
const QWEN3_5: &str = include_str!("configs/Qwen3.5-0.8B.json");
const GEMMA4: &str = include_str!("configs/Gemma-4-E2B.json");
const QWEN2: &str = include_str!("configs/Qwen2.5-0.5B.json");
const QWEN3: &str = include_str!("configs/Qwen3-1.7B.json");
const GEMMA3: &str = include_str!("configs/Gemma-3-1B.json");
const OPENELM: &str = include_str!("configs/OpenELM-270M.json");

fn compare(gpu: &Device, config: &str, changes: &Value) {
    let (mut config, file) = (serde_json::from_str(config).unwrap(), tempfile::NamedTempFile::new().unwrap());
    fixture::change(&mut config, changes);
    // An emulated GPU is too slow, and too small, for a real vocabulary or a long prompt.
    let is_emulated = crate::is_emulated(gpu);
    if is_emulated {
        fixture::change(&mut config, &json!({"vocab_size": 500}));
        config.pointer_mut("/text_config/vocab_size_per_layer_input").into_iter().for_each(|size| *size = 500.into());
    }
    std::fs::write(&file, config.to_string()).unwrap();
    let prompt: Vec<u32> = (0..if is_emulated { 3 } else { 135 }).map(|index| index * 191 % 500).collect();
    for (dtype, tolerance) in [(Dtype::F32, F32_TOLERANCE), (Dtype::Bf16, BF16_TOLERANCE)] {
        let options = LoadOptions { dtype: Some(dtype), random_weights: Some(1), ..LoadOptions::default() };
        let [found, expected] = [gpu, &crate::cpu()].map(|device| {
            let mut decoder = load(file.path(), device, &options).unwrap();
            [&prompt[..], &[7]].map(|ids| fixture::logits(&mut *decoder, ids)).concat()
        });
        let size = (expected.iter().map(|logit| logit * logit).sum::<f32>() / expected.len() as f32).sqrt();
        let error = distance(&found, &expected);
        println!("{} in {dtype}: off by {error:.1e}, tolerance {tolerance:.1e}, size {size:.2}", config["model_type"]);
        assert!(error <= tolerance && (0.5..2.0).contains(&size));
    }
}

mod cuda {
    use super::*;
    use crate::on_gpu;

    #[test]
    fn mistral() {
        on_gpu(|gpu| compare(gpu, MISTRAL, &json!({"num_hidden_layers": 1})));
    }

    #[test]
    fn qwen2() {
        on_gpu(|gpu| compare(gpu, QWEN2, &json!({"num_hidden_layers": 1})));
    }

    #[test]
    fn qwen3() {
        on_gpu(|gpu| compare(gpu, QWEN3, &json!({"num_hidden_layers": 1})));
    }

    #[test]
    fn gemma3() {
        on_gpu(|gpu| compare(gpu, GEMMA3, &json!({"num_hidden_layers": 2, "sliding_window_pattern": 2})));
    }

    #[test]
    fn qwen3_5() {
        let kinds = ["linear_attention", "full_attention"];
        on_gpu(|gpu| compare(gpu, QWEN3_5, &json!({"num_hidden_layers": 2, "layer_types": kinds})));
    }

    #[test]
    fn gemma4() {
        let kinds = ["sliding_attention", "full_attention", "full_attention"];
        on_gpu(|gpu| {
            compare(gpu, GEMMA4, &json!({"num_hidden_layers": 3, "num_kv_shared_layers": 1, "layer_types": kinds}))
        });
    }

    #[test]
    fn openelm() {
        let first_middle_last = json!({
            "num_transformer_layers": 3,
            "num_query_heads": [12, 16, 20],
            "num_kv_heads": [3, 4, 5],
            "ffn_multipliers": [0.5, 2.13, 4.0],
        });
        on_gpu(|gpu| compare(gpu, OPENELM, &first_middle_last));
    }
}
