//! Reads what the charts need from a line of `metrics.jsonl`. A long run has millions, so the rest is skipped.

use std::fmt;

use brood_es::Objective;
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Line {
    pub step: u64,
    pub tokens: u64,
    pub seconds: f64,
    pub train: f64,
    pub valid: Option<f64>,
    pub tokens_per_second: f64,
}

/// It knows the keys that one run's objective has.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LineParser {
    train_key: String,
    valid_key: String,
}

impl LineParser {
    pub fn new(objective: &Objective) -> Self {
        Self { train_key: objective.train_key(), valid_key: objective.valid_key() }
    }

    /// The line, if it is one and follows step `after`.
    pub fn parse(&self, json: &[u8], after: u64) -> Option<Line> {
        let mut deserializer = serde_json::Deserializer::from_slice(json);
        let line = deserializer.deserialize_map(self).ok()??;
        deserializer.end().ok()?;
        (line.step > after).then_some(line)
    }
}

impl<'de> Visitor<'de> for &LineParser {
    /// `None` if a key is missing.
    type Value = Option<Line>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a step's metrics")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Option<Line>, M::Error> {
        let (mut step, mut tokens, mut train, mut valid, mut speed) = (None, None, None, None, None);
        let mut seconds = 0.0;
        while let Some(key) = map.next_key::<&str>()? {
            match key {
                "step" => step = map.next_value()?,
                "tokens" => tokens = map.next_value()?,
                "seconds" => seconds = map.next_value()?,
                "tokens_per_second" => speed = map.next_value()?,
                _ if key == self.train_key => train = map.next_value()?,
                _ if key == self.valid_key => valid = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        let (Some(step), Some(tokens), Some(train), Some(tokens_per_second)) = (step, tokens, train, speed) else {
            return Ok(None);
        };
        Ok(Some(Line { step, tokens, seconds, train, valid, tokens_per_second }))
    }
}
