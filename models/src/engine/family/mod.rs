//! The families. Each reads its settings, names its tensors and wires operations; none knows of a device.

mod gemma4;
mod llama;
mod openelm;
mod qwen3_5;

use super::config::Config;
use super::rope::Reach;
use super::wiring::Wiring;
use crate::error::Result;

/// Wires a whole model, from ids to logits.
pub(super) type Family = fn(&Config, &mut Wiring) -> Result<Reach>;

/// The family of a config, and the part of the config that describes its text model.
pub(super) fn identify(outer: Config) -> Result<(Family, Config)> {
    let text = outer.section("text_config")?;
    [&outer].into_iter().chain(&text).try_for_each(refuse_other_weights)?;
    let family: Family = match outer.text("model_type")? {
        Some("llama") => llama::llama,
        Some("mistral") => llama::mistral,
        Some("qwen3_5" | "qwen3_5_text") => qwen3_5::wire,
        Some("gemma4" | "gemma4_text") => gemma4::wire,
        Some("openelm") => openelm::wire,
        _ => return Err(outer.refuse("model_type", "but brood reads llama, mistral, qwen3_5, gemma4 and openelm")),
    };
    let Some(mut text) = text else { return Ok((family, outer)) };
    ["tie_word_embeddings", "dtype", "torch_dtype"].into_iter().for_each(|key| text.inherit(&outer, key));
    text.refuse_misplaced(&outer)?;
    Ok((family, text))
}

fn refuse_other_weights(config: &Config) -> Result<()> {
    if let Some(key) =
        config.keys().find(|key| ["quantization_config", "quantization", "compression_config"].contains(key))
    {
        return Err(config.refuse(key, "but quantised checkpoints are not supported; use one in f32, f16 or bf16"));
    }
    // Gemma 4 has a switch, and while it is off the sizes of the experts mean nothing.
    let is_switched_off = config.has("enable_moe_block") && !config.flag("enable_moe_block", false)?;
    let of_experts: Vec<_> = config.keys().filter(|key| key.contains("expert") || key.contains("moe_")).collect();
    config.ignore(&of_experts);
    match of_experts.first().filter(|_| !is_switched_off) {
        Some(key) => Err(config.refuse(key, "but mixture-of-experts models are not supported; use a dense one")),
        None => Ok(()),
    }
}

fn reach(config: &Config, key: &str, default: usize) -> Result<Reach> {
    Ok(Reach { tokens: config.tokens(key)?.unwrap_or(default), is_dynamic: false })
}

/// The usual scale of attention scores.
fn inverse_root(size: usize) -> f32 {
    (size as f32).sqrt().recip()
}
