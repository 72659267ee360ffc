//! The prompt in one record.

use brood_corpus::records::{Body, Fields, Json, Kind, list_names};
use brood_models::internal::JsonObject;
use brood_models::{Message, Prompt};
use serde::Deserialize;
use serde_json::{Map, Value};

pub(super) const FIELDS: [&str; 7] = ["prompt", "text", "prompt_ids", "input_ids", "ids", "messages", "chat"];
const SAMPLING_FIELDS: [&str; 6] = ["max_tokens", "temperature", "top_k", "top_p", "seed", "stop"];

/// A string is text, an array is ids or messages, and an object has one of those in a field. It also returns the length
/// of the JSON that the prompt was made from.
pub(super) fn prompt(body: &Body, field: Option<&str>) -> Result<(Prompt, usize), String> {
    let fields = match body {
        Body::Bare(value) => return Ok((bare(value)?, value.as_json().len())),
        Body::Fields(fields) => fields,
    };
    let (name, value) = chosen(fields, field)?;
    let prompt = match bare(value).map_err(|cause| format!("in {name:?}, {cause}"))? {
        Prompt::Text(text) if name.eq_ignore_ascii_case("chat") => Prompt::Chat(vec![Message::new("user", text)]),
        Prompt::Text(_) if name.to_lowercase().ends_with("ids") || name.eq_ignore_ascii_case("messages") => {
            return Err(format!("{name:?} must be an array, not a string"));
        }
        prompt => prompt,
    };
    let is_system = |(other, value): &(&String, &Json)| *other != name && is_named(other, "system") && !is_blank(value);
    match fields.iter().find(is_system) {
        Some((_, system)) => Ok((with_system(prompt, system)?, value.as_json().len() + system.as_json().len())),
        None => Ok((prompt, value.as_json().len())),
    }
}

/// A field that looks as if it set how this prompt is sampled.
pub(super) fn sampling_field(fields: &Fields) -> Option<&'static str> {
    SAMPLING_FIELDS.into_iter().find(|&name| fields.contains_key(name))
}

fn is_named(name: &str, usual: &str) -> bool {
    name.trim().eq_ignore_ascii_case(usual)
}

/// A table has null, or an empty cell, in the columns that a row does not use.
fn is_blank(value: &Json) -> bool {
    matches!(value.as_json(), "null" | "\"\"")
}

fn chosen<'a>(fields: &'a Fields, field: Option<&str>) -> Result<(&'a String, &'a Json), String> {
    let is_wanted = |name: &str| match field {
        Some(field) => name == field,
        None => FIELDS.iter().any(|usual| is_named(name, usual)),
    };
    let mut wanted: Vec<_> = fields.iter().filter(|(name, _)| is_wanted(name)).collect();
    if wanted.iter().any(|(_, value)| !is_blank(value)) {
        wanted.retain(|(_, value)| !is_blank(value));
    } else if wanted.iter().any(|(_, value)| value.kind() != Kind::Null) {
        wanted.retain(|(_, value)| value.kind() != Kind::Null);
    }
    match wanted[..] {
        [only] => Ok(only),
        [] => {
            let found = list_names(fields.keys());
            Err(format!("no {:?} field (found {found}); pass --prompt-field NAME", field.unwrap_or("prompt")))
        }
        _ => {
            let names = list_names(wanted.iter().map(|(name, _)| name));
            Err(format!("{names} could each be the prompt; pass --prompt-field with one"))
        }
    }
}

/// A system message makes a text the user's message of a chat.
fn with_system(prompt: Prompt, system: &Json) -> Result<Prompt, String> {
    let text = system.text().ok_or_else(|| format!("\"system\" holds {system}, not a string"))?;
    let system = Message::new("system", text);
    let mut chat = match prompt {
        Prompt::Text(text) => vec![Message::new("user", text)],
        Prompt::Chat(chat) => chat,
        _ => return Err("\"system\" cannot go with token ids; remove it, or give the prompt as text".into()),
    };
    match chat.first() {
        Some(first) if *first == system => {}
        Some(first) if first.role == "system" => {
            return Err("\"system\" differs from the chat's own system message; remove one".into());
        }
        _ => chat.insert(0, system),
    }
    Ok(Prompt::Chat(chat))
}

fn bare(value: &Json) -> Result<Prompt, String> {
    if let Some(text) = value.text() {
        return Ok(Prompt::Text(text));
    }
    if value.kind() != Kind::Array {
        return Err(format!("found {value}, but a prompt is a string, or an array of ids or messages"));
    }
    if value.first_item().is_some_and(|first| first.kind() == Kind::Object) {
        let messages = value.items().unwrap_or_default();
        return messages.iter().map(message).collect::<Result<_, _>>().map(Prompt::Chat);
    }
    let ids: Vec<TokenId> = serde_json::from_str(value.as_json()).map_err(without_position)?;
    let mut ids: Vec<u32> = ids.into_iter().map(|TokenId(id)| id).collect();
    ids.shrink_to_fit();
    Ok(Prompt::Ids(ids))
}

/// Tables often write the whole number 7 as 7.0.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct TokenId(u32);

impl TryFrom<Value> for TokenId {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_f64() {
            Some(number) if f64::from(number as u32) == number => Ok(Self(number as u32)),
            _ => Err(format!("{:.40} is not a token id", value.to_string())),
        }
    }
}

fn message(value: &Json) -> Result<Message, String> {
    let explain = |cause| format!("a message has a role and a string of content: {}", without_position(cause));
    let mut fields: Map<String, Value> = serde_json::from_str(value.canonical().as_json()).map_err(explain)?;
    fields.retain(|_, field| !field.is_null());
    if fields.contains_key("tool_calls") {
        fields.entry("content").or_insert("".into());
    }
    let (own, extra): (Map<_, _>, Map<_, _>) =
        fields.into_iter().partition(|(name, _)| name == "role" || name == "content");
    let mut message: Message = serde_json::from_value(own.into()).map_err(explain)?;
    message.extra = JsonObject::of(&extra).map_err(|error| error.to_string())?;
    Ok(message)
}

/// serde_json counts from the start of the value, which is not where the user's line starts.
fn without_position(error: serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message).to_owned()
}
