//! What a coordinator tells its user.

use brood_es::Profile;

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
    /// A step is done. A listener that is thousands of events behind misses some.
    Step(Metrics),
    /// The model's answer to a held-out prompt, and a text to compare it with. None of it is escaped.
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

/// How training starts or resumes.
#[derive(Clone, Debug, PartialEq)]
pub struct Start {
    /// The run, now that its settings are final.
    pub profile: Profile,
    /// The steps that were done before.
    pub step: u64,
    /// The device of each worker that is ready.
    pub devices: Vec<String>,
    /// An estimate.
    pub tokens_per_second: f64,
    /// The most pairs that one of the GPUs runs at once, or 0 without one.
    pub granule: u32,
}
