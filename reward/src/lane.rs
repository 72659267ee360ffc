//! The answers that wait for one backend, and the runners that take them: how many there are, and how much each takes.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use brood_corpus::Hash;

use crate::call::Backend;
use crate::error::{Error, Result};
use crate::job::{Answer, JobState};
use crate::pool::Settings;
use crate::runner;

/// A runner is added once an answer has waited for this share of the time that the first runner took to start, within
/// these limits. So a process that imports for seconds and takes gigabytes is copied only if that is needed, and a bare
/// Python is copied soon enough for a GPU that finishes thousands of answers in one pass.
const PATIENCE_PER_START: f64 = 0.1;
const MIN_PATIENCE: Duration = Duration::from_millis(3);
const MAX_PATIENCE: Duration = Duration::from_millis(50);
/// Batches start small, since a whole batch must fit into the timeout, and double while they do.
const FIRST_BATCH_LIMIT: usize = 8;
const MAX_BATCH_LIMIT: usize = 256;
/// Work is shared out evenly, but not in calls so short that their overhead would count.
const SHORTEST_CALL: Duration = Duration::from_millis(2);

pub(crate) struct Lane {
    pub(crate) settings: Arc<Settings>,
    /// The indices of its rewards among those of the pool.
    pub(crate) rewards: Vec<usize>,
    pub(crate) backend: Box<dyn Backend>,
    started: Instant,
    state: Mutex<State>,
    has_work: Condvar,
}

struct State {
    queue: VecDeque<Waiting>,
    /// The answers that runners have taken and not finished.
    in_flight: usize,
    batch_limit: usize,
    /// What the last batch took for each of its answers.
    time_per_answer: Duration,
    /// Runners that have connected, those of them that have nothing to do, and those that have yet to connect.
    ready: usize,
    idle: usize,
    starting: usize,
    max_runners: usize,
    /// How long an answer waits before runners are added.
    patience: Duration,
    threads: Vec<JoinHandle<()>>,
    /// Of each reward, as the first runner found it.
    hashes: Option<Vec<Hash>>,
    /// Why the first runner could not connect.
    error: Option<Error>,
    is_closed: bool,
}

struct Waiting {
    job: Arc<JobState>,
    index: usize,
    answer: Arc<Answer>,
    since: Instant,
}

/// Answers of one job that follow each other.
pub(crate) struct Batch {
    pub(crate) job: Arc<JobState>,
    pub(crate) first_index: usize,
    pub(crate) answers: Vec<Arc<Answer>>,
}

/// How a batch went.
#[derive(Default)]
pub(crate) struct Pace {
    pub(crate) longest_call: Duration,
    pub(crate) was_too_large: bool,
}

impl Lane {
    pub(crate) fn start(settings: &Arc<Settings>, rewards: Vec<usize>, backend: Box<dyn Backend>) -> Result<Arc<Self>> {
        let state = State {
            queue: VecDeque::new(),
            in_flight: 0,
            batch_limit: FIRST_BATCH_LIMIT,
            time_per_answer: SHORTEST_CALL,
            ready: 0,
            idle: 0,
            starting: 0,
            max_runners: backend.max_callers(),
            patience: MAX_PATIENCE,
            threads: Vec::new(),
            hashes: None,
            error: None,
            is_closed: false,
        };
        let lane = Arc::new(Self {
            settings: settings.clone(),
            rewards,
            backend,
            started: Instant::now(),
            state: Mutex::new(state),
            has_work: Condvar::new(),
        });
        lane.add_runner(&mut lane.state()).map_err(Error::system)?;
        Ok(lane)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the lock panics")
    }

    fn add_runner(self: &Arc<Self>, state: &mut State) -> std::io::Result<()> {
        let lane = self.clone();
        state.threads.push(thread::Builder::new().name("reward".into()).spawn(move || runner::run(&lane))?);
        state.starting += 1;
        Ok(())
    }

    /// Doubles the runners, at most, if all are busy and answers have been waiting.
    pub(crate) fn grow_if_behind(self: &Arc<Self>) {
        let mut state = self.state();
        state.drop_abandoned();
        let is_behind = state.queue.front().is_some_and(|oldest| oldest.since.elapsed() >= state.patience);
        if !is_behind || state.idle > 0 || state.is_closed {
            return;
        }
        let wanted = state.ready.min(state.queue.len());
        while state.starting < wanted && state.ready + state.starting < state.max_runners {
            if let Err(cause) = self.add_runner(&mut state) {
                return state.stop_growing(&Error::system(cause));
            }
        }
    }

