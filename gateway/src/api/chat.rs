//! Reads a request's messages, and how its chat template is to lay them out.

use brood_proto::wire::{Chat, ChatMessage, Prompt, REASONING_EFFORTS, prompt};
use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::ApiError;

const ROLES: &str = "system, developer, user, assistant, tool or function";

pub(super) fn read(fields: &mut Fields) -> Result<Prompt, ApiError> {
    let given: Vec<Value> = fields.required("messages", "a list of messages")?;
    let read_message = |(index, value)| message(Fields::of(value, &format!("messages[{index}]"))?);
    let messages = given.into_iter().enumerate().map(read_message).collect::<Result<_, _>>()?;
    let kwargs: Option<Map<String, Value>> = fields.optional("chat_template_kwargs", "a JSON object")?;
    let reasoning_effort: Option<String> = fields.optional("reasoning_effort", "a string")?;
    if reasoning_effort.as_deref().is_some_and(|effort| !REASONING_EFFORTS.contains(&effort)) {
        return Err(fields.wrong("reasoning_effort", format!("must be one of {}", REASONING_EFFORTS.join(", "))));
    }
    let chat = Chat {
        messages,
        template_kwargs: json_text(kwargs.unwrap_or_default()),
        reasoning_effort,
        add_generation_prompt: fields.optional("add_generation_prompt", "true or false")?,
        continue_final_message: fields.flag("continue_final_message")?,
    };
    Ok(prompt::Kind::Chat(chat).into())
}

fn json_text(object: Map<String, Value>) -> String {
    if object.is_empty() { String::new() } else { Value::Object(object).to_string() }
}

fn message(mut fields: Fields) -> Result<ChatMessage, ApiError> {
    let role = match &*fields.required::<String>("role", ROLES)? {
        "developer" => "system".to_owned(),
        role @ ("system" | "user" | "assistant" | "tool" | "function") => role.to_owned(),
        _ => return Err(fields.wrong("role", format!("must be {ROLES}"))),
    };
    for name in ["audio", "images"] {
        if fields.take(name).is_some_and(|media| media != json!([])) {
            return Err(fields.wrong(name, "is not supported: only text is"));
        }
    }
    let path = fields.path("content");
    let read_part = |(index, part)| text_of(Fields::of(part, &format!("{path}[{index}]"))?);
    let content = match fields.take("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.into_iter().enumerate().map(read_part).collect::<Result<_, _>>()?,
        // An assistant that called a tool, refused or only thought has no content.
        None if role == "assistant" => fields.optional("refusal", "a string")?.unwrap_or_default(),
        _ => return Err(ApiError::invalid_parameter(&path, "must be a string or a list of parts")),
    };
    Ok(ChatMessage { role, content, extra: json_text(for_templates(fields.into_rest())) })
}

fn text_of(mut part: Fields) -> Result<String, ApiError> {
    match &*part.required::<String>("type", "\"text\"")? {
        "text" | "input_text" | "output_text" => part.required("text", "a string"),
        "refusal" => part.required("refusal", "a string"),
        other => Err(part.wrong("type", format!("is {other:.40}, but only text is supported"))),
    }
}

/// A message's other fields, in the form that templates expect: no empty list of calls, the reasoning under both of its
/// names, and a call's arguments as an object and not as its text.
fn for_templates(mut extra: Map<String, Value>) -> Map<String, Value> {
    extra.retain(|_, value| *value != json!([]));
    if let Some(reasoning) = extra.get("reasoning").or(extra.get("reasoning_content")).cloned() {
        for name in ["reasoning", "reasoning_content"] {
            extra.entry(name).or_insert(reasoning.clone());
        }
    }
    let calls = extra.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        let text = arguments.as_str().map(|text| if text.is_empty() { "{}" } else { text });
        if let Some(parsed) = text.and_then(|text| serde_json::from_str(text).ok()) {
            *arguments = Value::Object(parsed);
        }
    }
    extra
}
