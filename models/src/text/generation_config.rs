//! What a checkpoint's `config.json` and `generation_config.json` say about generating.

use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::files::read_optional_json;

pub(crate) const CONFIG_FILE: &str = "config.json";
pub(crate) const MODEL_SETTINGS: [&str; 2] = [CONFIG_FILE, "generation_config.json"];

#[derive(Default)]
pub(super) struct GenerationConfig {
    /// Every BOS id that the files name.
    pub(super) bos_ids: Vec<u32>,
    /// Every EOS id.
    pub(super) eos_ids: Vec<u32>,
}

impl GenerationConfig {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut config = Self::default();
        for path in MODEL_SETTINGS.map(|name| folder.join(name)) {
            let file = read_optional_json(&path)?;
            for settings in [&file, &file["text_config"]] {
                config.bos_ids.extend(read_ids(&path, settings, "bos_token_id")?);
                config.eos_ids.extend(read_ids(&path, settings, "eos_token_id")?);
            }
        }
        Ok(config)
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
