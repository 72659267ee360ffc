//! The small files beside a checkpoint that name its special tokens.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;

use crate::error::{Error, Result};
use crate::files::{MAX_TOKENIZER_BYTES, is_present, read_optional_json, read_text};

pub(crate) const CONFIG_FILE: &str = "config.json";
/// What is read from a model's folder for its BOS and EOS ids.
pub(crate) const MODEL_SETTINGS: [&str; 2] = [CONFIG_FILE, "generation_config.json"];
/// What is read from a tokenizer's folder. Any of them may be absent.
pub(crate) const TOKENIZER_SETTINGS: [&str; 3] =
    ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// Every BOS id and every EOS id that the model's own files name.
pub(super) fn start_and_end_ids(folder: &Path) -> Result<(Vec<u32>, Vec<u32>)> {
    let (mut starts, mut ends) = (Vec::new(), Vec::new());
    for path in MODEL_SETTINGS.map(|name| folder.join(name)) {
        let file = read_optional_json(&path)?;
        for settings in [&file, &file["text_config"]] {
            for (key, all) in [("bos_token_id", &mut starts), ("eos_token_id", &mut ends)] {
                let wrong = || Error::file(&path, format!("{key} must be an id or a list of ids"));
                all.extend(ids(&settings[key]).ok_or_else(wrong)?);
            }
        }
    }
    Ok((starts, ends))
}

/// Some checkpoints write -1 for none.
fn ids(value: &Value) -> Option<Vec<u32>> {
    match value {
        Value::Null => Some(Vec::new()),
        Value::Array(values) => values.iter().map(ids).collect::<Option<Vec<_>>>().map(|ids| ids.concat()),
        _ => value.as_i64().map(|id| u32::try_from(id).into_iter().collect()),
    }
}

/// What lies beside a `tokenizer.json`.
pub(super) struct TokenizerSettings {
    /// Such as `eos_token`, with the token's text.
    pub(super) named: BTreeMap<String, String>,
    pub(super) chat_template: Option<String>,
    /// For the class `LlamaTokenizer`, which parts of a text get a space before them.
    pub(super) llama_spaces: Option<PrependScheme>,
}

impl TokenizerSettings {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let [config, map, template] = TOKENIZER_SETTINGS.map(|name| folder.join(name));
        let (config, map) = (read_optional_json(&config)?, read_optional_json(&map)?);
        let sources = [&map, &config["extra_special_tokens"], &config];
        let entries = sources.into_iter().filter_map(Value::as_object).flatten();
        let named = entries
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.to_owned())));
        let inline = match &config["chat_template"] {
            Value::Array(all) => all.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
            one => Some(one),
        };
        let chat_template = if is_present(&template) {
            Some(read_text(&template, MAX_TOKENIZER_BYTES)?)
        } else {
            inline.and_then(Value::as_str).map(String::from)
        };
        Ok(Self { named: named.collect(), chat_template, llama_spaces: llama_spaces(&config) })
    }
}

fn llama_spaces(config: &Value) -> Option<PrependScheme> {
    let scheme = match (config["add_prefix_space"].as_bool(), config["legacy"].as_bool()) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    };
    matches!(config["tokenizer_class"].as_str(), Some("LlamaTokenizer" | "LlamaTokenizerFast")).then_some(scheme)
}
