//! A prompt: text, or the messages of a chat.

use crate::records::{Fields, Json, Kind, list_names};

/// What a model is to answer.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// To be continued as it is, without a chat template.
    Text(String),
    /// At least one message, for the model's chat template.
    Chat(Vec<Message>),
}

/// One turn of a chat.
#[derive(Clone, Debug)]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// Its text. Where that came as a list of parts, they are joined.
    pub content: String,
    /// Its other fields that are not null, such as `name` or `tool_calls`.
    pub extra: Fields,
}

impl Prompt {
    /// The error completes the sentence "the prompt …".
    pub(super) fn parse(value: &Json) -> Result<Self, String> {
        if let Some(text) = value.text() {
            return if text.trim().is_empty() { Err("is empty".into()) } else { Ok(Self::Text(text)) };
        }
        let items = match value.first_item() {
            Some(first) if first.kind() == Kind::Object => value.items().unwrap_or_default(),
            Some(first) => return Err(format!("is an array that starts with {first}; {EXPECTED}")),
            None if value.kind() == Kind::Array => return Err("is empty".into()),
            None if value.kind() == Kind::Object => return Err(format!("is an object; {EXPECTED}. {FROM_PANDAS}")),
            None => return Err(format!("is {value}; {EXPECTED}")),
        };
        let mut messages = Vec::with_capacity(items.len());
        for (item, number) in items.iter().zip(1..) {
            messages.push(Message::parse(item).map_err(|cause| format!("has a bad message {number}: {cause}"))?);
        }
        Ok(Self::Chat(messages))
    }
}

const EXPECTED: &str = r#"it must be a string, or messages such as [{"role": "user", "content": "Hi"}]"#;
const FROM_PANDAS: &str = r#"From pandas, save with to_json(orient="records")"#;

impl Message {
    fn parse(value: &Json) -> Result<Self, String> {
        let mut extra = value.fields().ok_or_else(|| format!("found {value}, not an object"))?;
        // A table gives every message the fields that any has.
        extra.retain(|_, value| value.kind() != Kind::Null);
        let found = list_names(extra.keys());
        let lacks =
            |name: &str| format!("a message has a role and a string of content, but no {name:?} is among {found}");
        let role = extra.shift_remove("role").and_then(|role| role.text()).ok_or_else(|| lacks("role"))?;
        let content = match extra.shift_remove("content") {
            Some(content) => content_text(&content)?,
            None if extra.contains_key("tool_calls") => String::new(),
            None => return Err(lacks("content")),
        };
        Ok(Self { role, content, extra })
    }
}

/// A string, or parts such as `[{"type": "text", "text": "Hi"}]`.
fn content_text(content: &Json) -> Result<String, String> {
    if let Some(text) = content.text() {
        return Ok(text);
    }
    let parts = content.items().ok_or_else(|| format!("its content is {content}, not a string"))?;
    let text_of = |part: &Json| part.fields()?.get("text")?.text();
    let texts: Option<String> = parts.iter().map(text_of).collect();
    texts.ok_or_else(|| "its content has a part that is not text, such as an image, and only text can be read".into())
}
