//! A tiny random Llama, with a tokenizer of either usual kind. Each test binary includes this with `#[path]`, and uses
//! a part.
#![allow(dead_code)]

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

/// Larger than either tokenizer's, as real models' often are.
pub const VOCABULARY: usize = 272;
pub const CONTEXT: usize = 256;
/// In both tokenizers a byte's id is the byte, and these follow.
pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
pub const TURN: u32 = 258;
/// An added token that is not special.
pub const THINK: u32 = 259;
/// The one merge: a space and an `a`.
pub const SPACE_A: u32 = 260;

const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role[0].upper() + m.content.strip() }}<|turn|>\
    {% endfor %}{% if add_generation_prompt %}A{% endif %}";
const ADDED: [&str; 4] = ["<s>", "</s>", "<|turn|>", "<thé>"];

fn tokenizer(pieces: impl Iterator<Item = String>, space: &str) -> Value {
    let pieces = pieces.chain(ADDED.map(String::from)).chain([format!("{space}a")]);
    let vocabulary: Map<_, _> = pieces.zip(0..).map(|(piece, id)| (piece, json!(id))).collect();
    let added = |id: u32| {
        json!({ "id": id, "content": ADDED[(id - BOS) as usize], "special": id != THINK,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    };
    json!({
        "version": "1.0",
        "added_tokens": ([BOS, EOS, TURN, THINK].map(added)),
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [[space, "a"]], "byte_fallback": true },
    })
}

/// As in GPT-2 and Qwen. It adds no BOS, and was saved with truncation on.
pub fn byte_level() -> Value {
    let printable = |&byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..);
    let code =
        |byte| if printable(&byte) { byte } else { 256 + (0..byte).filter(|byte| !printable(byte)).count() as u32 };
    let mut tokenizer = tokenizer((0..256).map(|byte| char::from_u32(code(byte)).unwrap().into()), "Ġ");
    let step = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    (tokenizer["pre_tokenizer"], tokenizer["decoder"]) = (step.clone(), step);
    tokenizer["truncation"] = json!({ "max_length": 2, "strategy": "LongestFirst", "stride": 0 });
    tokenizer
}

/// As in Llama 2 and Mistral. It adds BOS, and a space before the text.
pub fn sentence_piece() -> Value {
    let piece = |byte: u8| match byte {
        b' ' => "▁".into(),
        b'a' => "a".into(),
        _ => format!("<0x{byte:02X}>"),
    };
    let mut tokenizer = tokenizer((0..=255).map(piece), "▁");
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    tokenizer["pre_tokenizer"] =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing",
        "single": [{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, text],
        "pair": [text, { "Sequence": { "id": "B", "type_id": 1 } }],
        "special_tokens": { "<s>": { "id": "<s>", "ids": [BOS], "tokens": ["<s>"] } },
    });
    tokenizer["decoder"] = json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
    ] });
    tokenizer
}

pub fn config() -> Value {
    json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "hidden_act": "silu",
        "max_position_embeddings": CONTEXT, "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "tie_word_embeddings": false,
    })
}

/// Each tensor's name and shape.
pub fn tensors() -> Vec<(String, Vec<usize>)> {
    let attention = ["q", "k", "v", "o"].map(|name| (format!("self_attn.{name}_proj"), vec![32, 32]));
    let mlp = [("gate", [64, 32]), ("up", [64, 32]), ("down", [32, 64])];
    let mlp = mlp.map(|(name, shape)| (format!("mlp.{name}_proj"), shape.to_vec()));
    let norms = ["input", "post_attention"].map(|name| (format!("{name}_layernorm"), vec![32]));
    let layer =
        attention.into_iter().chain(mlp).chain(norms).map(|(name, shape)| (format!("model.layers.0.{name}"), shape));
    let ends = ["model.embed_tokens", "lm_head"].map(|name| (name.to_owned(), vec![VOCABULARY, 32]));
    let all = layer.chain(ends).chain([("model.norm".to_owned(), vec![32])]);
    all.map(|(name, shape)| (format!("{name}.weight"), shape)).collect()
}

/// A safetensors file in `f32`. A tensor's values depend only on its name.
pub fn weights(tensors: &[(String, Vec<usize>)]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, shape) in tensors {
        let (start, mut state) =
            (data.len(), name.bytes().fold(1u64, |hash, byte| hash.wrapping_mul(31) ^ u64::from(byte)));
        for _ in 0..shape.iter().product() {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let value = if shape.len() == 1 { 1.0 } else { (state >> 40) as f32 / (1 << 24) as f32 - 0.5 };
            data.extend(value.to_le_bytes());
        }
        header.insert(name.clone(), json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, data.len()] }));
    }
    let header = format!("{:4096}", Value::Object(header).to_string());
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

/// The checkpoint's files, by name.
pub fn files(tokenizer: &Value) -> Vec<(&'static str, Vec<u8>)> {
    let settings = json!({ "bos_token": "<s>", "eos_token": { "content": "</s>" }, "chat_template": TEMPLATE });
    let json = [("config.json", &config()), ("tokenizer.json", tokenizer), ("tokenizer_config.json", &settings)];
    let json = json.into_iter().map(|(name, value)| (name, value.to_string().into()));
    json.chain([("model.safetensors", weights(&tensors()))]).collect()
}

pub fn write(folder: &Path, tokenizer: &Value) {
    fs::create_dir_all(folder).unwrap();
    files(tokenizer).into_iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
}
