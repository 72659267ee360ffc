//! OpenELM: heads and widths grow from layer to layer, and queries and keys are normed.

use brood_kernels::llm::{Function, Value};

use super::{Config, MaxPositions, Wiring, inverse_root};
use crate::engine::rope;
use crate::error::Result;

pub(super) fn wire(config: &Config, net: &mut Wiring) -> Result<MaxPositions> {
    let hidden = config.size("model_dim", 1280)?;
    let layers = config.layers("num_transformer_layers", 16)?;
    let head_dim = config.head_dim("head_dim", 64)?;
    let epsilon = config.epsilon()?;
    let activation = config.activation("activation_fn_name", Function::Silu)?;
    let normed = config.flag("normalize_qk_projections", true)?;
    let mut max_positions = MaxPositions::read(config, "max_context_length", 2048)?;
    let theta = config.number("rope_freq_constant")?.unwrap_or(10_000.0);
    let rope = rope::Defaults { theta, ..rope::Defaults::PLAIN }.read(config, None, head_dim, &mut max_positions)?;
    let vocabulary = config.size("vocab_size", 32000)?;
    let tied = config.flag("share_input_output_layers", true)?;
    refuse_variants(config)?;

    let root = net.root("transformer.")?;
    let [table, head] = net.embeddings_and_head(&format!("{root}token_embeddings.weight"), vocabulary, hidden, tied)?;
    let mut x = net.embed(table, 1.0);
    for layer in 0..layers {
        let name = |part: &str| format!("{root}layers.{layer}.{part}");
        let [query_width, kv_width] = attention_widths(config, net, &name("attn"), [layer, layers], head_dim)?;
        let y = net.rms_norm(&name("attn_norm"), x, hidden, epsilon)?;
        let [mut queries, mut keys, values] =
            project(net, &name("attn.qkv_proj.weight"), y, [query_width, kv_width, kv_width])?;
        if normed {
            queries = net.rms_norm(&name("attn.q_norm"), queries, head_dim, epsilon)?;
            keys = net.rms_norm(&name("attn.k_norm"), keys, head_dim, epsilon)?;
        }
        let cache = net.store_kv([keys, values], head_dim, &rope, None);
        let y = net.attend(queries, cache, inverse_root(head_dim));
        let y = net.linear(&name("attn.out_proj"), y, hidden, false)?;
        x = net.add(x, y, 1.0);
        let stored = net.matrix_shape(&name("ffn.proj_2.weight"));
        let intermediate = stored.map_or_else(
            || planned_intermediate(config, [layer, layers], hidden),
            |[_, intermediate]| Ok(intermediate),
        )?;
        let y = net.rms_norm(&name("ffn_norm"), x, hidden, epsilon)?;
        let [gate, up] = project(net, &name("ffn.proj_1.weight"), y, [intermediate; 2])?;
        let y = net.gate(gate, activation, up);
        let y = net.linear(&name("ffn.proj_2"), y, hidden, false)?;
        x = net.add(x, y, 1.0);
    }
    let x = net.gather_logits_rows(x);
    let x = net.rms_norm(&format!("{root}norm"), x, hidden, epsilon)?;
    net.matmul(x, head, None);
    Ok(max_positions)
}

fn refuse_variants(config: &Config) -> Result<()> {
    // These only say how the tensors' sizes, or the length of a table of angles, were arrived at.
    config.ignore(&["ffn_dim_divisor", "ffn_multipliers", "num_gqa_groups", "qkv_multipliers", "rope_max_length"]);
    if !config.flag("ffn_with_glu", true)? {
        return Err(config.refuse("ffn_with_glu", "but OpenELM is supported only with its gated MLP"));
    }
    match config.text("normalization_layer_name")? {
        None | Some("rms_norm") => Ok(()),
        Some(_) => Err(config.refuse("normalization_layer_name", "but only rms_norm is supported")),
    }
}

/// The linear layers whose matrices are stacked in one tensor.
fn project<const N: usize>(net: &mut Wiring, name: &str, x: Value, widths: [usize; N]) -> Result<[Value; N]> {
    Ok(net.stack(name, widths, x.width())?.map(|matrix| net.matmul(x, matrix, None)))
}

/// The widths of a layer's queries and keys: as the config lists them, or else as its tensors have them.
fn attention_widths(config: &Config, net: &Wiring, name: &str, at: [usize; 2], head_dim: usize) -> Result<[usize; 2]> {
    let [layer, layers] = at;
    let shape = |part: &str| net.matrix_shape(&format!("{name}.{part}.weight"));
    let stored = shape("out_proj").zip(shape("qkv_proj"));
    let stored =
        stored.map(|([_, queries], [all, _])| (queries / head_dim, all.saturating_sub(queries) / 2 / head_dim));
    let listed = config.sizes("num_query_heads", layers)?.zip(config.sizes("num_kv_heads", layers)?);
    match listed.map(|(heads, kv_heads)| (heads[layer], kv_heads[layer])).or(stored) {
        Some((heads @ 1.., kv_heads)) if heads.is_multiple_of(kv_heads) => Ok([heads * head_dim, kv_heads * head_dim]),
        _ => {
            Err(config.refuse("num_kv_heads", format!("but layer {layer} needs one that divides its num_query_heads")))
        }
    }
}

/// The MLP's width where no tensor gives it: the nearest multiple of the divisor, unless that loses over a tenth.
fn planned_intermediate(config: &Config, [layer, layers]: [usize; 2], hidden: usize) -> Result<usize> {
    let multipliers = config.numbers("ffn_multipliers", layers)?;
    let multipliers = multipliers.ok_or_else(|| config.refuse("ffn_multipliers", "but the MLP's width needs it"))?;
    let (wanted, divisor) = (multipliers[layer] * hidden as f64, config.size("ffn_dim_divisor", 256)? as f64);
    let nearest = (wanted / divisor).round().max(1.0) * divisor;
    Ok(if nearest < 0.9 * wanted { nearest + divisor } else { nearest } as usize)
}
