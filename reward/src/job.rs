//! One round of answers, from their submission to their scores.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use brood_corpus::Example;
use serde::Serialize;
use serde_json::Value;

use crate::error::{Error, Failure, Result};
use crate::pool::{POLL, Pool};

/// What a model answered to a prompt.
#[derive(Clone, Debug)]
pub struct Answer {
    /// The prompt, and the columns that go with it.
    pub example: Arc<Example>,
    /// The new text, without special tokens.
    pub completion: String,
    /// The new tokens.
    pub token_ids: Vec<u32>,
}

/// How far the run is, which rewards get as `trainer_state`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TrainerState {
    /// The steps taken so far.
    pub global_step: u64,
    /// The steps of the whole run.
    pub max_steps: u64,
    /// The prompts drawn so far, as a multiple of those in the data.
    pub epoch: f64,
}

/// What the rewards made of one answer.
#[derive(Clone, Debug, Default)]
pub struct Score {
    /// The weighted sum of the values that are not `None`. There is none if all are, or if the answer was skipped: as in
    /// TRL, such an answer must give no signal, which 0 would.
    pub total: Option<f64>,
    /// Each reward's own value, in their order and without its weight.
    pub values: Vec<Option<f64>>,
    /// What went to TRL's `log_extra`, and the other keys of a dict that a function for verl returned.
    pub extras: Vec<(String, Value)>,
    /// Why it was skipped, under [`crate::OnError::Skip`].
    pub skipped: Option<Arc<Failure>>,
}

/// The outcome of a [`Job`].
#[derive(Clone, Debug)]
pub struct Scores {
    /// One for each answer, in the order of submission.
    pub answers: Vec<Score>,
    /// The mean, over the answers, of what went to TRL's `log_metric` under each name.
    pub metrics: BTreeMap<String, f64>,
}

impl Scores {
    /// The failure of each answer that was skipped.
    pub fn skipped(&self) -> impl Iterator<Item = &Arc<Failure>> {
        self.answers.iter().filter_map(|score| score.skipped.as_ref())
    }
}

/// Answers that are scored in the background. Dropping it cancels them, and returns at once.
pub struct Job<'a> {
    pool: &'a Pool,
    state: Arc<JobState>,
}

/// The part of a job that runners see.
pub(crate) struct JobState {
    pub(crate) trainer_state: TrainerState,
    /// Nobody wants the scores any more.
    abandoned: AtomicBool,
    results: Mutex<Results>,
    finished: Condvar,
}

#[derive(Default)]
struct Results {
    scores: Vec<Score>,
    /// An answer counts once for each lane that has yet to score it.
    outstanding: usize,
    metrics: BTreeMap<String, Mean>,
    error: Option<Error>,
}

#[derive(Default)]
struct Mean {
    sum: f64,
    count: usize,
}

impl<'a> Job<'a> {
    pub(crate) fn new(pool: &'a Pool, trainer_state: TrainerState) -> Self {
        let state = JobState {
            trainer_state,
            abandoned: AtomicBool::new(false),
            results: Mutex::default(),
            finished: Condvar::new(),
        };
        Self { pool, state: Arc::new(state) }
    }

    /// Queues answers, and never waits. It fails if the job has, so that the caller need not make the rest.
    pub fn submit(&mut self, answers: impl IntoIterator<Item = Answer>) -> Result<()> {
        let answers: Vec<_> = answers.into_iter().map(Arc::new).collect();
        self.pool.check()?;
        let mut results = self.state.results();
        if let Some(error) = &results.error {
            return Err(error.clone());
        }
        let first_index = results.scores.len();
        let unscored = Score { values: vec![None; self.pool.rewards().len()], ..Score::default() };
        results.scores.resize(first_index + answers.len(), unscored);
        results.outstanding += answers.len() * self.pool.lanes().len();
        drop(results);
        for lane in self.pool.lanes() {
            lane.push(&self.state, first_index, &answers);
        }
        Ok(())
    }

    /// Whether [`Self::collect`] would return without waiting.
    pub fn is_finished(&self) -> bool {
        self.state.results().is_finished() || self.pool.check().is_err()
    }

    /// Waits for all scores. It asks `is_cancelled` every 10 ms, and ends with [`Error::Cancelled`] if so.
    pub fn collect(self, mut is_cancelled: impl FnMut() -> bool) -> Result<Scores> {
        while !self.state.wait_briefly() {
            self.pool.check()?;
            if is_cancelled() {
                return Err(Error::Cancelled);
            }
            for lane in self.pool.lanes() {
                lane.grow_if_behind();
            }
        }
        let mut results = self.state.results();
        if let Some(error) = &results.error {
            return Err(error.clone());
        }
        let mut answers = std::mem::take(&mut results.scores);
        for score in answers.iter_mut().filter(|score| score.skipped.is_none()) {
            // The sum is in the rewards' order, whichever was done first, so its rounding is always the same.
            let weighted = score.values.iter().zip(self.pool.rewards());
            score.total = weighted.filter_map(|(value, reward)| Some((*value)? * reward.weight)).reduce(|a, b| a + b);
        }
        let metrics = results.metrics.iter().map(|(name, mean)| (name.clone(), mean.sum / mean.count as f64)).collect();
        Ok(Scores { answers, metrics })
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.state.abandoned.store(true, Ordering::Relaxed);
    }
}

impl Results {
    fn is_finished(&self) -> bool {
        self.outstanding == 0 || self.error.is_some()
    }
}

impl JobState {
    fn results(&self) -> MutexGuard<'_, Results> {
        self.results.lock().expect("no holder of the lock panics")
    }

    /// Tells whether the job is finished.
    fn wait_briefly(&self) -> bool {
        let waited = self.finished.wait_timeout_while(self.results(), POLL, |results| !results.is_finished());
        waited.expect("no holder of the lock panics").0.is_finished()
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed)
    }

    /// Lets a runner write into the scores, which are indexed as the answers were submitted.
    pub(crate) fn update(&self, write: impl FnOnce(&mut [Score])) {
        write(&mut self.results().scores);
    }

    pub(crate) fn add_metrics(&self, metrics: BTreeMap<String, f64>, answers: usize) {
        for (name, value) in metrics {
            let mut results = self.results();
            let mean = results.metrics.entry(name).or_default();
            mean.sum += value * answers as f64;
            mean.count += answers;
        }
    }

    /// One lane is done with this many answers.
    pub(crate) fn complete(&self, answers: usize) {
        let mut results = self.results();
        results.outstanding -= answers;
        if results.is_finished() {
            self.finished.notify_all();
        }
    }

    /// The first error stands.
    pub(crate) fn fail(&self, error: Error) {
        self.results().error.get_or_insert(error);
        self.abandoned.store(true, Ordering::Relaxed);
        self.finished.notify_all();
    }
}
