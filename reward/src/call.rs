//! One call of one reward on a batch of answers, as Python and URLs both take it.

use std::collections::BTreeMap;
use std::sync::Arc;

use brood_corpus::Hash;
use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use crate::error::{Error, Fault};
use crate::job::{Answer, TrainerState};

/// Columns of these names do not reach a reward: TRL drops the first, and the rest are its own arguments.
const RESERVED: [&str; 7] =
    ["completion", "prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"];

/// A way to reach some rewards.
pub(crate) trait Backend: Send + Sync {
    /// The most callers at once.
    fn max_callers(&self) -> usize;

    /// Whether a caller's end must be waited for. Those that must are quick to notice [`Wait::GiveUp`].
    fn needs_cleanup(&self) -> bool;

    /// Makes a caller, and returns it with the hash of each reward.
    fn connect(&self, wait: &mut dyn FnMut() -> Wait) -> Result<(Box<dyn Caller + '_>, Vec<Hash>), CallError>;
}

/// One process or connection.
pub(crate) trait Caller {
    /// Calls the reward that has this index among those of its backend.
    fn call(&mut self, index: usize, arguments: &Arguments<'_>, wait: &mut dyn FnMut() -> Wait) -> CallResult;
}

/// What a caller is told, now and then, while it waits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    GoOn,
    GiveUp,
}

pub(crate) type CallResult = Result<Returned, CallError>;

pub(crate) enum CallError {
    /// The reward failed on some answer of the batch.
    Fault(Fault),
    /// No answer is at fault, and none can be scored.
    Fatal(Error),
    GaveUp,
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// What a reward returned.
#[derive(Default, Deserialize)]
pub(crate) struct Returned {
    /// One for each answer.
    pub(crate) values: Vec<Option<f64>>,
    /// The answers that it is known to have failed on, by their index in the batch.
    pub(crate) faults: Vec<(usize, Fault)>,
    pub(crate) metrics: BTreeMap<String, f64>,
    /// By their index in the batch too, with a name and a value.
    pub(crate) extras: Vec<(usize, String, Value)>,
}

/// The keyword arguments of TRL's `GRPOTrainer`, as one JSON object with a list for each column.
pub(crate) struct Arguments<'a> {
    pub(crate) answers: &'a [Arc<Answer>],
    pub(crate) columns: &'a [String],
    pub(crate) trainer_state: TrainerState,
}

/// Those of the data's `columns` that rewards get.
pub(crate) fn passed_columns(columns: &[String]) -> impl Iterator<Item = &String> {
    columns.iter().filter(|name| !RESERVED.contains(&name.as_str()))
}

/// A string for a prompt that is one, and else the assistant's message.
#[derive(Serialize)]
#[serde(untagged)]
enum Completion<'a> {
    Text(&'a str),
    Chat([Message<'a>; 1]),
}

#[derive(Serialize)]
struct Message<'a> {
    role: &'static str,
    content: &'a str,
}

fn completion(answer: &Answer) -> Completion<'_> {
    if answer.example.is_chat() {
        Completion::Chat([Message { role: "assistant", content: &answer.completion }])
    } else {
        Completion::Text(&answer.completion)
    }
}

impl<'a> Arguments<'a> {
    fn list<T>(&self, item: impl Fn(&'a Answer) -> T) -> Vec<T> {
        self.answers.iter().map(|answer| item(answer)).collect()
    }
}

impl Serialize for Arguments<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("prompts", &self.list(|answer| answer.example.prompt_json()))?;
        object.serialize_entry("completions", &self.list(completion))?;
        object.serialize_entry("completion_ids", &self.list(|answer| &answer.token_ids))?;
        object.serialize_entry("trainer_state", &self.trainer_state)?;
        for name in passed_columns(self.columns) {
            object.serialize_entry(name, &self.list(|answer| answer.example.column(name)))?;
        }
        object.end()
    }
}
