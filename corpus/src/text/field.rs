//! The document in a record, and advice that works where it is not found.

use super::Sources;
use crate::error::Result;
use crate::records::parquet::ColumnReader;
use crate::records::{Body, Fields, Json, Kind, Record, list_names};

/// Where data sets usually keep their text.
const USUAL_FIELDS: [&str; 5] = ["text", "content", "body", "document", "code"];
/// And their chats.
const CHAT_FIELDS: [&str; 4] = ["messages", "conversations", "conversation", "chat"];
const CHAT_ADVICE: &str = "a corpus is plain text, so join each chat into a \"text\" field first";

/// The record's text, unless that is null.
pub(super) fn text_of(record: &Record, sources: &Sources) -> Result<Option<String>> {
    let name = sources.field();
    let fields = match &record.body {
        Body::Fields(fields) => fields,
        Body::Bare(value) if sources.text_field.is_none() && matches!(value.kind(), Kind::String | Kind::Null) => {
            return Ok(value.text());
        }
        Body::Bare(value) => {
            let advice = if value.kind() == Kind::String { "; leave out --text-field" } else { "" };
            return Err(record.place.error(format!("found {value}, not an object with a {name:?} field{advice}")));
        }
    };
    let nested;
    let value = match fields.get(name) {
        Some(value) => value,
        None => {
            nested = nested_field(fields, name);
            let missing =
                || format!("no {name:?} field (found {}); {}", list_names(fields.keys()), advice(fields, name));
            nested.as_ref().ok_or_else(|| record.place.error(missing()))?
        }
    };
    match value.kind() {
        Kind::String | Kind::Null => Ok(value.text()),
        _ => Err(record.place.error(format!("{name:?} holds {value}, not a string; {}", advice(fields, name)))),
    }
}

pub(super) fn is_among(fields: &Fields, name: &str) -> bool {
    fields.contains_key(name) || nested_field(fields, name).is_some()
}

/// The value at a dotted name such as `meta.body`.
fn nested_field(fields: &Fields, name: &str) -> Option<Json> {
    let mut steps = name.split('.');
    let mut value = fields.get(steps.next()?)?.clone();
    for step in steps {
        if value.kind() != Kind::Null {
            value = value.fields()?.swap_remove(step)?;
        }
    }
    Some(value)
}

fn advice(fields: &Fields, wanted: &str) -> String {
    let strings: Vec<_> =
        fields.iter().filter(|(_, value)| value.kind() == Kind::String).map(|(name, _)| name).collect();
    if let Some(name) = usual_field(&strings, wanted) {
        return pass(name);
    }
    let is_chat = |value: &Json| value.first_item().is_some_and(|first| first.is_message());
    if let Some((name, _)) = fields.iter().find(|(name, value)| is_chat(value) && is_plain_word(name)) {
        return format!(r#"{CHAT_ADVICE}: jq -c '{{text: (.{name} | map(.content) | join("\n"))}}'"#);
    }
    choose_among(&strings)
}

/// The index of the column of strings that is named `wanted`.
pub(super) fn parquet_column(reader: &ColumnReader, wanted: &str) -> std::result::Result<usize, String> {
    let columns = reader.string_columns();
    if let Some((_, index)) = columns.iter().find(|(name, _)| name == wanted) {
        return Ok(*index);
    }
    let names = reader.names();
    let strings: Vec<_> = columns.iter().map(|(name, _)| name).collect();
    let has_chats = names.iter().any(|name| CHAT_FIELDS.contains(&name.as_str()) && !strings.contains(&name));
    let advice = match usual_field(&strings, wanted) {
        Some(name) => pass(name),
        None if has_chats => CHAT_ADVICE.to_owned(),
        None => choose_among(&strings),
    };
    let kind = if names.iter().any(|name| name == wanted) { "column of strings" } else { "column" };
    Err(format!("no {wanted:?} {kind} (found {}); {advice}", list_names(&names)))
}

fn usual_field<'a>(strings: &[&'a String], wanted: &str) -> Option<&'a String> {
    let is_usual = |name: &str| USUAL_FIELDS.iter().chain([&wanted]).any(|usual| name.eq_ignore_ascii_case(usual));
    strings.iter().find(|name| is_usual(name)).copied()
}

fn choose_among(strings: &[&String]) -> String {
    match strings {
        [] => "none holds a string, so put each document into a \"text\" field first".to_owned(),
        [only] => pass(only),
        _ => format!("pass --text-field with one of {}", list_names(strings)),
    }
}

/// Advice is pasted into a shell, so an odd name stays out of it.
fn pass(name: &str) -> String {
    if is_plain_word(&name.replace(['.', '-'], "_")) {
        format!("pass --text-field {name}")
    } else {
        format!("pass --text-field with the name {}", list_names([name]))
    }
}

fn is_plain_word(name: &str) -> bool {
    name.starts_with(char::is_alphabetic) && name.len() < 64 && name.chars().all(|c| c.is_alphanumeric() || c == '_')
}
