//! A thread that scores a lane's batches through one caller, and finds the answer that a reward fails on.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::call::{Arguments, CallError, Caller, Returned, Wait};
use crate::error::{Error, Failure, Fault};
use crate::lane::{Batch, Lane, Pace};
use crate::pool::OnError;

/// A call for a job that was dropped may run on for this long, since a new process costs more than most calls.
const ABANDONED_CALL_GRACE: Duration = Duration::from_secs(1);

pub(crate) fn run(lane: &Arc<Lane>) {
    let mut wait = || if lane.is_closed() { Wait::GiveUp } else { Wait::GoOn };
    let (mut caller, hashes) = match lane.backend.connect(&mut wait) {
        Ok(connected) => connected,
        Err(CallError::Fatal(error)) => return lane.add_failed(error),
        Err(CallError::Fault(_) | CallError::GaveUp) => return lane.add_failed(Error::Cancelled),
    };
    lane.add_ready(hashes);
    while let Some(batch) = lane.take() {
        let mut scorer = Scorer { lane, caller: &mut *caller, batch: &batch, pace: Pace::default() };
        match (0..lane.rewards.len()).try_for_each(|reward| scorer.score(reward)) {
            Ok(()) => batch.job.complete(batch.answers.len()),
            Err(error) => batch.job.fail(error),
        }
        lane.finish(batch.answers.len(), &scorer.pace);
        lane.grow_if_behind();
    }
}

/// In its methods, `reward` is an index among those of the lane.
struct Scorer<'a> {
    lane: &'a Arc<Lane>,
    caller: &'a mut dyn Caller,
    batch: &'a Batch,
    pace: Pace,
}

/// How a call went, where scoring can go on.
enum Outcome {
    Recorded,
    Failed(Fault),
}

impl Scorer<'_> {
    /// After a failure each answer is tried alone. Halving would make fewer calls, but wait out a hang at every level.
    fn score(&mut self, reward: usize) -> Result<(), Error> {
        let len = self.batch.answers.len();
        let Outcome::Failed(batch_fault) = self.call(reward, 0..len)? else { return Ok(()) };
        if len == 1 {
            return self.report(reward, 0, batch_fault, 1);
        }
        for index in 0..len {
            if let Outcome::Failed(fault) = self.call(reward, index..index + 1)? {
                self.report(reward, index, fault, 1)?;
            }
        }
        if batch_fault.may_be_due_to_size() {
            self.pace.was_too_large = true;
        } else if self.lane.settings.options.on_error == OnError::Stop {
            return self.report(reward, 0, batch_fault, len);
        }
        Ok(())
    }

    fn call(&mut self, reward: usize, range: Range<usize>) -> Result<Outcome, Error> {
        let lane = self.lane;
        let job = &self.batch.job;
        if job.is_abandoned() {
            return Err(Error::Cancelled);
        }
        let mut abandoned_since = None;
        let mut wait = || {
            lane.grow_if_behind();
            let is_stale =
                job.is_abandoned() && abandoned_since.get_or_insert_with(Instant::now).elapsed() > ABANDONED_CALL_GRACE;
            if is_stale || lane.is_closed() { Wait::GiveUp } else { Wait::GoOn }
        };
        let answers = &self.batch.answers[range.clone()];
        let arguments = Arguments { answers, columns: &lane.settings.columns, trainer_state: job.trainer_state };
        let start = Instant::now();
        let result = self.caller.call(reward, &arguments, &mut wait);
        self.pace.longest_call = self.pace.longest_call.max(start.elapsed());
        match result {
            Ok(returned) if returned.values.len() != range.len() => {
                Ok(Outcome::Failed(Fault::WrongLength { expected: range.len(), returned: returned.values.len() }))
            }
            Ok(returned) => {
                self.record(reward, range.start, returned)?;
                Ok(Outcome::Recorded)
            }
            Err(CallError::Fault(fault)) => Ok(Outcome::Failed(fault)),
            Err(CallError::Fatal(error)) => Err(error),
            Err(CallError::GaveUp) => Err(Error::Cancelled),
        }
    }

    /// `offset` is the index in the batch of the first answer that was `returned` for.
    fn record(&self, reward: usize, offset: usize, returned: Returned) -> Result<(), Error> {
        let Returned { mut values, mut faults, metrics, extras } = returned;
        let rewards = &self.lane.settings.rewards;
        let slot = self.lane.rewards[reward];
        let reach = rewards[slot].weight * rewards.len() as f64;
        for (index, value) in values.iter_mut().enumerate() {
            if let Some(huge) = value.take_if(|value| !(*value * reach).is_finite()) {
                faults.push((index, Fault::NotFinite(format!("{huge:e}, which overflows the weighted sum"))));
            }
        }
        let job = &self.batch.job;
        job.add_metrics(metrics, values.len());
        job.update(|scores| {
            let scores = &mut scores[self.batch.first_index + offset..][..values.len()];
            for (score, value) in scores.iter_mut().zip(values) {
                score.values[slot] = value;
            }
            for (index, name, value) in extras {
                if let Some(score) = scores.get_mut(index) {
                    score.extras.push((name, value));
                }
            }
        });
        faults.into_iter().try_for_each(|(index, fault)| self.report(reward, offset + index, fault, 1))
    }

    /// Ends the job, or skips the answer that has this index in the batch.
    fn report(&self, reward: usize, index: usize, fault: Fault, batch_len: usize) -> Result<(), Error> {
        let settings = &self.lane.settings;
        let reward = settings.rewards[self.lane.rewards[reward]].name.clone();
        let failure = Arc::new(Failure { reward, fault, answer: self.batch.answers[index].clone(), batch_len });
        match settings.options.on_error {
            OnError::Stop => Err(Error::Failed(failure)),
            OnError::Skip => {
                self.batch.job.update(|scores| {
                    scores[self.batch.first_index + index].skipped.get_or_insert(failure);
                });
                Ok(())
            }
        }
    }
}
