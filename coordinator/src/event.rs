//! What a coordinator tells its user.

use brood_es::Profile;
use brood_proto::wire::{RolloutStats, RoundStatus};

use crate::metrics::Metrics;
use crate::summary::Summary;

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
    /// Throwaway steps are being timed, to turn a budget in minutes into steps.
    Calibrating,
    /// Training starts or resumes.
    Started(Box<Start>),
    /// The first state of a task with rollouts has this score on held-out data.
    BaseScored { score: f64, rollouts: RolloutStats },
    /// How far a long round of rollouts has come, after so many steps.
    Progress { step: u64, round: RoundStatus },
    /// A step is done. A listener that is thousands of events behind misses some.
    Step(Box<Metrics>),
    /// The model's answer to a held-out prompt, and a text to compare it with. None of it is escaped.
    Sample { step: u64, prompt: String, text: String, truth: String },
    /// The snapshot and the model of `step` are on disk.
    Saved { step: u64 },
    /// Worth a line in the log.
    Notice(String),
    /// Something went wrong, and the run goes on.
    Warning(String),
    /// The run has ended and its summary is on disk.
    Finished(Box<Summary>),
}

/// How training starts or resumes.
#[derive(Clone, Debug, PartialEq)]
pub struct Start {
    /// The run, now that its settings are final.
    pub profile: Profile,
    /// The steps that were done before.
    pub step: u64,
    /// The steps of the whole run, as they are now reckoned.
    pub steps: u64,
    /// The run's time so far.
    pub seconds: f64,
    /// The first state's score on held-out data, if it was taken before.
    pub base_score: Option<f64>,
    /// The size of the held-out data.
    pub held_out_items: u32,
    /// The device of each worker that is ready.
    pub devices: Vec<String>,
    /// An estimate.
    pub tokens_per_second: f64,
    /// The most pairs that one of the GPUs runs at once, or 0 without one.
    pub granule: u32,
}