    /// A runner has connected.
    pub(crate) fn add_ready(&self, hashes: Vec<Hash>) {
        let mut state = self.state();
        state.starting -= 1;
        state.ready += 1;
        if state.hashes.is_none() {
            state.hashes = Some(hashes);
            state.patience = self.started.elapsed().mul_f64(PATIENCE_PER_START).clamp(MIN_PATIENCE, MAX_PATIENCE);
        }
    }

    /// A runner could not connect. Only the first one must: a further copy of a reward may not fit into memory.
    pub(crate) fn add_failed(&self, error: Error) {
        let mut state = self.state();
        state.starting -= 1;
        if state.ready == 0 {
            state.error = Some(error);
        } else {
            state.stop_growing(&error);
        }
    }

    pub(crate) fn push(self: &Arc<Self>, job: &Arc<JobState>, first_index: usize, answers: &[Arc<Answer>]) {
        let since = Instant::now();
        let waiting =
            |(answer, index): (&Arc<Answer>, usize)| Waiting { job: job.clone(), index, answer: answer.clone(), since };
        self.state().queue.extend(answers.iter().zip(first_index..).map(waiting));
        self.has_work.notify_one();
        self.grow_if_behind();
    }

    /// Waits for the next batch. There is none once the lane is closed.
    pub(crate) fn take(&self) -> Option<Batch> {
        let mut state = self.state();
        loop {
            state.drop_abandoned();
            if state.is_closed {
                return None;
            }
            if let Some(batch) = state.next_batch() {
                if !state.queue.is_empty() {
                    self.has_work.notify_one();
                }
                return Some(batch);
            }
            state.idle += 1;
            state = self.has_work.wait(state).expect("no holder of the lock panics");
            state.idle -= 1;
        }
    }

    /// Fits the next batches to how this one went. A call's time says nothing of whether a smaller one would be quicker,
    /// as it is not for a reward that asks a server about all answers at once. So only the timeout bounds them.
    pub(crate) fn finish(&self, batch_len: usize, pace: &Pace) {
        let timeout = self.settings.options.timeout;
        let mut state = self.state();
        state.in_flight -= batch_len;
        state.time_per_answer = pace.longest_call / batch_len as u32;
        if pace.was_too_large || pace.longest_call > timeout / 3 * 2 {
            state.batch_limit = batch_len.div_ceil(2);
        } else if pace.longest_call < timeout / 3 {
            state.batch_limit = state.batch_limit.max(2 * batch_len).min(MAX_BATCH_LIMIT);
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.state().error.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn hashes(&self) -> Option<Vec<Hash>> {
        self.state().hashes.clone()
    }

    pub(crate) fn runners(&self) -> usize {
        let state = self.state();
        state.ready + state.starting
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state().is_closed
    }

    pub(crate) fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        state.queue.clear();
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        self.has_work.notify_all();
        if self.backend.needs_cleanup() {
            for thread in threads {
                // A runner that panicked has said so already.
                let _ = thread.join();
            }
        }
    }
}

impl State {
    fn drop_abandoned(&mut self) {
        while self.queue.pop_front_if(|waiting| waiting.job.is_abandoned()).is_some() {}
    }

    fn next_batch(&mut self) -> Option<Batch> {
        let even_share = (self.queue.len() + self.in_flight).div_ceil(self.max_runners);
        let worth_a_call = (SHORTEST_CALL.as_nanos() / self.time_per_answer.as_nanos().max(1)) as usize;
        let len = even_share.max(worth_a_call).min(self.batch_limit);
        let Waiting { job, index, answer, .. } = self.queue.pop_front()?;
        let mut answers = vec![answer];
        while answers.len() < len {
            let Some(next) = self.queue.pop_front_if(|next| Arc::ptr_eq(&next.job, &job)) else { break };
            answers.push(next.answer);
        }
        self.in_flight += answers.len();
        Some(Batch { job, first_index: index, answers })
    }

    fn stop_growing(&mut self, cause: &Error) {
        if self.max_runners > self.ready {
            self.max_runners = self.ready;
            tracing::warn!("rewards stay on {} processes, as another could not start: {cause}", self.ready);
        }
    }
}
