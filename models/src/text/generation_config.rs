//! What a checkpoint's `config.json` and `generation_config.json` say about generating.

use std::path::Path;

use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::files::read_optional_json;

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const MODEL_SETTINGS: [&str; 2] = [CONFIG_FILE, "generation_config.json"];

/// Settings that a request can make too, each with the value that does nothing. brood's defaults are its own.
const DEFAULTS: [(&str, f64); 6] = [
    ("temperature", 1.0),
    ("top_k", 50.0),
    ("top_p", 1.0),
    ("min_p", 0.0),
    ("repetition_penalty", 1.0),
    ("min_new_tokens", 0.0),
];

/// Settings that change what `transformers` generates and that brood lacks, each with the value that does nothing.
const NOT_FOLLOWED: [(&str, f64); 18] = [
    ("dola_layers", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("exponential_decay_length_penalty", 0.0),
    ("forced_bos_token_id", -1.0),
    ("forced_eos_token_id", -1.0),
    ("guidance_scale", 1.0),
    ("min_length", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("sequence_bias", 0.0),
    ("stop_strings", 0.0),
    ("token_healing", 0.0),
    ("typical_p", 1.0),
    ("watermarking_config", 0.0),
];

#[derive(Default)]
pub(crate) struct GenerationConfig {
    /// Every BOS id that the files name.
    pub(super) bos_ids: Vec<u32>,
    /// Every token with which the model ends a text.
    pub(crate) eos_ids: Vec<u32>,
    /// Tokens that are never generated, in order.
    pub(crate) suppressed_ids: Vec<u32>,
    /// Tokens that are never generated first.
    pub(crate) suppressed_first_ids: Vec<u32>,
}

impl GenerationConfig {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut config = Self::default();
        let mut files = Vec::new();
        for path in MODEL_SETTINGS.map(|name| folder.join(name)) {
            let file = read_optional_json(&path)?;
            for settings in [&file, &file["text_config"]] {
                config.bos_ids.extend(read_ids(&path, settings, "bos_token_id")?);
                config.eos_ids.extend(read_ids(&path, settings, "eos_token_id")?);
            }
            files.push((path, file));
        }
        // The other settings count in `config.json` only where there is no `generation_config.json`.
        if let Some((path, settings)) = files.iter().rfind(|(_, file)| !file.is_null()) {
            config.read_suppressed(path, settings)?;
            report_unused(path, settings);
        }
        Ok(config)
    }

    fn read_suppressed(&mut self, path: &Path, settings: &Value) -> Result<()> {
        self.suppressed_ids = read_ids(path, settings, "suppress_tokens")?;
        self.suppressed_first_ids = read_ids(path, settings, "begin_suppress_tokens")?;
        let words = settings["bad_words_ids"].as_array().into_iter().flatten().filter_map(ids);
        let (single, longer): (Vec<_>, Vec<_>) = words.partition(|word| word.len() <= 1);
        self.suppressed_ids.extend(single.into_iter().flatten().filter(|id| !self.eos_ids.contains(id)));
        self.suppressed_ids.sort_unstable();
        if !longer.is_empty() {
            tracing::warn!("{}: brood follows bad_words_ids only for words of one token", path.display());
        }
        Ok(())
    }
}

fn report_unused(path: &Path, settings: &Value) {
    let listed = |table: &[(&str, f64)]| {
        let is_set = |&&(key, neutral): &&(&str, f64)| {
            let value = &settings[key];
            ![json!(null), json!(false), json!([]), json!({})].contains(value) && value.as_f64() != Some(neutral)
        };
        let set = table.iter().filter(is_set).map(|(key, _)| format!("{key} {:.40}", settings[key].to_string()));
        Some(set.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
    };
    if let Some(list) = listed(&DEFAULTS) {
        tracing::info!("{} suggests {list}, which brood uses only if you ask for them", path.display());
    }
    if let Some(list) = listed(&NOT_FOLLOWED) {
        tracing::warn!("{} sets {list}, which brood does not follow, unlike transformers", path.display());
    }
}

fn read_ids(path: &Path, settings: &Value, key: &str) -> Result<Vec<u32>> {
    ids(&settings[key]).ok_or_else(|| Error::file(path, format!("{key} must be an id or a list of ids")))
}

/// Some checkpoints write -1 for none.
fn ids(value: &Value) -> Option<Vec<u32>> {
    match value {
        Value::Null => Some(Vec::new()),
        Value::Array(values) => values.iter().map(ids).collect::<Option<Vec<_>>>().map(|ids| ids.concat()),
        _ => {
            let id = value.as_f64().filter(|id| id.fract() == 0.0)?;
            Some(u32::try_from(id as i64).into_iter().collect())
        }
    }
}
