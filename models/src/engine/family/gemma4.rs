//! Gemma 4: sliding and full attention, layers that share an earlier KV cache, and an embedding for each layer.

use brood_kernels::llm::{Function, KvCache, MAX_WIDTH, Rope, Value};

use super::{Config, MaxPositions, Wiring, inverse_root};
use crate::engine::rope;
use crate::error::Result;

/// What a variant assumes where its config is silent.
struct Variant {
    max_positions: usize,
    sliding_window: usize,
    has_per_layer_inputs: bool,
}

pub(super) fn gemma4(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    wire(config, net, &Variant { max_positions: 131_072, sliding_window: 512, has_per_layer_inputs: true })
}

/// The variant that reads pictures and sound without encoders.
pub(super) fn gemma4_unified(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    config.ignore(&["hidden_size_per_layer_input", "vocab_size_per_layer_input"]);
    wire(config, net, &Variant { max_positions: 262_144, sliding_window: 1024, has_per_layer_inputs: false })
}

fn wire(config: &Config, net: &mut Wiring, variant: &Variant) -> Result<MaxPositions> {
    let hidden = config.size("hidden_size", 2304)?;
    let layers = config.layers("num_hidden_layers", 30)?;
    let intermediate = config.size("intermediate_size", 9216)?;
    let epsilon = config.epsilon()?;
    let activation = config.activation("hidden_activation", Function::GeluTanh)?;
    let first_shared = layers - config.whole("num_kv_shared_layers", 0, layers - 1)?.unwrap_or(0);
    let shared_intermediate = if config.flag("use_double_wide_mlp", false)? { 2 * intermediate } else { intermediate };
    let mut max_positions = MaxPositions::read(config, "max_position_embeddings", variant.max_positions)?;
    let window = config.tokens("sliding_window")?.unwrap_or(variant.sliding_window);
    let attentions = Attention::read_all(config, layers, first_shared, window, &mut max_positions)?;
    let vocabulary = config.size("vocab_size", 262_144)?;
    let tied = config.flag("tie_word_embeddings", true)?;

    let root = net.root("model.")?;
    let [table, head] = net.embeddings_and_head(&format!("{root}embed_tokens.weight"), vocabulary, hidden, tied)?;
    let mut x = net.embed(table, (hidden as f32).sqrt());
    let layer_inputs =
        if variant.has_per_layer_inputs { layer_inputs(config, net, &root, x, layers, vocabulary)? } else { None };
    // The newest cache of sliding layers, and of full ones.
    let mut caches = [None; 2];
    for (layer, attention) in attentions.iter().enumerate() {
        let name = |part: &str| format!("{root}layers.{layer}.{part}");
        let norm = |net: &mut Wiring, part: &str, x| net.rms_norm(&name(part), x, hidden, epsilon);
        let y = norm(net, "input_layernorm", x)?;
        let newest = &mut caches[usize::from(attention.window.is_none())];
        let cache = attention.cache(net, &name("self_attn"), y, newest.filter(|_| layer >= first_shared), epsilon)?;
        let y = attention.attend(net, &name("self_attn"), y, *newest.insert(cache), epsilon)?;
        let y = norm(net, "post_attention_layernorm", y)?;
        x = net.add(x, y, 1.0);
        let y = norm(net, "pre_feedforward_layernorm", x)?;
        let y = net.mlp(
            &name("mlp"),
            y,
            if layer < first_shared { intermediate } else { shared_intermediate },
            activation,
            false,
        )?;
        let mut y = norm(net, "post_feedforward_layernorm", y)?;
        if let Some(inputs) = layer_inputs {
            x = net.add(x, y, 1.0);
            let width = inputs.width() / layers;
            let own = net.select(inputs, layer * width, width, inputs.width());
            let gate = net.linear(&name("per_layer_input_gate"), x, width, false)?;
            let gated = net.gate(gate, activation, own);
            let projected = net.linear(&name("per_layer_projection"), gated, hidden, false)?;
            y = norm(net, "post_per_layer_input_norm", projected)?;
        }
        let scalar = net.vector(&name("layer_scalar"), &[1], 0.8)?;
        x = net.add(x, y, scalar[0]);
    }
    let x = net.gather_logits_rows(x);
    let x = net.rms_norm(&format!("{root}norm"), x, hidden, epsilon)?;
    let logits = net.matmul(x, head, None);
    if let Some(cap) = config.limit("final_logit_softcapping")? {
        net.map(logits, Function::SoftCap(cap as f32));
    }
    Ok(max_positions)
}

/// Every layer's own input, side by side: an embedding of the token mixed with a projection of `x`.
fn layer_inputs(
    config: &Config,
    net: &mut Wiring,
    root: &str,
    x: Value,
    layers: usize,
    ids: usize,
) -> Result<Option<Value>> {
    let width = config.whole("hidden_size_per_layer_input", 0, MAX_WIDTH)?.unwrap_or(256);
    let rows = config.whole("vocab_size_per_layer_input", if width == 0 { 0 } else { ids }, MAX_WIDTH)?;
    if width == 0 {
        return Ok(None);
    }
    let table_name = format!("{root}embed_tokens_per_layer.weight");
    let [table] = net.stack(&table_name, [rows.unwrap_or(ids.max(262_144))], layers * width)?;
    let embedded = net.embed(table, (width as f32).sqrt());
    let y = net.linear(&format!("{root}per_layer_model_projection"), x, layers * width, false)?;
    let y = net.map(y, Function::Scale(inverse_root(x.width())));
    let y = net.rms_norm(&format!("{root}per_layer_projection_norm"), y, width, config.epsilon()?)?;
    Ok(Some(net.add(y, embedded, inverse_root(2))))
}

