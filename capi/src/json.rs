//! Settings and prompts come as JSON, so that a new setting changes no struct that callers have compiled in.

use brood_models::{Error, Options, Prompt, Result, Sampling};
use serde_json::{Map, Value, from_value};

/// The default of a settings struct, with the fields that a JSON object names set. An unknown name is refused.
macro_rules! settings {
    ($name:ident: $kind:ty { $($field:ident),* }) => {
        pub(crate) fn $name(json: Option<&str>) -> Result<$kind> {
            let wrong = |cause: String| Error::Input(format!("{}: {cause}", stringify!($name)));
            let given: Map<String, Value> = serde_json::from_str(json.unwrap_or("{}")).map_err(|cause| wrong(cause.to_string()))?;
            let mut settings = <$kind>::default();
            for (key, value) in given {
                match &*key {
                    $(stringify!($field) => {
                        settings.$field = from_value(value).map_err(|cause| wrong(format!("{key}: {cause}")))?;
                    })*
                    _ => return Err(wrong(format!("unknown key {key:?}; use {}", [$(stringify!($field)),*].join(", ")))),
                }
            }
            Ok(settings)
        }
    };
}

settings!(options: Options { device, threads, cache_dir, dtype, tokenizer, context, sinks, slots, kv_cache_bytes });
settings!(sampling: Sampling { max_tokens, temperature, top_k, top_p, seed, stop, stop_ids, ignore_eos });

pub(crate) fn prompt(json: &str) -> Result<Prompt> {
    let prompt = serde_json::from_str(json).and_then(|value: Value| match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        _ if value[0].is_object() => from_value(value).map(Prompt::Chat),
        _ => from_value(value).map(Prompt::Ids),
    });
    prompt.map_err(|cause| Error::Input(format!("a prompt is a JSON string, or an array of ids or messages: {cause}")))
}
