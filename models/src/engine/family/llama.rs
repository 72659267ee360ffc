//! Llama, Mistral, Qwen2 and Qwen3. They differ in attention's biases, norms and windows, and in their defaults.

use brood_kernels::llm::{Function, Rope, Value};

use super::{Config, MaxPositions, Wiring, inverse_root};
use crate::engine::rope;
use crate::error::Result;

/// What sets a family apart, and what it assumes where its config is silent.
struct Variant {
    vocabulary: usize,
    intermediate: usize,
    /// Without it, as many as there are query heads.
    kv_heads: Option<usize>,
    /// Without it, the heads share the hidden size.
    head_dim: Option<usize>,
    max_positions: usize,
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    qk_norm: bool,
    clip_qkv: Option<f64>,
    /// Each layer's sliding window.
    windows: Vec<Option<usize>>,
}

pub(super) fn llama(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    let variant = Variant::llama(config, None)?;
    if variant.windows.iter().any(Option::is_some) {
        config.warn_of_difference("sliding_window");
    }
    wire(config, net, &variant)
}

pub(super) fn mistral(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    let llama = Variant::llama(config, Some(4096))?;
    for key in ["attention_bias", "mlp_bias"] {
        if config.flag(key, false)? {
            config.warn_of_difference(key);
        }
    }
    if !config.flag("use_sliding_window", true)? && config.is_set("sliding_window") {
        config.warn_of_difference("use_sliding_window");
    }
    wire(config, net, &Variant { intermediate: 14336, kv_heads: Some(8), max_positions: 131_072, ..llama })
}

pub(super) fn qwen2(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    wire(config, net, &Variant::qwen2(config)?)
}

pub(super) fn qwen3(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    let bias = config.flag("attention_bias", false)?;
    let qwen2 = Variant::qwen2(config)?;
    wire(config, net, &Variant { head_dim: Some(128), qkv_bias: bias, output_bias: bias, qk_norm: true, ..qwen2 })
}

impl Variant {
    fn llama(config: &Config, default_window: Option<usize>) -> Result<Self> {
        let window = sliding_window(config, true, default_window)?;
        let attention_bias = config.flag("attention_bias", false)?;
        let clip_qkv = config.limit("clip_qkv")?;
        if clip_qkv.is_some() {
            config.warn_of_difference("clip_qkv");
        }
        Ok(Self {
            vocabulary: 32000,
            intermediate: 11008,
            kv_heads: None,
            head_dim: None,
            max_positions: 2048,
            qkv_bias: attention_bias,
            output_bias: attention_bias,
            mlp_bias: config.flag("mlp_bias", false)?,
            qk_norm: false,
            clip_qkv,
            windows: windows(config, window, 0)?,
        })
    }

    fn qwen2(config: &Config) -> Result<Self> {
        let window = sliding_window(config, false, Some(4096))?;
        let first_sliding = match window {
            Some(_) => config.whole("max_window_layers", 0, usize::MAX)?.unwrap_or(28),
            None => 0,
        };
        // The biases are there whatever this says.
        config.ignore(&["attention_bias"]);
        Ok(Self {
            vocabulary: 151_936,
            intermediate: 22016,
            kv_heads: Some(32),
            head_dim: None,
            max_positions: 32768,
            qkv_bias: true,
            output_bias: false,
            mlp_bias: false,
            qk_norm: false,
            clip_qkv: None,
            windows: windows(config, window, first_sliding)?,
        })
    }
}

/// A null `sliding_window` means none, and a missing one means `default`.
fn sliding_window(config: &Config, is_used_by_default: bool, default: Option<usize>) -> Result<Option<usize>> {
    config.ignore(&["sliding_window"]);
    if !config.flag("use_sliding_window", is_used_by_default)? {
        return Ok(None);
    }
    if config.has("sliding_window") { config.tokens("sliding_window") } else { Ok(default) }
}

