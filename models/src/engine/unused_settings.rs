//! What to make of a setting in `config.json` that the model's family does not read.
//!
//! `transformers` ignores every such setting, so ignoring it gives the same logits. A load is stopped only by the names
//! listed here, which say that the weights belong to another architecture than their `model_type`.

use serde_json::Value;

/// Settings with which other architectures change their arithmetic.
const FOREIGN: &[&str] = &[
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "embedding_multiplier",
    "final_logit_softcapping",
    "llama_4_scaling_beta",
    "logit_scale",
    "logits_scaling",
    "parallel_attn",
    "qk_layernorm",
    "residual_multiplier",
    "rope_interleave",
    "rope_interleaved",
    "rope_traditional",
    "rotary_pct",
    "scale_depth",
    "scale_emb",
    "use_alibi",
    "use_bidirectional_attention",
    "use_parallel_residual",
    "use_qk_norm",
];

/// Parts of the names of settings for training, generation, caching or bookkeeping.
const BOOKKEEPING: &[&str] = &[
    "_commit_hash",
    "_implementation",
    "_penalty",
    "_sliding_window_pattern",
    "architectures",
    "auto_map",
    "bad_words_ids",
    "beam",
    "cache",
    "chunk_size_feed_forward",
    "do_sample",
    "dropout",
    "dtype",
    "early_stopping",
    "flash_att",
    "gradient_checkpointing",
    "initializer_range",
    "is_decoder",
    "is_llama_config",
    "label",
    "logits_to_keep",
    "loss",
    "max_length",
    "max_window_layers",
    "min_length",
    "model_type",
    "mtp_",
    "name_or_path",
    "ngram_size",
    "num_return_sequences",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "pretraining_tp",
    "problem_type",
    "return_dict",
    "suppress_tokens",
    "temperature",
    "tf_legacy",
    "token_id",
    "token_index",
    "tokenizer_class",
    "top_k",
    "top_p",
    "torchscript",
    "transformers",
    "typical_p",
    "unsloth",
    "use_bfloat16",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Ignore,
    Warn,
    Refuse,
}

pub(super) fn judge(key: &str, value: &Value) -> Verdict {
    if FOREIGN.contains(&key) {
        let is_neutral = value.as_f64().is_some_and(|number| number == 0.0 || number == 1.0);
        return if is_neutral { Verdict::Warn } else { Verdict::Refuse };
    }
    if BOOKKEEPING.iter().any(|part| key.contains(part)) { Verdict::Ignore } else { Verdict::Warn }
}
