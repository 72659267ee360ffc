//! Work on logits that have come to the host, and threads for it, so that other sequences need not wait.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};

use brood_kernels::llm::logprob;

use super::logits::LogitsProcessor;
use super::top_logprobs::top_logprobs;
use super::{ScoredToken, SequenceId};
use crate::engine::SamplingParams;
use crate::error::{Error, Result};

/// Samples as the device would, and gives the token with its log-probability.
type Sample<'a> = &'a dyn Fn(&[f32], SamplingParams) -> (u32, f32);

pub(super) struct Job {
    pub(super) logits: Vec<f32>,
    /// How many of the most probable tokens to tell at each place.
    pub(super) top_logprobs: usize,
    pub(super) task: Task,
}

pub(super) enum Task {
    /// Choose the token that follows `made` tokens.
    Sample { params: SamplingParams, made: usize, processor: Option<Box<LogitsProcessor>> },
    /// Score these tokens of a prompt, for each of which there is a row of logits.
    Score(Vec<u32>),
}

pub(super) enum Outcome {
    Sampled { token: ScoredToken, completes_json: bool, processor: Option<Box<LogitsProcessor>> },
    Scored(Vec<ScoredToken>),
}

impl Job {
    pub(super) fn run(self, sample: Sample<'_>) -> Result<Outcome> {
        let scored = |logits: &[f32], (id, logprob): (u32, f32)| {
            if !logprob.is_finite() {
                return Err(Error::Device("the model's logits are not finite: its weights are damaged".into()));
            }
            let top =
                if self.top_logprobs > 0 { top_logprobs(logits, self.top_logprobs, (id, logprob)) } else { Vec::new() };
            Ok(ScoredToken { id, logprob, top })
        };
        let logits = &self.logits;
        match self.task {
            Task::Score(ids) => {
                let rows = logits.chunks(logits.len() / ids.len()).zip(ids);
                rows.map(|(row, id)| scored(row, (id, logprob(row, id)))).collect::<Result<_>>().map(Outcome::Scored)
            }
            Task::Sample { params, processor: None, .. } => {
                let token = scored(logits, sample(logits, params))?;
                Ok(Outcome::Sampled { token, completes_json: false, processor: None })
            }
            Task::Sample { params, made, processor: Some(mut processor) } => {
                let mut processed = logits.clone();
                processor.apply(&mut processed, made, params.temperature)?;
                let (id, _) = sample(&processed, params);
                // Log-probabilities are the model's own, whatever is done to choose among them.
                let token = scored(logits, (id, logprob(logits, id)))?;
                Ok(Outcome::Sampled { token, completes_json: processor.accept(id)?, processor: Some(processor) })
            }
        }
    }
}

/// Its threads end when it is dropped.
pub(super) struct HostThreads {
    jobs: Sender<(SequenceId, Job)>,
    outcomes: Receiver<(SequenceId, Result<Outcome>)>,
    unanswered: usize,
}

impl HostThreads {
    pub(super) fn start(count: usize) -> std::io::Result<Self> {
        let (jobs, queue) = channel::<(SequenceId, Job)>();
        let (answers, outcomes) = channel();
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..count {
            let (queue, answers) = (queue.clone(), answers.clone());
            let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            std::thread::Builder::new().name("sampler".into()).spawn(move || {
                while let Some((id, job)) = next() {
                    let outcome = catch_unwind(AssertUnwindSafe(|| job.run(&sample_as_engine)));
                    let _ = answers.send((id, outcome.unwrap_or(Err(Error::Device("sampling failed".into())))));
                }
            })?;
        }
        Ok(Self { jobs, outcomes, unanswered: 0 })
    }

    pub(super) fn submit(&mut self, id: SequenceId, job: Job) {
        self.jobs.send((id, job)).expect("the threads live as long as the sender");
        self.unanswered += 1;
    }

    pub(super) fn is_busy(&self) -> bool {
        self.unanswered > 0
    }

    /// The outcomes that are ready, or with `wait` those of all jobs.
    pub(super) fn collect(&mut self, wait: bool) -> Vec<(SequenceId, Result<Outcome>)> {
        let outcomes: Vec<_> = if wait {
            self.outcomes.iter().take(self.unanswered).collect()
        } else {
            self.outcomes.try_iter().collect()
        };
        self.unanswered -= outcomes.len();
        outcomes
    }
}

fn sample_as_engine(logits: &[f32], params: SamplingParams) -> (u32, f32) {
    let id = params.token(logits);
    (id, logprob(logits, id))
}