struct Attention {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    has_bias: bool,
    /// Whether one projection gives both the keys and the values.
    keys_are_values: bool,
    window: Option<usize>,
    rope: Rope,
}

impl Attention {
    /// The layers from `first_shared` on have no keys and values of their own.
    fn read_all(
        config: &Config,
        layers: usize,
        first_shared: usize,
        window: usize,
        max_positions: &mut MaxPositions,
    ) -> Result<Vec<Self>> {
        if config.text("use_bidirectional_attention")?.is_some_and(|span| span != "vision") {
            return Err(config.refuse("use_bidirectional_attention", "but generation needs causal attention"));
        }
        let every_sixth = || (1..=layers).map(|count| count % 6 == 0).collect();
        let mut full_layers: Vec<bool> = config.full_layers(layers, "sliding_attention")?.unwrap_or_else(every_sixth);
        full_layers[layers - 1] = true;
        let mut all = Vec::new();
        for (layer, is_full) in full_layers.into_iter().enumerate() {
            all.push(Self::read(config, layer, if is_full { None } else { Some(window) }, max_positions)?);
        }
        for (layer, shared) in all.iter().enumerate().skip(first_shared) {
            let source = all[..first_shared].iter().rfind(|earlier| earlier.window == shared.window);
            if source.is_none_or(|source| source.head_dim != shared.head_dim) {
                let problem = format!("which leaves layer {layer} no KV cache to share");
                return Err(config.refuse("num_kv_shared_layers", problem));
            }
        }
        Ok(all)
    }

    fn read(config: &Config, layer: usize, window: Option<usize>, max_positions: &mut MaxPositions) -> Result<Self> {
        let is_full = window.is_none();
        let heads = config.size("num_attention_heads", 8)?;
        let keys_are_values = config.flag("attention_k_eq_v", false)? && is_full;
        let mut kv_heads = config.kv_heads("num_key_value_heads", 4, heads)?;
        let mut head_dim = config.head_dim("head_dim", 256)?;
        // The hub's configs describe the full layers, and those that transformers saves list each layer that differs.
        config.ignore(&["global_head_dim", "num_global_key_value_heads"]);
        if let Some(all) = config.section("per_layer_config")? {
            let own = all.keys().find(|key| key.parse() == Ok(layer)).map(|key| all.section(key));
            if let Some(own) = own.transpose()?.flatten() {
                kv_heads = own.kv_heads("num_key_value_heads", kv_heads, heads)?;
                head_dim = own.head_dim("head_dim", head_dim)?;
                own.refuse_unused()?;
            }
        } else if is_full {
            head_dim = config.head_dim("global_head_dim", 512)?;
            if keys_are_values {
                kv_heads = config.kv_heads("num_global_key_value_heads", kv_heads, heads)?;
            }
        }
        let has_bias = config.flag("attention_bias", false)?;
        let rope = read_rope(config, is_full, head_dim, max_positions)?;
        Ok(Self { heads, kv_heads, head_dim, has_bias, keys_are_values, window, rope })
    }

    /// The `shared` cache, or else a new one with the keys and values of `x`.
    fn cache(&self, net: &mut Wiring, name: &str, x: Value, shared: Option<KvCache>, epsilon: f32) -> Result<KvCache> {
        let (name, dim) = (|part: &str| format!("{name}.{part}"), self.head_dim);
        if let Some(cache) = shared {
            ["k_proj.weight", "v_proj.weight", "k_norm.weight"].into_iter().for_each(|part| net.ignore(name(part)));
            return Ok(cache);
        }
        let mut project = |part| net.linear(&name(part), x, self.kv_heads * dim, self.has_bias);
        let keys = project("k_proj")?;
        let values = if self.keys_are_values { keys } else { project("v_proj")? };
        // The scores have no other scale.
        let gain = net.vector(&name("k_norm.weight"), &[dim], inverse_root(dim))?;
        let normed = [net.norm(keys, gain, epsilon), net.norm(values, vec![1.0; dim], epsilon)];
        Ok(net.store_kv(normed, dim, &self.rope, self.window))
    }

    fn attend(&self, net: &mut Wiring, name: &str, x: Value, cache: KvCache, epsilon: f32) -> Result<Value> {
        let queries = net.linear(&format!("{name}.q_proj"), x, self.heads * self.head_dim, self.has_bias)?;
        let queries = net.rms_norm(&format!("{name}.q_norm"), queries, self.head_dim, epsilon)?;
        let y = net.attend(queries, cache, 1.0);
        net.linear(&format!("{name}.o_proj"), y, x.width(), self.has_bias)
    }
}

fn read_rope(config: &Config, is_full: bool, head_dim: usize, max_positions: &mut MaxPositions) -> Result<Rope> {
    if !config.is_set("rope_parameters") {
        config.ignore(&["rope_parameters"]);
        let plain = rope::Defaults::PLAIN;
        let full = rope::Defaults { rope_type: "proportional", theta: 1e6, partial_rotary_factor: 0.25, ..plain };
        return if is_full { full } else { plain }.read(config, None, head_dim, max_positions);
    }
    let Some(section) = rope::section_for_layers(config, is_full)? else {
        let layer_type = if is_full { "full_attention" } else { "sliding_attention" };
        return Err(config.refuse("rope_parameters", format!("which lacks {layer_type}")));
    };
    rope::Defaults::PLAIN.read(config, Some(section), head_dim, max_positions)
}
