//! The families. Each reads its settings, names its tensors and wires operations; none knows of a device.

mod gemma3;
mod gemma4;
mod llama;
mod openelm;
mod qwen3_5;

use super::config::Config;
use super::rope::MaxPositions;
use super::wiring::Wiring;
use crate::error::Result;

/// Wires a whole model, from ids to logits.
pub(super) type Family = fn(&Config, &mut Wiring) -> Result<MaxPositions>;

/// By `model_type`. The text model of a multimodal one, saved alone, has `_text` after that name.
const FAMILIES: &[(&str, Family)] = &[
    ("llama", llama::llama),
    ("mistral", llama::mistral),
    ("ministral", llama::mistral),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
    ("qwen3_5", qwen3_5::wire),
    ("gemma3", gemma3::wire),
    ("gemma4", gemma4::gemma4),
    ("gemma4_unified", gemma4::gemma4_unified),
    ("openelm", openelm::wire),
];

/// The family of a config, and the part of the config that describes its text model.
pub(super) fn identify(outer: Config) -> Result<(Family, Config)> {
    let text = outer.section("text_config")?;
    for config in [&outer].into_iter().chain(&text) {
        refuse_quantization(config)?;
        refuse_experts(config)?;
    }
    let model_type = outer.text("model_type")?.unwrap_or_default();
    let Some(&(_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type.trim_end_matches("_text")) else {
        let names: Vec<_> = FAMILIES.iter().map(|&(name, _)| name).collect();
        return Err(outer.refuse("model_type", format!("but brood reads {}", names.join(", "))));
    };
    let config = match text {
        Some(text) => text.within(outer, &["tie_word_embeddings", "dtype", "torch_dtype"]),
        None => outer,
    };
    if !config.flag("is_causal", true)? {
        return Err(config.refuse("is_causal", "but generation needs causal attention"));
    }
    Ok((family, config))
}

fn refuse_quantization(config: &Config) -> Result<()> {
    match config.keys().find(|key| ["quantization_config", "quantization", "compression_config"].contains(key)) {
        Some(key) => {
            Err(config.refuse(key, "but quantised checkpoints are not supported; use one in f32, f16 or bf16"))
        }
        None => Ok(()),
    }
}

fn refuse_experts(config: &Config) -> Result<()> {
    const COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];
    const PROBLEM: &str = "but mixture-of-experts models are not supported; use a dense one";
    let of_experts: Vec<_> = config.keys().filter(|key| key.contains("expert") || key.contains("moe_")).collect();
    config.ignore(&of_experts);
    if config.flag("enable_moe_block", false)? {
        return Err(config.refuse("enable_moe_block", PROBLEM));
    }
    // Gemma 4 has that switch, and while it is off the number of experts means nothing.
    if config.has("enable_moe_block") || config.text("model_type")?.is_some_and(|name| name.starts_with("gemma4")) {
        return Ok(());
    }
    match COUNTS.into_iter().find(|key| config.number(key).is_ok_and(|count| count > Some(1.0))) {
        Some(key) => Err(config.refuse(key, PROBLEM)),
        None => Ok(()),
    }
}

/// The usual scale of attention scores.
fn inverse_root(size: usize) -> f32 {
    (size as f32).sqrt().recip()
}
