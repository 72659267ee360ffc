//! Qwen3.5: layers of gated DeltaNet, with gated attention at intervals.

use brood_kernels::llm::{DeltaRule, Function, MAX_DELTA_KEY, Rope, Value};

use super::{Config, MaxPositions, Wiring, inverse_root};
use crate::engine::rope;
use crate::error::Result;

pub(super) fn wire(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    let hidden = config.size("hidden_size", 4096)?;
    let layers = config.layers("num_hidden_layers", 32)?;
    let intermediate = config.size("intermediate_size", 12288)?;
    let epsilon = config.epsilon()?;
    let activation = config.activation("hidden_act", Function::Silu)?;
    let mut max_positions = MaxPositions::read(config, "max_position_embeddings", 32768)?;
    let attention = Attention::read(config, &mut max_positions)?;
    let delta_net = DeltaNet::read(config, activation)?;
    let full_layers = config.full_layers_or_every(layers, "linear_attention", "full_attention_interval", 4)?;
    let vocabulary = config.size("vocab_size", 248_320)?;
    let tied = config.flag("tie_word_embeddings", false)?;

    let root = net.root("model.")?;
    let [table, head] = net.embeddings_and_head(&format!("{root}embed_tokens.weight"), vocabulary, hidden, tied)?;
    let mut x = net.embed(table, 1.0);
    for (layer, is_full) in full_layers.into_iter().enumerate() {
        let name = |part: &str| format!("{root}layers.{layer}.{part}");
        let y = net.zero_centered_rms_norm(&name("input_layernorm"), x, hidden, epsilon)?;
        let y = match is_full {
            true => attention.wire(net, &name("self_attn"), y, epsilon)?,
            false => delta_net.wire(net, &name("linear_attn"), y, epsilon)?,
        };
        x = net.add(x, y, 1.0);
        let y = net.zero_centered_rms_norm(&name("post_attention_layernorm"), x, hidden, epsilon)?;
        let y = net.mlp(&name("mlp"), y, intermediate, activation, false)?;
        x = net.add(x, y, 1.0);
    }
    let x = net.gather_logits_rows(x);
    let x = net.zero_centered_rms_norm(&format!("{root}norm"), x, hidden, epsilon)?;
    net.matmul(x, head, None);
    Ok(max_positions)
}

struct Attention {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    has_bias: bool,
    rope: Rope,
}

impl Attention {
    fn read(config: &Config, max_positions: &mut MaxPositions) -> Result<Self> {
        if !config.flag("attn_output_gate", true)? {
            return Err(config.refuse("attn_output_gate", "but Qwen3.5 is supported only with its gate"));
        }
        let heads = config.size("num_attention_heads", 16)?;
        let head_dim = config.head_dim("head_dim", 256)?;
        let defaults = rope::Defaults { partial_rotary_factor: 0.25, ..rope::Defaults::PLAIN };
        Ok(Self {
            heads,
            kv_heads: config.kv_heads("num_key_value_heads", 4, heads)?,
            head_dim,
            has_bias: config.flag("attention_bias", false)?,
            rope: defaults.read(config, rope::section(config)?, head_dim, max_positions)?,
        })
    }

    fn wire(&self, net: &mut Wiring, name: &str, x: Value, epsilon: f32) -> Result<Value> {
        let (name, dim) = (|part: &str| format!("{name}.{part}"), self.head_dim);
        let both = net.linear(&name("q_proj"), x, 2 * self.heads * dim, self.has_bias)?;
        let [queries, gate] = [0, dim].map(|start| net.select(both, start, dim, 2 * dim));
        let queries = net.zero_centered_rms_norm(&name("q_norm"), queries, dim, epsilon)?;
        let keys = net.linear(&name("k_proj"), x, self.kv_heads * dim, self.has_bias)?;
        let keys = net.zero_centered_rms_norm(&name("k_norm"), keys, dim, epsilon)?;
        let values = net.linear(&name("v_proj"), x, self.kv_heads * dim, self.has_bias)?;
        let cache = net.store_kv([keys, values], dim, &self.rope, None);
        let y = net.attend(queries, cache, inverse_root(dim));
        let y = net.gate(gate, Function::Sigmoid, y);
        net.linear(&name("o_proj"), y, x.width(), self.has_bias)
    }
}

struct DeltaNet {
    heads: usize,
    key_heads: usize,
    key_dim: usize,
    value_dim: usize,
    taps: usize,
    activation: Function,
}

impl DeltaNet {
    fn read(config: &Config, activation: Function) -> Result<Self> {
        let heads = config.size("linear_num_value_heads", 32)?;
        Ok(Self {
            heads,
            key_heads: config.kv_heads("linear_num_key_heads", 16, heads)?,
            key_dim: config.whole("linear_key_head_dim", 1, MAX_DELTA_KEY)?.unwrap_or(128),
            value_dim: config.size("linear_value_head_dim", 128)?,
            taps: config.size("linear_conv_kernel_dim", 4)?,
            activation,
        })
    }

    fn wire(&self, net: &mut Wiring, name: &str, x: Value, epsilon: f32) -> Result<Value> {
        let (name, heads, key_dim) = (|part: &str| format!("{name}.{part}"), self.heads, self.key_dim);
        let (key_width, value_width) = (self.key_heads * key_dim, heads * self.value_dim);
        let width = 2 * key_width + value_width;
        let mixed = net.linear(&name("in_proj_qkv"), x, width, false)?;
        let taps = net.vector(&name("conv1d.weight"), &[width, 1, self.taps], 0.5)?;
        let mixed = net.convolve(mixed, taps);
        let mixed = net.map(mixed, self.activation);
        // Scaling a head to `length` is an RMS norm with a constant gain.
        let mut scaled = |start: usize, length: f32| {
            let part = net.select(mixed, start, key_width, width);
            net.norm(part, vec![length * inverse_root(key_dim); key_dim], 1e-6 / key_dim as f32)
        };
        let (queries, keys) = (scaled(0, inverse_root(key_dim)), scaled(key_width, 1.0));
        let values = net.select(mixed, 2 * key_width, value_width, width);
        let [dt_weights] = net.stack(&name("in_proj_a.weight"), [heads], x.width())?;
        let dt_bias = net.vector(&name("dt_bias"), &[heads], 0.0)?;
        let dt = net.matmul(x, dt_weights, Some(dt_bias));
        let beta = net.linear(&name("in_proj_b"), x, heads, false)?;
        let a = net.vector(&name("A_log"), &[heads], -2.0)?.into_iter().map(f32::exp).collect();
        let y = net.delta_rule(DeltaRule { queries, keys, values, dt, beta, key_dim }, a);
        let y = net.rms_norm(&name("norm"), y, self.value_dim, epsilon)?;
        let gate = net.linear(&name("in_proj_z"), x, value_width, false)?;
        let y = net.gate(gate, Function::Silu, y);
        net.linear(&name("out_proj"), y, x.width(), false)
    }
}
