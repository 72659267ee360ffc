//! What a long job does between two forward passes: it reports how far it is, hears whether it is still wanted,
//! and lets the run's model be served.

use std::time::{Duration, Instant};

use brood_models::engine::Decoder;
use brood_proto::wire::{JobProgress, report};

use crate::link::Link;
use crate::live::Live;
use crate::tasks::{TaskError, TaskResult};

const REPORT_EVERY: Duration = Duration::from_millis(500);

/// How far a job is.
#[derive(Clone, Copy)]
pub(crate) struct Progress {
    /// Of its pairs, or its held-out items.
    pub started: usize,
    pub finished: usize,
    /// The new tokens of all its answers.
    pub tokens: u64,
}

/// A task's line to the coordinator during one job.
pub struct Monitor<'a> {
    link: &'a Link<'a>,
    /// The number of the job's order.
    work: u64,
    live: &'a mut Live,
    step: u64,
    reported: Instant,
}

impl<'a> Monitor<'a> {
    pub(crate) fn new(link: &'a Link<'a>, work: u64, live: &'a mut Live, step: u64) -> Self {
        Self { link, work, live, step, reported: Instant::now() }
    }

    /// Lends the decoder to any requests for the run's model. They get less of a device that `is_busy` with the job.
    pub fn serve_live(&mut self, decoder: &mut dyn Decoder, is_busy: bool) -> TaskResult<()> {
        self.live.take_turn(decoder, self.step, is_busy).map(drop).map_err(TaskError::Worker)
    }

    /// Tells the coordinator now and then how far the job is. Fails if the job is no longer wanted.
    pub(crate) fn poll(&mut self, progress: Progress) -> TaskResult<()> {
        if self.link.is_cancelled(self.work) {
            return Err(TaskError::Cancelled);
        }
        if self.reported.elapsed() >= REPORT_EVERY {
            self.report(progress, None);
        }
        Ok(())
    }

    /// How many of its `pairs` the job is to answer for. That falls when the coordinator wants to give those that are
    /// not started to an idle worker.
    pub(crate) fn pairs_to_keep(&mut self, pairs: usize, progress: Progress) -> usize {
        let Some(asked) = self.link.take_shortening(self.work) else { return pairs };
        let kept = (asked as usize).max(progress.started).clamp(1, pairs);
        self.report(progress, Some(kept as u32));
        kept
    }

    fn report(&mut self, Progress { started, finished, tokens }: Progress, kept: Option<u32>) {
        self.reported = Instant::now();
        let progress =
            JobProgress { work: self.work, started: started as u32, finished: finished as u32, kept, tokens };
        self.link.send(report::Kind::Progress(progress));
    }
}
