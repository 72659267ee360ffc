//! Serves the run's own model from a training worker, as `live`.

mod copied;

use std::time::{Duration, Instant};

use brood_models::engine::Decoder;
use brood_proto::{Error, Stop};

use self::copied::CopiedLive;
use crate::decode::SharedDecoding;
use crate::link::SessionEnd;
use crate::session::Options;
use crate::tasks::Task;

/// The coordinator's own limit on draining ends the session first.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3600);

/// How often a device that has nothing else to do looks for requests.
pub(crate) const IDLE_POLL: Duration = Duration::from_millis(5);

/// While there are rollouts to make, requests get at most about one part in this many of the device's time.
const BUSY_BUDGET: u32 = 4;

fn unusable(error: impl ToString) -> SessionEnd {
    SessionEnd::Fatal(Error::Failure(format!("cannot serve the run's model: {}", error.to_string())))
}

/// One session's serving. It does nothing until it is started.
#[derive(Default)]
pub(crate) struct Live {
    copied: Option<CopiedLive>,
    shared: Option<SharedLive>,
}

/// A model that is decoded on the task's own device.
struct SharedLive {
    decoding: SharedDecoding,
    stop: Stop,
    /// Until then the rollouts have the device to themselves.
    next_turn: Instant,
}

impl Live {
    /// Starts to serve a task that is at `step`, or keeps up with it. Copies are decoded with `low_priority` if so asked.
    pub fn follow(
        &mut self,
        task: &mut dyn Task,
        step: u64,
        options: &Options,
        low_priority: bool,
    ) -> Result<(), SessionEnd> {
        match (task.tuner(), &mut self.copied) {
            (Some(_), _) if self.shared.is_some() => {}
            (Some(tuner), _) => {
                let stop = Stop::new();
                let decoding = SharedDecoding::start(tuner, options, DRAIN_TIMEOUT, &stop).map_err(unusable)?;
                self.shared = Some(SharedLive { decoding, stop, next_turn: Instant::now() });
            }
            (None, Some(copied)) => copied.refresh(task, step)?,
            (None, None) => self.copied = Some(CopiedLive::start(task, step, options, low_priority)?),
        }
        Ok(())
    }

    pub fn is_started(&self) -> bool {
        self.copied.is_some() || self.shared.is_some()
    }

    /// Whether requests wait for this thread, which must then call [`Self::take_turn`] even while it has no orders.
    pub fn needs_turns(&self) -> bool {
        self.shared.is_some()
    }

    /// Decodes with the weights after `step`, and returns whether there was anything to decode. A device that `is_busy`
    /// gives requests only their share of its time. Any other takes a few milliseconds over them.
    pub fn take_turn(&mut self, decoder: &mut dyn Decoder, step: u64, is_busy: bool) -> Result<bool, Error> {
        let began = Instant::now();
        let Some(shared) = self.shared.as_mut().filter(|shared| !is_busy || began >= shared.next_turn) else {
            return Ok(false);
        };
        let has_decoded = shared.decoding.pass(decoder, step)?;
        shared.next_turn = began + BUSY_BUDGET * began.elapsed();
        while has_decoded && !is_busy && began.elapsed() < IDLE_POLL && shared.decoding.pass(decoder, step)? {}
        Ok(has_decoded)
    }

    /// Stops serving a task that is at some step. The answers that are being written get `drain_timeout` to finish.
    pub fn finish(self, task: Option<(&mut dyn Task, u64)>, drain_timeout: Duration) {
        if let Some(copied) = self.copied {
            copied.finish(drain_timeout);
        }
        let Some(SharedLive { mut decoding, stop, .. }) = self.shared else { return };
        stop.cancel();
        let Some((tuner, step)) = task.and_then(|(task, step)| Some((task.tuner()?, step))) else { return };
        let began = Instant::now();
        while began.elapsed() < drain_timeout && !decoding.has_ended() {
            match decoding.pass(tuner.engine(), step) {
                Ok(true) => {}
                Ok(false) => std::thread::sleep(IDLE_POLL),
                Err(_) => break,
            }
        }
        decoding.close(tuner.engine());
    }
}
