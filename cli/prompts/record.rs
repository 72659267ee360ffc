//! The prompt in one JSON value.

use brood_models::{Message, Prompt};
use serde_json::{Map, Value};

const FIELDS: [&str; 7] = ["prompt", "text", "prompt_ids", "input_ids", "ids", "messages", "chat"];
const SAMPLING_FIELDS: [&str; 6] = ["max_tokens", "temperature", "top_k", "top_p", "seed", "stop"];
/// How many of an object's fields a message names.
const FIELDS_NAMED: usize = 12;

/// A string is text, an array is ids or messages, and an object has one of those in a field.
pub(super) fn prompt(value: Value, field: Option<&str>) -> Result<Prompt, String> {
    let Value::Object(object) = value else { return bare(value) };
    match chosen(object, field)? {
        (name, Value::String(text)) if name.eq_ignore_ascii_case("chat") => {
            Ok(Prompt::Chat(vec![Message::new("user", text)]))
        }
        (name, Value::String(_)) if name.to_lowercase().ends_with("ids") || name.eq_ignore_ascii_case("messages") => {
            Err(format!("{name:?} must be an array, not a string"))
        }
        (name, value) => bare(value).map_err(|cause| format!("in {name:?}, {cause}")),
    }
}

/// Whether an array lists prompts, and is not itself one of ids or of messages.
pub(super) fn are_prompts(items: &[Value]) -> bool {
    items.first().is_none_or(|first| !first.is_number() && (first.get("role").and(first.get("content"))).is_none())
}

/// A field that looks as if it set how this prompt is sampled.
pub(super) fn sampling_field(value: &Value) -> Option<&'static str> {
    SAMPLING_FIELDS.into_iter().find(|&name| value.get(name).is_some())
}

fn chosen(object: Map<String, Value>, field: Option<&str>) -> Result<(String, Value), String> {
    let is_usual = |name: &str| FIELDS.iter().any(|usual| name.trim().eq_ignore_ascii_case(usual));
    let is_wanted = |name: &str| field.map_or_else(|| is_usual(name), |field| name == field);
    let (mut wanted, others): (Vec<_>, Vec<_>) = object.into_iter().partition(|(name, _)| is_wanted(name));
    let names = |fields: &[(String, Value)]| {
        let names: Vec<_> = fields.iter().take(FIELDS_NAMED).map(|(name, _)| format!("{name:?}")).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    };
    // A table that was exported as JSON has null in the columns that a row does not use.
    if wanted.iter().any(|(_, value)| !value.is_null()) {
        wanted.retain(|(_, value)| !value.is_null());
    }
    match wanted.len() {
        0 => Err(format!(
            "no {:?} field (found {}); pass --prompt-field NAME",
            field.unwrap_or("prompt"),
            names(&others)
        )),
        1 => Ok(wanted.remove(0)),
        _ => Err(format!("{} could each be the prompt; pass --prompt-field with one", names(&wanted))),
    }
}

fn bare(value: Value) -> Result<Prompt, String> {
    match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        Value::Array(items) if items.first().is_some_and(Value::is_object) => {
            items.into_iter().map(message).collect::<Result<_, _>>().map(Prompt::Chat)
        }
        Value::Array(items) => items.iter().map(id).collect::<Result<_, _>>().map(Prompt::Ids),
        other => {
            Err(format!("found {:.40}, but a prompt is a string, or an array of ids or messages", other.to_string()))
        }
    }
}

/// Tables often write the whole number 7 as 7.0.
fn id(value: &Value) -> Result<u32, String> {
    let id = value.as_f64().filter(|&number| f64::from(number as u32) == number);
    id.map(|id| id as u32).ok_or_else(|| format!("{:.40} is not a token id", value.to_string()))
}

fn message(mut value: Value) -> Result<Message, String> {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| !field.is_null());
    }
    serde_json::from_value(value).map_err(|cause| format!("a message has a role and a string of content: {cause}"))
}
