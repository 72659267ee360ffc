//! Gemma 4: sliding and full attention, layers that borrow keys and values, and an embedding for each layer.

use brood_kernels::llm::{Function, KvCache, MAX_WIDTH, Rope, Value};

use super::{Config, Reach, Wiring, inverse_root, reach};
use crate::engine::rope;
use crate::error::Result;

pub(super) fn wire(config: &Config, net: &mut Wiring) -> Result<Reach> {
    let (hidden, layers) = (config.size("hidden_size", 2304)?, config.layers("num_hidden_layers", 30)?);
    let (inner, epsilon) = (config.size("intermediate_size", 9216)?, config.epsilon()?);
    let function = config.activation("hidden_activation", Function::GeluTanh)?;
    let owners = layers - config.whole("num_kv_shared_layers", 0, layers - 1)?.unwrap_or(0);
    let borrowers_inner = if config.flag("use_double_wide_mlp", false)? { 2 * inner } else { inner };
    let mut reach = reach(config, "max_position_embeddings", 131_072)?;
    let attentions = Attention::read_all(config, layers, owners, &mut reach)?;
    let (vocabulary, tied) = (config.size("vocab_size", 262_144)?, config.flag("tie_word_embeddings", true)?);

    let root = net.root(&["model.language_model", "model"]);
    let [table, head] = net.ends(&format!("{root}.embed_tokens.weight"), vocabulary, hidden, tied)?;
    let mut x = net.embed(table, (hidden as f32).sqrt());
    let layer_inputs = layer_inputs(config, net, root, x, layers, vocabulary)?;
    // The newest cache of sliding layers, and of full ones.
    let mut caches = [None; 2];
    for (layer, attention) in attentions.iter().enumerate() {
        let name = |part: &str| format!("{root}.layers.{layer}.{part}");
        let norm = |net: &mut Wiring, part: &str, x| net.rms_norm(&name(part), x, hidden, epsilon);
        let y = norm(net, "input_layernorm", x)?;
        let newest = &mut caches[usize::from(attention.window.is_none())];
        let cache = attention.cache(net, &name("self_attn"), y, newest.filter(|_| layer >= owners), epsilon)?;
        let y = attention.attend(net, &name("self_attn"), y, *newest.insert(cache), epsilon)?;
        let y = norm(net, "post_attention_layernorm", y)?;
        x = net.add(x, y, 1.0);
        let y = norm(net, "pre_feedforward_layernorm", x)?;
        let y = net.mlp(&name("mlp"), y, if layer < owners { inner } else { borrowers_inner }, function, false)?;
        let mut y = norm(net, "post_feedforward_layernorm", y)?;
        if let Some(inputs) = layer_inputs {
            x = net.add(x, y, 1.0);
            let width = inputs.width() / layers;
            let own = net.select(inputs, layer * width, width, inputs.width());
            let gate = net.linear(&name("per_layer_input_gate"), x, width, false)?;
            let gated = net.gate(gate, function, own);
            let projected = net.linear(&name("per_layer_projection"), gated, hidden, false)?;
            y = norm(net, "post_per_layer_input_norm", projected)?;
        }
        let scalar = net.vector(&name("layer_scalar"), &[1], 0.8)?;
        x = net.add(x, y, scalar[0]);
    }
    let x = net.gather_logits_rows(x);
    let x = net.rms_norm(&format!("{root}.norm"), x, hidden, epsilon)?;
    let logits = net.matmul(x, head, None);
    if let Some(cap) = config.number("final_logit_softcapping")? {
        net.map(logits, Function::SoftCap(cap as f32));
    }
    Ok(reach)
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
    let table_name = format!("{root}.embed_tokens_per_layer.weight");
    let [table] = net.stack(&table_name, [rows.unwrap_or(ids.max(262_144))], layers * width)?;
    let embedded = net.embed(table, (width as f32).sqrt());
    let y = net.linear(&format!("{root}.per_layer_model_projection"), x, layers * width, false)?;
    let y = net.map(y, Function::Scale(inverse_root(x.width())));
    let y = net.rms_norm(&format!("{root}.per_layer_projection_norm"), y, width, config.epsilon()?)?;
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
    /// Only the first `owners` layers have keys and values.
    fn read_all(config: &Config, layers: usize, owners: usize, reach: &mut Reach) -> Result<Vec<Self>> {
        if config.text("use_bidirectional_attention")?.is_some_and(|span| span != "vision") {
            return Err(config.refuse("use_bidirectional_attention", "but generation needs causal attention"));
        }
        let by_sixes = || (1..=layers).map(|count| count % 6 == 0).collect();
        let mut full_layers: Vec<bool> = config.full_layers(layers, "sliding_attention")?.unwrap_or_else(by_sixes);
        full_layers[layers - 1] = true;
        let all = full_layers.into_iter().enumerate().map(|(layer, is_full)| Self::read(config, layer, is_full, reach));
        let all = all.collect::<Result<Vec<_>>>()?;
        for (layer, borrower) in all.iter().enumerate().skip(owners) {
            let lender = all[..owners].iter().rfind(|owner| owner.window == borrower.window);
            if lender.is_none_or(|lender| lender.head_dim != borrower.head_dim) {
                return Err(
                    config.refuse("num_kv_shared_layers", format!("which leaves layer {layer} no keys to borrow"))
                );
            }
        }
        Ok(all)
    }

    fn read(config: &Config, layer: usize, is_full: bool, reach: &mut Reach) -> Result<Self> {
        let heads = config.size("num_attention_heads", 8)?;
        let keys_are_values = config.flag("attention_k_eq_v", false)? && is_full;
        let (mut kv_heads, mut head_dim) =
            (config.kv_heads("num_key_value_heads", 4, heads)?, config.head_dim("head_dim", 256)?);
        // The hub's configs describe the full layers, and those that transformers saves list each layer that differs.
        config.ignore(&["global_head_dim", "num_global_key_value_heads"]);
        if let Some(all) = config.section("per_layer_config")? {
            let own = all.keys().find(|key| key.parse() == Ok(layer)).map(|key| all.section(key));
            if let Some(own) = own.transpose()?.flatten() {
                kv_heads = own.kv_heads("num_key_value_heads", kv_heads, heads)?;
                head_dim = own.head_dim("head_dim", head_dim)?;
                own.exhaust()?;
            }
        } else if is_full {
            head_dim = config.head_dim("global_head_dim", 512)?;
            if keys_are_values {
                kv_heads = config.kv_heads("num_global_key_value_heads", kv_heads, heads)?;
            }
        }
        let window = Some(config.tokens("sliding_window")?.unwrap_or(512)).filter(|_| !is_full);
        let (has_bias, rope) = (config.flag("attention_bias", false)?, read_rope(config, is_full, head_dim, reach)?);
        Ok(Self { heads, kv_heads, head_dim, has_bias, keys_are_values, window, rope })
    }

    /// The `borrowed` cache, or else a new one with the keys and values of `x`.
    fn cache(
        &self,
        net: &mut Wiring,
        name: &str,
        x: Value,
        borrowed: Option<KvCache>,
        epsilon: f32,
    ) -> Result<KvCache> {
        let (name, dim) = (|part: &str| format!("{name}.{part}"), self.head_dim);
        if let Some(cache) = borrowed {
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

fn read_rope(config: &Config, is_full: bool, head_dim: usize, reach: &mut Reach) -> Result<Rope> {
    const KINDS: [&str; 2] = ["sliding_attention", "full_attention"];
    let Some(kinds) = config.section("rope_parameters")? else {
        let full = rope::Defaults { kind: "proportional", theta: 1e6, share: 0.25 };
        return if is_full { full } else { rope::Defaults::PLAIN }.read(config, None, head_dim, reach);
    };
    kinds.ignore(&KINDS);
    kinds.exhaust()?;
    let kind = KINDS[usize::from(is_full)];
    let section = kinds.section(kind)?.ok_or_else(|| kinds.refuse(kind, "but the model has such layers"))?;
    rope::Defaults::PLAIN.read(config, Some(section), head_dim, reach)
}
