//! Users' JSON on its way to a chat template.

use std::str::FromStr;

use serde::Serialize;

use crate::error::{Error, Result};

/// A JSON object, kept as its text so that its keys keep their order. The default one is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JsonObject(String);

impl JsonObject {
    /// That of a map or a struct.
    pub fn of(fields: &impl Serialize) -> Result<Self> {
        serde_json::to_string(fields).map_err(not_an_object)?.parse()
    }

    /// Its text, which for the default one is empty.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn entries(&self) -> Entries {
        if self.0.is_empty() { Entries::new() } else { serde_json::from_str(&self.0).expect("it was checked") }
    }
}

type Entries = indexmap::IndexMap<String, minijinja::Value>;

impl FromStr for JsonObject {
    type Err = Error;

    /// An empty text stands for an empty object.
    fn from_str(text: &str) -> Result<Self> {
        if text.is_empty() || serde_json::from_str::<Entries>(text).map_err(not_an_object)?.is_empty() {
            return Ok(Self::default());
        }
        Ok(Self(text.into()))
    }
}

fn not_an_object(cause: serde_json::Error) -> Error {
    Error::Input(format!(r#"expected a JSON object, such as {{"enable_thinking": false}}: {cause}"#))
}
