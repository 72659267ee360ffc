//! A task as data: all that a coordinator needs to schedule, check and report a run of it.

use serde::Serialize;
use serde_json::Value;

use crate::advantages::Advantages;
use crate::noise::StepSeed;
use crate::objective::Objective;
use crate::schedule::Schedule;

/// A JSON object that keeps its keys in order, so that it is written again as it was given.
pub type JsonObject = indexmap::IndexMap<String, Value>;

/// The fields of `value`, which must be a struct or a map with text for keys.
pub fn json_object(value: &impl Serialize) -> JsonObject {
    let text = serde_json::to_string(value).expect("the value has text for keys");
    serde_json::from_str(&text).expect("the value is a struct or a map")
}

/// One run of a task. It is a function of the task's resolved settings, so a stored run gives it again.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// The name by which workers and run folders know the task.
    pub task: &'static str,
    /// The task's own settings. The coordinator only passes them on, to workers and into the summary.
    pub settings: JsonObject,
    /// The settings that are worth showing, under the names of their flags.
    pub shown_settings: Vec<(&'static str, String)>,
    /// Training steps in the run. With a `time_budget` it is only the first estimate.
    pub steps: u64,
    /// If set, the run ends once its steps have taken so many seconds. Each step then has a new estimate of `steps`,
    /// which its update goes by and the journal holds.
    pub time_budget: Option<f64>,
    /// Antithetic pairs in a step.
    pub pairs: u32,
    /// The stream that the steps draw their seeds from.
    pub seed_stream: u64,
    /// Reported with each step. It is the task that applies it.
    pub schedule: Schedule,
    /// Their bounds, and how they become fitness.
    pub advantages: Advantages,
    /// What the run is judged by.
    pub objective: Objective,
    /// What the task's jobs cost.
    pub costs: Costs,
    /// How held-out data is scored.
    pub held_out: HeldOut,
    /// Whether workers can save and load their state. Without snapshots the state is the task's first one and the
    /// whole journal: a late worker replays all of it, and the run folder gets no model.
    pub has_snapshots: bool,
    /// Whether workers can each sum a part of the votes, and all-reduce them.
    pub has_all_reduce: bool,
    /// Whether members generate answers for a reward to score. That differs from a fixed computation in these ways:
    ///
    /// - Honest workers may give different results, so the first one counts unless the user asks for audits.
    /// - A job's length is not known beforehand. Workers count its tokens, report progress, and stop when told to.
    /// - Scoring is dear. It is off the run's clock, takes all held-out items, and begins with the first state.
    pub has_rollouts: bool,
}

/// The sizes of a task's jobs. A worker's measured time for a pair turns them into deadlines and shares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Costs {
    /// The tokens that both members of a pair process in a step. Speeds are reported in these. For rollouts it is a
    /// guess at their new tokens.
    pub tokens_per_pair: u64,
    /// Summing one pair's votes takes as long as this many tokens.
    pub tokens_per_vote: u64,
    /// More than the state and the exported model take together. It bounds a snapshot, and gives a guess at the time
    /// to restore, save or hash the weights.
    pub state_bytes: usize,
}

/// Held-out data is scored in *items*, such as windows of text, which are shared out as pairs are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldOut {
    /// The tokens that scoring one item processes.
    pub tokens_per_item: u64,
    /// A sample of fewer items would say little about the whole.
    pub min_sample_items: u64,
    /// What the objective's terms are, as it follows `valid_` in the key of their count: `bytes`.
    pub count_key: &'static str,
}

impl Profile {
    /// The seed of a step, counted from 0.
    pub fn step_seed(&self, step: u64) -> StepSeed {
        StepSeed::of_step(self.seed_stream, step)
    }

    /// The tokens that the whole population processes in a step.
    pub fn tokens_per_step(&self) -> u64 {
        u64::from(self.pairs) * self.costs.tokens_per_pair
    }
}
