//! A JSON value, kept as its text.
//!
//! `serde_json::Value` would round integers past 64 bits, sort keys, and take 32 bytes for each token id of a prompt.

use std::fmt::{self, Display};

use indexmap::IndexMap;
use serde::de::{self, Deserializer, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::quote;

/// An object's fields, in their order. Of two with one name the last counts, as in Python.
pub type Fields = IndexMap<String, Json>;

/// One valid JSON value. It is serialised as it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Json(Box<RawValue>);

/// The types of JSON.
#[allow(missing_docs, reason = "these are JSON's own names")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

impl Json {
    pub(crate) fn null() -> Self {
        Self(RawValue::NULL.to_owned())
    }

    /// Only for values that JSON can hold: no map with other keys than strings.
    pub(crate) fn of(value: &(impl Serialize + ?Sized)) -> Self {
        Self(to_raw_value(value).expect("the value has a JSON form"))
    }

    pub(crate) fn parse(text: String) -> serde_json::Result<Self> {
        RawValue::from_string(text).map(Self)
    }

    /// The value as JSON.
    pub fn as_json(&self) -> &str {
        self.0.get()
    }

    /// Its type.
    pub fn kind(&self) -> Kind {
        match self.as_json().as_bytes() {
            [b'n', ..] => Kind::Null,
            [b't' | b'f', ..] => Kind::Bool,
            [b'"', ..] => Kind::String,
            [b'[', ..] => Kind::Array,
            [b'{', ..] => Kind::Object,
            _ => Kind::Number,
        }
    }

    /// A string's text. Half of a surrogate pair, which scraped text that was cut short often has, becomes U+FFFD.
    pub fn text(&self) -> Option<String> {
        if self.kind() == Kind::String { decode_string(self.as_json()) } else { None }
    }

    /// An array's items.
    pub fn items(&self) -> Option<Vec<Json>> {
        serde_json::from_str(self.as_json()).ok()
    }

    /// An array's first item, without the cost of the others.
    pub fn first_item(&self) -> Option<Json> {
        let items = self.as_json().strip_prefix('[')?;
        Json::deserialize(&mut serde_json::Deserializer::from_str(items)).ok()
    }

    /// An object's fields.
    pub fn fields(&self) -> Option<Fields> {
        serde_json::from_str(self.as_json()).ok()
    }

    /// Whether this is a message of a chat.
    pub fn is_message(&self) -> bool {
        self.fields().is_some_and(|fields| fields.contains_key("role") && fields.contains_key("content"))
    }

    /// The same value on one line, spelled the same way whichever program wrote it. Integers keep their digits.
    pub fn canonical(&self) -> Self {
        let mut rest = self.as_json();
        let mut canonical = String::with_capacity(rest.len());
        while let Some(first) = rest.bytes().next() {
            let len = match first {
                b'"' => string_len(rest),
                b'-' | b'0'..=b'9' => rest.bytes().take_while(|byte| b"0123456789+-.eE".contains(byte)).count(),
                _ => 1,
            };
            let (token, after) = rest.split_at(len);
            rest = after;
            if first == b'"' && token.contains('\\') {
                canonical.push_str(Self::of(&decode_string(token)).as_json());
            } else if let Some(float) = finite_float(token) {
                canonical.push_str(&format!("{float:?}"));
            } else if !first.is_ascii_whitespace() {
                canonical.push_str(token);
            }
        }
        Self::parse(canonical).expect("each token of valid JSON was replaced by one of its kind")
    }
}

/// What the value is, for a message: `the number 7`, `an array`.
impl Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Kind::Null | Kind::Bool => f.write_str(self.as_json()),
            Kind::Number => write!(f, "the number {:.40}", self.as_json()),
            Kind::String => write!(f, "the string {}", quote(&self.text().unwrap_or_default())),
            Kind::Array => f.write_str("an array"),
            Kind::Object => f.write_str("an object"),
        }
    }
}

/// The length, with both quotes, of the string that `json` starts with.
fn string_len(json: &str) -> usize {
    let mut at = 1;
    while let Some(found) = memchr::memchr2(b'"', b'\\', &json.as_bytes()[at..]) {
        at += found;
        if json.as_bytes()[at] == b'"' {
            break;
        }
        at += 2;
    }
    at + 1
}

/// The value of a number with a fraction or an exponent.
fn finite_float(token: &str) -> Option<f64> {
    token.parse().ok().filter(|float: &f64| token.contains(['.', 'e', 'E']) && float.is_finite())
}

fn decode_string(json: &str) -> Option<String> {
    // As bytes, serde_json lets half of a surrogate pair through.
    serde_json::Deserializer::from_str(json).deserialize_bytes(ReplaceSurrogates).ok()
}

struct ReplaceSurrogates;

impl Visitor<'_> for ReplaceSurrogates {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<String, E> {
        let mut text = bytes.to_vec();
        for at in memchr::memchr_iter(0xed, bytes) {
            if let Some(half @ [_, 0xa0..=0xbf, _]) = text.get_mut(at..at + 3) {
                half.copy_from_slice("\u{fffd}".as_bytes());
            }
        }
        String::from_utf8(text).map_err(E::custom)
    }
}
