//! The tokenizer classes of `transformers`.
//!
//! A class such as `LlamaTokenizer` takes only the vocabulary, the merges and the post-processor from `tokenizer.json`.
//! The other steps and the default special tokens are its own.

use serde_json::{Value, json};

use super::settings::TokenizerSettings;

const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// As Qwen2's, but combining marks belong to their word.
const QWEN3_5_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Llama,
    Gemma,
    Gpt2,
    Qwen2,
    Qwen3_5,
}

/// What a class puts in place of the parts of `tokenizer.json` that have these names.
pub(super) struct Steps {
    pub(super) normalizer: Value,
    pub(super) pre_tokenizer: Value,
    pub(super) decoder: Value,
    /// Settings of the BPE model.
    pub(super) model: Value,
}

impl Class {
    /// The class that `AutoTokenizer` picks for a model with this `config.json`. None takes the file as it is. The
    /// error is the name of a class that brood lacks.
    pub(super) fn choose<'a>(settings: &'a TokenizerSettings, model: &'a Value) -> Result<Option<Self>, &'a str> {
        let named = settings.config["tokenizer_class"].as_str().or(model["tokenizer_class"].as_str());
        let model_type = model["model_type"].as_str().unwrap_or_default().trim_end_matches("_text");
        Ok(match (model_type, named.map(|name| name.trim_end_matches("Fast"))) {
            ("mistral" | "ministral", _) => None,
            ("qwen2", _) | ("qwen3", None) | (_, Some("Qwen2Tokenizer")) => Some(Self::Qwen2),
            ("qwen3_5", None) | (_, Some("Qwen3_5Tokenizer")) => Some(Self::Qwen3_5),
            ("gemma3", None) | (_, Some("GemmaTokenizer")) => Some(Self::Gemma),
            (_, Some("LlamaTokenizer")) => Some(Self::Llama),
            (_, Some("GPT2Tokenizer")) => Some(Self::Gpt2),
            (_, None | Some("PreTrainedTokenizer" | "TokenizersBackend" | "PythonBackend")) => None,
            (_, Some(other)) => return Err(other),
        })
    }

    /// Whether each character of a token stands for a byte.
    pub(super) fn is_byte_level(self) -> bool {
        matches!(self, Self::Gpt2 | Self::Qwen2 | Self::Qwen3_5)
    }

    pub(super) fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Gemma => &[
                ("bos_token", "<bos>"),
                ("eos_token", "<eos>"),
                ("unk_token", "<unk>"),
                ("pad_token", "<pad>"),
                ("mask_token", "<mask>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
        }
    }

    pub(super) fn steps(self, settings: &TokenizerSettings, unk_token: Option<&str>) -> Steps {
        let is_sentence_piece = !self.is_byte_level();
        let model = json!({
            "type": "BPE",
            "unk_token": if self == Self::Gemma { unk_token } else { None },
            "fuse_unk": is_sentence_piece,
            "byte_fallback": is_sentence_piece,
            "ignore_merges": false,
            "dropout": null,
            "continuing_subword_prefix": null,
            "end_of_word_suffix": null,
        });
        let byte_level = |use_regex: bool| {
            let add_prefix_space = settings.flag("add_prefix_space");
            json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
        };
        let (normalizer, pre_tokenizer) = match self {
            Self::Llama => (Value::Null, metaspace(settings)),
            Self::Gemma => (replace(" ", "▁"), Value::Null),
            Self::Gpt2 => (Value::Null, byte_level(true)),
            Self::Qwen2 | Self::Qwen3_5 => {
                let words = if self == Self::Qwen2 { QWEN2_WORDS } else { QWEN3_5_WORDS };
                let split =
                    json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false});
                (json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": [split, byte_level(false)]}))
            }
        };
        let decoder = if is_sentence_piece {
            let mut steps = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
            if self == Self::Llama && settings.config["add_prefix_space"] != false {
                steps.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            }
            json!({"type": "Sequence", "decoders": steps})
        } else {
            byte_level(true)
        };
        Steps { normalizer, pre_tokenizer, decoder, model }
    }
}

fn replace(text: &str, replacement: &str) -> Value {
    json!({"type": "Replace", "pattern": {"String": text}, "content": replacement})
}

/// A `legacy` tokenizer adds a space after every special token, and the others only before the text.
fn metaspace(settings: &TokenizerSettings) -> Value {
    let scheme = match (settings.config["add_prefix_space"].as_bool(), settings.flag("legacy")) {
        (Some(false), _) => "never",
        (_, true) => "always",
        (_, false) => "first",
    };
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false})
}
