//! `summary.json`: how a run ended.

use brood_es::{Direction, JsonObject, Objective};
use brood_proto::wire::ObjectiveStatus;
use brood_proto::{Status, WorkerStatus};
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::options::UpdateMode;

/// The result of a finished run. It serializes as `summary.json`.
#[derive(Clone, Debug, PartialEq)]
pub struct Summary {
    /// Steps taken.
    pub steps: u64,
    /// Tokens processed.
    pub tokens: u64,
    /// Wall time from the first step to the last snapshot, summed over resumes.
    pub seconds: f64,
    /// `tokens` over `seconds`.
    pub tokens_per_second: f64,
    /// What `valid` measures. It gives that its key.
    pub objective: Objective,
    /// The last model's score on all held-out data.
    pub valid: f64,
    /// The BLAKE3 of the last model's tensors.
    pub weights_hash: String,
    /// The task's own keys, from [`RunSpec::summary_facts`](crate::RunSpec::summary_facts).
    pub facts: JsonObject,
    /// The task's settings, as resolved.
    pub settings: JsonObject,
    /// The workers at the end.
    pub workers: Vec<WorkerStatus>,
}

impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("steps", &self.steps)?;
        map.serialize_entry("tokens", &self.tokens)?;
        map.serialize_entry("seconds", &self.seconds)?;
        map.serialize_entry("tokens_per_second", &self.tokens_per_second)?;
        map.serialize_entry(&self.objective.valid_key(), &self.valid)?;
        map.serialize_entry("weights_hash", &self.weights_hash)?;
        for (key, value) in &self.facts {
            map.serialize_entry(key, value)?;
        }
        map.serialize_entry("settings", &self.settings)?;
        map.serialize_entry("workers", &self.workers)?;
        map.end()
    }
}

/// The keys that every task's summary has, and the rest.
#[derive(Deserialize)]
struct Stored {
    steps: u64,
    tokens: u64,
    seconds: f64,
    tokens_per_second: f64,
    weights_hash: String,
    settings: JsonObject,
    workers: Vec<WorkerStatus>,
    #[serde(flatten)]
    rest: JsonObject,
}

impl Summary {
    /// What the run's coordinator would answer if it were still there.
    pub fn status(&self) -> Status {
        let mut status = Status {
            phase: "finished".into(),
            step: self.steps,
            steps: self.steps,
            update: UpdateMode::Broadcast.to_string(),
            ..Status::default()
        };
        status.set_objective(ObjectiveStatus {
            name: self.objective.name.into(),
            unit: self.objective.unit.into(),
            maximize: self.objective.direction == Direction::Maximize,
            train: None,
            valid: Some(self.valid),
        });
        status
    }

    /// Reads the summary of a run with this `objective`, or returns `None` if it is damaged.
    pub(crate) fn parse(json: &[u8], objective: &Objective) -> Option<Self> {
        let mut stored: Stored = serde_json::from_slice(json).ok()?;
        Some(Self {
            steps: stored.steps,
            tokens: stored.tokens,
            seconds: stored.seconds,
            tokens_per_second: stored.tokens_per_second,
            objective: objective.clone(),
            valid: stored.rest.shift_remove(&objective.valid_key())?.as_f64()?,
            weights_hash: stored.weights_hash,
            facts: stored.rest,
            settings: stored.settings,
            workers: stored.workers,
        })
    }
}