/// Each layer's window: by `layer_types`, or else from the layer `first_sliding` on.
fn windows(config: &Config, window: Option<usize>, first_sliding: usize) -> Result<Vec<Option<usize>>> {
    let layers = config.layers("num_hidden_layers", 32)?;
    let full_layers = config.full_layers(layers, "sliding_attention")?;
    let full_layers = full_layers.unwrap_or_else(|| (0..layers).map(|layer| layer < first_sliding).collect());
    Ok(full_layers.into_iter().map(|is_full| if is_full { None } else { window }).collect())
}

fn wire(config: &Config, net: &mut Wiring, variant: &Variant) -> Result<MaxPositions> {
    let hidden = config.size("hidden_size", 4096)?;
    let intermediate = config.size("intermediate_size", variant.intermediate)?;
    let epsilon = config.epsilon()?;
    let activation = config.activation("hidden_act", Function::Silu)?;
    let mut max_positions = MaxPositions::read(config, "max_position_embeddings", variant.max_positions)?;
    let attention = Attention::read(config, hidden, variant, &mut max_positions)?;
    let vocabulary = config.size("vocab_size", variant.vocabulary)?;
    let tied = config.flag("tie_word_embeddings", false)?;

    let root = net.root("model.")?;
    let [table, head] = net.embeddings_and_head(&format!("{root}embed_tokens.weight"), vocabulary, hidden, tied)?;
    let mut x = net.embed(table, 1.0);
    for (layer, &window) in variant.windows.iter().enumerate() {
        let name = |part: &str| format!("{root}layers.{layer}.{part}");
        let y = net.rms_norm(&name("input_layernorm"), x, hidden, epsilon)?;
        let y = attention.wire(net, &name("self_attn"), y, window, epsilon)?;
        x = net.add(x, y, 1.0);
        let y = net.rms_norm(&name("post_attention_layernorm"), x, hidden, epsilon)?;
        let y = net.mlp(&name("mlp"), y, intermediate, activation, variant.mlp_bias)?;
        x = net.add(x, y, 1.0);
    }
    let x = net.gather_logits_rows(x);
    let x = net.rms_norm(&format!("{root}norm"), x, hidden, epsilon)?;
    net.matmul(x, head, None);
    Ok(max_positions)
}

struct Attention<'a> {
    variant: &'a Variant,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    rope: Rope,
}

impl<'a> Attention<'a> {
    fn read(config: &Config, hidden: usize, variant: &'a Variant, max_positions: &mut MaxPositions) -> Result<Self> {
        let heads = config.size("num_attention_heads", 32)?;
        let head_dim = config.head_dim("head_dim", variant.head_dim.unwrap_or(hidden / heads))?;
        // A null means as many as there are query heads, whatever the default.
        let kv_heads = if config.has("num_key_value_heads") { heads } else { variant.kv_heads.unwrap_or(heads) };
        Ok(Self {
            variant,
            heads,
            kv_heads: config.kv_heads("num_key_value_heads", kv_heads, heads)?,
            head_dim,
            rope: rope::Defaults::PLAIN.read(config, rope::section(config)?, head_dim, max_positions)?,
        })
    }

    fn wire(&self, net: &mut Wiring, name: &str, x: Value, window: Option<usize>, epsilon: f32) -> Result<Value> {
        let mut project = |part: &str, heads: usize| -> Result<Value> {
            let y = net.linear(&format!("{name}.{part}"), x, heads * self.head_dim, self.variant.qkv_bias)?;
            Ok(self.variant.clip_qkv.map_or(y, |limit| net.map(y, Function::Clamp(limit as f32))))
        };
        let mut queries = project("q_proj", self.heads)?;
        let mut keys = project("k_proj", self.kv_heads)?;
        let values = project("v_proj", self.kv_heads)?;
        if self.variant.qk_norm {
            queries = net.rms_norm(&format!("{name}.q_norm"), queries, self.head_dim, epsilon)?;
            keys = net.rms_norm(&format!("{name}.k_norm"), keys, self.head_dim, epsilon)?;
        }
        let cache = net.store_kv([keys, values], self.head_dim, &self.rope, window);
        let y = net.attend(queries, cache, inverse_root(self.head_dim));
        net.linear(&format!("{name}.o_proj"), y, x.width(), self.variant.output_bias)
    }
}
