//! What a long job does between two forward passes: it reports how far it is, hears whether it is still wanted,
//! and lets the run's model be served.

use std::time::{Duration, Instant};

use brood_models::engine::Decoder;
use brood_proto::wire::{JobProgress, report};

use crate::link::Link;
use crate::live::Live;
use crate::tasks::{TaskError, TaskResult};

const REPORT_EVERY: Duration = Duration::from_millis(500);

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

    /// Tells how many of the job's pairs or items are `started` and `finished`. Fails if the job is no longer wanted.
    pub fn poll(&mut self, started: usize, finished: usize) -> TaskResult<()> {
        if self.link.is_cancelled(self.work) {
            return Err(TaskError::Cancelled);
        }
        if self.reported.elapsed() >= REPORT_EVERY {
            self.report(started, finished, None);
        }
        Ok(())
    }

    /// How many of its `pairs` the job is to answer for. That falls when the coordinator wants to give those that are
    /// not `started` to an idle worker.
    pub fn pairs_to_keep(&mut self, pairs: usize, started: usize, finished: usize) -> usize {
        let Some(asked) = self.link.take_shortening(self.work) else { return pairs };
        let kept = (asked as usize).max(started).clamp(1, pairs);
        self.report(started, finished, Some(kept as u32));
        kept
    }

    fn report(&mut self, started: usize, finished: usize, kept: Option<u32>) {
        self.reported = Instant::now();
        let progress = JobProgress { work: self.work, started: started as u32, finished: finished as u32, kept };
        self.link.send(report::Kind::Progress(progress));
    }
}
