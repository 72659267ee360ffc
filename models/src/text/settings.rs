//! The small files beside a `tokenizer.json`, read with the precedence that `transformers` gives them.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use crate::error::{Error, Result};
use crate::files::{MAX_TOKENIZER_BYTES, is_present, read_optional_json, read_text};

pub(crate) const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
/// Read only where the [`TOKENIZER_CONFIG_FILE`] lists no added tokens.
pub(crate) const ADDED_TOKENS_FILE: &str = "added_tokens.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// What else is read from a tokenizer's folder. Any of them may be absent.
pub(crate) const TOKENIZER_SETTINGS: [&str; 2] = [SPECIAL_TOKENS_FILE, TEMPLATE_FILE];

/// The special tokens that every tokenizer may name, in the order in which new ones get their ids.
const STANDARD_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(super) struct TokenizerSettings {
    /// `tokenizer_config.json`, under `special_tokens_map.json` where that counts.
    pub(super) config: Value,
    /// By the ids that the files give them.
    pub(super) added_tokens: BTreeMap<u32, AddedToken>,
    /// Whether those are all. In the older layout the added tokens of `tokenizer.json` join them.
    pub(super) lists_all_added_tokens: bool,
    pub(super) chat_template: Option<String>,
}

impl TokenizerSettings {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(TOKENIZER_CONFIG_FILE);
        let mut config = read_object(&path)?;
        if let Some(older) = config.remove("additional_special_tokens") {
            config.entry("extra_special_tokens").or_insert(older);
        }
        if let Some(Value::Object(named)) = config.get("extra_special_tokens").cloned() {
            config.remove("extra_special_tokens");
            config.extend(named);
        }
        let chat_template = read_chat_template(folder, config.get("chat_template"))?;
        let Some(Value::Object(listed)) = config.remove("added_tokens_decoder") else {
            return Self::read_older_layout(folder, config, chat_template);
        };
        let mut added_tokens = BTreeMap::new();
        for (id, token) in &listed {
            let wrong = || Error::file(&path, format!("added_tokens_decoder has no id and content under {id:?}"));
            added_tokens.insert(id.parse().map_err(|_| wrong())?, added_token(token, false).ok_or_else(wrong)?);
        }
        Ok(Self { config: config.into(), added_tokens, lists_all_added_tokens: true, chat_template })
    }

    fn read_older_layout(folder: &Path, mut config: Map<String, Value>, chat_template: Option<String>) -> Result<Self> {
        for (name, value) in read_object(&folder.join(SPECIAL_TOKENS_FILE))? {
            match (name.as_str(), value, config.get_mut("extra_special_tokens")) {
                ("extra_special_tokens", Value::Array(more), Some(Value::Array(known))) => known.extend(more),
                ("extra_special_tokens", Value::Object(named), _) => config.extend(named),
                (_, value, _) => drop(config.insert(name, value)),
            }
        }
        let mut settings =
            Self { config: config.into(), added_tokens: BTreeMap::new(), lists_all_added_tokens: false, chat_template };
        let standard = STANDARD_NAMES.iter().filter_map(|name| added_token(&settings.config[name], true));
        let special: Vec<_> = standard.chain(listed_tokens(&settings.config["extra_special_tokens"])).collect();
        let path = folder.join(ADDED_TOKENS_FILE);
        for (content, id) in read_object(&path)? {
            let id = id.as_u64().and_then(|id| u32::try_from(id).ok());
            let id = id.ok_or_else(|| Error::file(&path, format!("the token {content:?} has no id")))?;
            let is_special = special.iter().any(|token| token.content == content);
            settings.added_tokens.insert(id, AddedToken::from(content, is_special));
        }
        Ok(settings)
    }

    pub(super) fn flag(&self, key: &str) -> bool {
        self.config[key] == true
    }

    /// `bos_token` and the like, and then the model's own, such as `image_token`. A null overrides a default.
    pub(super) fn named_tokens(&self, defaults: &[(&str, &str)]) -> Vec<(String, AddedToken)> {
        let keys = self.config.as_object().into_iter().flat_map(Map::keys).map(String::as_str);
        let own = keys.filter(|name| name.ends_with("_token") && !STANDARD_NAMES.contains(name));
        let token = |name: &str| match self.config.get(name) {
            Some(token) => added_token(token, true),
            None => defaults.iter().find(|(known, _)| *known == name).map(|(_, text)| AddedToken::from(*text, true)),
        };
        STANDARD_NAMES.into_iter().chain(own).filter_map(|name| Some((name.to_owned(), token(name)?))).collect()
    }

    /// The special tokens that have no name.
    pub(super) fn extra_special_tokens(&self) -> Vec<AddedToken> {
        let listed = self.config.get("extra_special_tokens").unwrap_or(&self.config["additional_special_tokens"]);
        listed_tokens(listed).collect()
    }
}

fn read_object(path: &Path) -> Result<Map<String, Value>> {
    match read_optional_json(path)? {
        Value::Object(object) => Ok(object),
        _ => Ok(Map::new()),
    }
}

/// The file wins. The settings may hold several templates by name, of which `default` counts.
fn read_chat_template(folder: &Path, inline: Option<&Value>) -> Result<Option<String>> {
    let path = folder.join(TEMPLATE_FILE);
    if is_present(&path) {
        return read_text(&path, MAX_TOKENIZER_BYTES).map(Some);
    }
    let template = match inline {
        Some(Value::Array(all)) => all.iter().find(|one| one["name"] == "default").map(|one| &one["template"]),
        Some(Value::Object(all)) => all.get("default"),
        one => one,
    };
    Ok(template.and_then(Value::as_str).map(String::from))
}

fn listed_tokens(list: &Value) -> impl Iterator<Item = AddedToken> {
    list.as_array().into_iter().flatten().filter_map(|token| added_token(token, true))
}

/// A token's text, or an object with its `content` and any of its flags.
pub(super) fn added_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str())?;
    let special = is_special || value["special"] == true;
    Some(AddedToken {
        content: content.into(),
        single_word: value["single_word"] == true,
        lstrip: value["lstrip"] == true,
        rstrip: value["rstrip"] == true,
        normalized: value["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}
