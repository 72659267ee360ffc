//! Takes a JSON object apart, so that every error names its parameter and none is ignored in silence.

use brood_proto::escape;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, ErrorKind};

/// Above this, reading a float may change its last digit.
const EXACT_FLOATS: f64 = 1e15;

pub(super) struct Fields {
    /// What comes before a field's name in an error, such as `messages[2].`.
    prefix: String,
    left: Map<String, Value>,
}

/// JSON has one kind of number, and some clients write every one with a point. The parser bounds the depth.
fn make_whole_floats_integers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole_floats_integers),
        Value::Object(fields) => fields.values_mut().for_each(make_whole_floats_integers),
        _ => {
            if let Some(whole) = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() <= EXACT_FLOATS) {
                *value = (whole as i64).into();
            }
        }
    }
}

/// Clients have many ways to say that they do not want a feature.
pub(super) fn is_off(value: &Value) -> bool {
    [json!(false), json!(0), json!(""), json!([]), json!({})].contains(value)
}

impl Fields {
    /// Windows tools start UTF-8 with a byte order mark.
    pub fn of_body(body: &[u8]) -> Result<Self, ApiError> {
        let body = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
        let mut body =
            body.map_err(|error| ErrorKind::Invalid.with_message(format!("the body is not JSON: {error}")))?;
        make_whole_floats_integers(&mut body);
        Self::of(body, "")
    }

    /// `path` is empty for the body itself. A field that is null counts as absent.
    pub fn of(value: Value, path: &str) -> Result<Self, ApiError> {
        let Value::Object(mut left) = value else {
            return Err(ApiError::invalid_parameter(
                if path.is_empty() { "body" } else { path },
                "must be a JSON object",
            ));
        };
        left.retain(|_, value| !value.is_null());
        Ok(Self { prefix: if path.is_empty() { String::new() } else { format!("{path}.") }, left })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn wrong(&self, name: &str, problem: impl std::fmt::Display) -> ApiError {
        ApiError::invalid_parameter(&self.path(name), problem)
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        self.left.shift_remove(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.left.contains_key(name)
    }

    /// Drops a field whose value turns it off.
    pub fn take_if_off(&mut self, name: &str) {
        if self.left.get(name).is_some_and(is_off) {
            self.take(name);
        }
    }

    pub fn into_rest(self) -> Map<String, Value> {
        self.left
    }

    /// Takes a field only if it is `value`, and says whether it was.
    pub fn take_if(&mut self, name: &str, value: impl Into<Value>) -> bool {
        self.left.get(name) == Some(&value.into()) && self.take(name).is_some()
    }

    /// `expected` describes a `T`.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<Option<T>, ApiError> {
        let parsed = self.take(name).map(serde_json::from_value).transpose();
        parsed.map_err(|_| self.wrong(name, format!("must be {expected}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Result<T, ApiError> {
        self.optional(name, expected)?.ok_or_else(|| self.wrong(name, format!("is missing; it must be {expected}")))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.optional(name, "true or false")?.unwrap_or(false))
    }

    pub fn count(&mut self, name: &str) -> Result<Option<u32>, ApiError> {
        self.optional(name, "a whole number, from 0 to 4294967295")
    }

    /// Refuses what is left, but for the fields that `changes_nothing`.
    pub fn finish(self, changes_nothing: impl Fn(&str, &Value) -> bool) -> Result<(), ApiError> {
        match self.left.iter().find(|(name, value)| !changes_nothing(name, value)) {
            Some((name, _)) => Err(self.wrong(&escape::excerpt(name), "is not supported; leave it out")),
            None => Ok(()),
        }
    }
}
