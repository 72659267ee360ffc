//! Llama and Mistral, which differ only in what a config may leave unsaid.

use brood_kernels::llm::{Function, Rope, Value};

use super::{Config, Reach, Wiring, inverse_root, reach};
use crate::engine::rope;
use crate::error::Result;

struct Defaults {
    inner: usize,
    kv_heads: Option<usize>,
    window: Option<usize>,
    tokens: usize,
}

pub(super) fn llama(config: &Config, net: &mut Wiring) -> Result<Reach> {
    wire(config, net, Defaults { inner: 11008, kv_heads: None, window: None, tokens: 2048 })
}

pub(super) fn mistral(config: &Config, net: &mut Wiring) -> Result<Reach> {
    wire(config, net, Defaults { inner: 14336, kv_heads: Some(8), window: Some(4096), tokens: 131_072 })
}

fn wire(config: &Config, net: &mut Wiring, defaults: Defaults) -> Result<Reach> {
    let (hidden, layers) = (config.size("hidden_size", 4096)?, config.layers("num_hidden_layers", 32)?);
    let (inner, mlp_bias) = (config.size("intermediate_size", defaults.inner)?, config.flag("mlp_bias", false)?);
    let (epsilon, function) = (config.epsilon()?, config.activation("hidden_act", Function::Silu)?);
    let mut reach = reach(config, "max_position_embeddings", defaults.tokens)?;
    let attention = Attention::read(config, hidden, &defaults, &mut reach)?;
    let window = if config.has("sliding_window") { config.tokens("sliding_window")? } else { defaults.window };
    let window = if config.flag("use_sliding_window", true)? { window } else { None };
    let full_layers = config.full_layers(layers, "sliding_attention")?.unwrap_or(vec![false; layers]);
    let (vocabulary, tied) = (config.size("vocab_size", 32000)?, config.flag("tie_word_embeddings", false)?);

    let root = net.root(&["model"]);
    let [table, head] = net.ends(&format!("{root}.embed_tokens.weight"), vocabulary, hidden, tied)?;
    let mut x = net.embed(table, 1.0);
    for (layer, is_full) in full_layers.into_iter().enumerate() {
        let name = |part: &str| format!("{root}.layers.{layer}.{part}");
        let y = net.rms_norm(&name("input_layernorm"), x, hidden, epsilon)?;
        let y = attention.wire(net, &name("self_attn"), y, window.filter(|_| !is_full))?;
        x = net.add(x, y, 1.0);
        let y = net.rms_norm(&name("post_attention_layernorm"), x, hidden, epsilon)?;
        let y = net.mlp(&name("mlp"), y, inner, function, mlp_bias)?;
        x = net.add(x, y, 1.0);
    }
    let x = net.gather_logits_rows(x);
    let x = net.rms_norm(&format!("{root}.norm"), x, hidden, epsilon)?;
    net.matmul(x, head, None);
    Ok(reach)
}

struct Attention {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    has_bias: bool,
    clip: Option<f64>,
    rope: Rope,
}

impl Attention {
    fn read(config: &Config, hidden: usize, defaults: &Defaults, reach: &mut Reach) -> Result<Self> {
        let heads = config.size("num_attention_heads", 32)?;
        let head_dim = config.head_dim("head_dim", hidden / heads)?;
        let kv_heads = defaults.kv_heads.filter(|_| !config.has("num_key_value_heads")).unwrap_or(heads);
        Ok(Self {
            heads,
            kv_heads: config.kv_heads("num_key_value_heads", kv_heads, heads)?,
            head_dim,
            has_bias: config.flag("attention_bias", false)?,
            clip: config.number("clip_qkv")?,
            rope: rope::Defaults::PLAIN.read(config, rope::section(config)?, head_dim, reach)?,
        })
    }

    fn wire(&self, net: &mut Wiring, name: &str, x: Value, window: Option<usize>) -> Result<Value> {
        let mut project = |part: &str, heads: usize| -> Result<Value> {
            let y = net.linear(&format!("{name}.{part}"), x, heads * self.head_dim, self.has_bias)?;
            Ok(self.clip.map_or(y, |limit| net.map(y, Function::Clamp(limit as f32))))
        };
        let queries = project("q_proj", self.heads)?;
        let keys_and_values = [project("k_proj", self.kv_heads)?, project("v_proj", self.kv_heads)?];
        let cache = net.store_kv(keys_and_values, self.head_dim, &self.rope, window);
        let y = net.attend(queries, cache, inverse_root(self.head_dim));
        net.linear(&format!("{name}.o_proj"), y, x.width(), self.has_bias)
    }
}
