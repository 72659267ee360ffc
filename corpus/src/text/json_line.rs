//! The quick way through a large corpus: the text in a line of JSON, in one pass and with no other value built.

use std::fmt;

use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

/// The string in `field`, if `line` is a plain object with one. Anything else is left to the reader of records.
pub(super) fn text_in(line: &[u8], field: &str) -> Option<String> {
    let mut parser = serde_json::Deserializer::from_str(std::str::from_utf8(line).ok()?);
    let text = parser.deserialize_map(TextIn(field)).ok()?;
    parser.end().ok()?;
    text
}

struct TextIn<'a>(&'a str);

impl<'de> Visitor<'de> for TextIn<'_> {
    type Value = Option<String>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut text = None;
        while let Some(key) = map.next_key::<&str>()? {
            if key == self.0 {
                text = Some(map.next_value()?);
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(text)
    }
}
