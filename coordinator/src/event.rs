//! What a coordinator tells its user.

use brood_egg::Settings;
use brood_proto::WorkerStatus;
use serde::{Deserialize, Serialize};

/// Something that happened in a run. Names and reasons that came from workers have their control characters escaped.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Event {
    /// The run cannot go on until more workers are ready.
    Waiting { workers: usize, needed: usize },
    /// A worker has connected.
    Joined { name: String, device: String },
    /// A worker is gone.
    Left { name: String, reason: String },
    /// Trial steps are being timed, to turn a budget in minutes into steps.
    Measuring,
    /// Training starts, or resumes at `step`. The speed is an estimate. `granule` is the most pairs that one of the
    /// GPUs runs at once, or 0 without one.
    Started { settings: Settings, step: u64, devices: Vec<String>, tokens_per_second: f64, granule: u32 },
    /// A step is done. A listener that is thousands of events behind misses some.
    Step(Metrics),
    /// The model's continuation of some held-out text, and the true one. None of it is escaped.
    Sample { step: u64, prompt: String, text: String, truth: String },
    /// The snapshot and the model of `step` are on disk.
    Saved { step: u64 },
    /// Worth a line in the log.
    Notice(String),
    /// Something went wrong, and the run goes on.
    Warning(String),
    /// The run has ended and its summary is on disk.
    Finished(Summary),
}

/// One line of `metrics.jsonl`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    /// Counted from 1.
    pub step: u64,
    /// Bytes predicted so far.
    pub tokens: u64,
    /// Wall time so far, summed over resumes.
    pub seconds: f64,
    /// The population's mean loss in this step.
    pub train_bits_per_byte: f64,
    /// The model's held-out loss after this step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_bits_per_byte: Option<f64>,
    /// The held-out bytes scored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_bytes: Option<u64>,
    /// Over this whole step.
    pub tokens_per_second: f64,
    /// The workers that evaluated pairs.
    pub workers: usize,
    /// The int8 weights that rose.
    pub moved_up: u64,
    /// The int8 weights that fell.
    pub moved_down: u64,
    /// The share of pairs whose fitness is not 0.
    pub non_zero_fitness: f64,
    /// Under the `accumulate` rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<f64>,
    /// Under the `threshold` rule, in deviations of a vote of pure noise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f64>,
    /// The forward pass of the worker that was busiest in this step.
    pub forward_seconds: f64,
    /// The rest of the step: the wire, the coordinator, held-out scoring and snapshots.
    pub wait_seconds: f64,
    /// That worker's update.
    pub update_seconds: f64,
}

/// The contents of `summary.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Steps taken.
    pub steps: u64,
    /// Bytes predicted.
    pub tokens: u64,
    /// Wall time from the first step to the last snapshot, summed over resumes.
    pub seconds: f64,
    /// `tokens` over `seconds`.
    pub tokens_per_second: f64,
    /// The last model's loss on all held-out text.
    pub valid_bits_per_byte: f64,
    /// The BLAKE3 of the last model's tensors.
    pub weights_hash: String,
    /// The BLAKE3 of the corpus.
    pub corpus_hash: String,
    /// As resolved.
    pub settings: Settings,
    /// The workers at the end.
    pub workers: Vec<WorkerStatus>,
}
