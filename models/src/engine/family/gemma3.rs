//! Gemma 3: sliding and full attention with a RoPE each, normed queries and keys, and norms before and after each
//! block.

use brood_kernels::llm::{Function, Rope, Value};

use super::{Config, MaxPositions, Wiring};
use crate::engine::rope;
use crate::error::Result;

pub(super) fn wire(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    let hidden = config.size("hidden_size", 2304)?;
    let layers = config.layers("num_hidden_layers", 26)?;
    let intermediate = config.size("intermediate_size", 9216)?;
    let epsilon = config.epsilon()?;
    let activation = config.activation("hidden_activation", Function::GeluTanh)?;
    let mut max_positions = MaxPositions::read(config, "max_position_embeddings", 131_072)?;
    let sliding_attention = Attention::read(config, false, &mut max_positions)?;
    let full_attention = Attention::read(config, true, &mut max_positions)?;
    let full_layers = config.full_layers_or_every(layers, "sliding_attention", "sliding_window_pattern", 6)?;
    let vocabulary = config.size("vocab_size", 262_208)?;
    let tied = config.flag("tie_word_embeddings", true)?;
    // `transformers` caps the logits of the text model alone, and never those of the multimodal one.
    let soft_cap = if config.is_text_config() { None } else { config.limit("final_logit_softcapping")? };
    config.tolerate(&["final_logit_softcapping", "attn_logit_softcapping"]);

    let root = net.root("model.")?;
    let [table, head] = net.embeddings_and_head(&format!("{root}embed_tokens.weight"), vocabulary, hidden, tied)?;
    let mut x = net.embed(table, (hidden as f32).sqrt());
    for (layer, is_full) in full_layers.into_iter().enumerate() {
        let name = |part: &str| format!("{root}layers.{layer}.{part}");
        let norm = |net: &mut Wiring, part: &str, x| net.zero_centered_rms_norm(&name(part), x, hidden, epsilon);
        let attention = if is_full { &full_attention } else { &sliding_attention };
        let y = norm(net, "input_layernorm", x)?;
        let y = attention.wire(net, &name("self_attn"), y, epsilon)?;
        let y = norm(net, "post_attention_layernorm", y)?;
        x = net.add(x, y, 1.0);
        let y = norm(net, "pre_feedforward_layernorm", x)?;
        let y = net.mlp(&name("mlp"), y, intermediate, activation, false)?;
        let y = norm(net, "post_feedforward_layernorm", y)?;
        x = net.add(x, y, 1.0);
    }
    let x = net.gather_logits_rows(x);
    let x = net.zero_centered_rms_norm(&format!("{root}norm"), x, hidden, epsilon)?;
    let logits = net.matmul(x, head, None);
    if let Some(cap) = soft_cap {
        net.map(logits, Function::SoftCap(cap as f32));
    }
    Ok(max_positions)
}

struct Attention {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    has_bias: bool,
    /// What the scores are multiplied by.
    scale: f32,
    window: Option<usize>,
    rope: Rope,
}

impl Attention {
    fn read(config: &Config, is_full: bool, max_positions: &mut MaxPositions) -> Result<Self> {
        if config.flag("use_bidirectional_attention", false)? {
            return Err(config.refuse("use_bidirectional_attention", "but generation needs causal attention"));
        }
        let heads = config.size("num_attention_heads", 8)?;
        let head_dim = config.head_dim("head_dim", 256)?;
        let window = if config.has("sliding_window") { config.tokens("sliding_window")? } else { Some(4096) };
        Ok(Self {
            heads,
            kv_heads: config.kv_heads("num_key_value_heads", 4, heads)?,
            head_dim,
            has_bias: config.flag("attention_bias", false)?,
            scale: config.number("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip() as f32,
            window: if is_full { None } else { window },
            rope: read_rope(config, is_full, head_dim, max_positions)?,
        })
    }

    fn wire(&self, net: &mut Wiring, name: &str, x: Value, epsilon: f32) -> Result<Value> {
        let name = |part: &str| format!("{name}.{part}");
        let queries = net.linear(&name("q_proj"), x, self.heads * self.head_dim, self.has_bias)?;
        let keys = net.linear(&name("k_proj"), x, self.kv_heads * self.head_dim, self.has_bias)?;
        let values = net.linear(&name("v_proj"), x, self.kv_heads * self.head_dim, self.has_bias)?;
        let queries = net.zero_centered_rms_norm(&name("q_norm"), queries, self.head_dim, epsilon)?;
        let keys = net.zero_centered_rms_norm(&name("k_norm"), keys, self.head_dim, epsilon)?;
        let cache = net.store_kv([keys, values], self.head_dim, &self.rope, self.window);
        let y = net.attend(queries, cache, self.scale);
        net.linear(&name("o_proj"), y, x.width(), self.has_bias)
    }
}

/// Newer configs have a section of `rope_parameters` for each kind of layer. Older ones give the full layers
/// `rope_theta` and `rope_scaling`, and the sliding ones `rope_local_base_freq`.
fn read_rope(config: &Config, is_full: bool, head_dim: usize, max_positions: &mut MaxPositions) -> Result<Rope> {
    let mut section = rope::section_for_layers(config, is_full)?;
    if !is_full {
        let defaults = rope::Defaults { theta_key: "rope_local_base_freq", ..rope::Defaults::PLAIN };
        return defaults.read(config, section, head_dim, max_positions);
    }
    if let Some(scaling) = config.section("rope_scaling")? {
        section = Some(scaling.over(section));
    }
    rope::Defaults { theta: 1e6, ..rope::Defaults::PLAIN }.read(config, section, head_dim, max_positions)
}
