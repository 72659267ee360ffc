//! Serves a small model: the device's thread copies the weights now and then, and another decodes.
//!
//! The copies are made whether or not anyone asks for text, so a request never makes a step wait.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use brood_proto::Stop;

use super::{DRAIN_TIMEOUT, unusable};
use crate::decode::{ModelLoader, Served, WeightStore, decode};
use crate::link::SessionEnd;
use crate::session::Options;
use crate::tasks::Task;

/// Copying takes the device's thread one part in this many of its time, at most.
const BUDGET: u32 = 500;
const MIN_PAUSE: Duration = Duration::from_millis(100);

/// The first copies only wait for the least pause. One that was interrupted would set a long pause by itself.
const TIMED_COPIES: u64 = 3;

/// Dropping it drains the decoding thread, without waiting for that.
pub(super) struct CopiedLive {
    store: WeightStore,
    step: u64,
    copied: Instant,
    /// Of the quickest copy, since a slower one was only interrupted.
    cost: Duration,
    copies: u64,
    stop: Stop,
    /// Nothing is sent: the channel closes when the thread has ended.
    ended: mpsc::Receiver<()>,
}

fn copy(task: &mut dyn Task) -> Result<ModelLoader, SessionEnd> {
    task.copy_model()?.ok_or_else(|| unusable("it cannot be copied"))
}

impl CopiedLive {
    /// Starts serving the weights of `step`. A `low_priority` thread decodes only with what the others leave of a core.
    pub fn start(task: &mut dyn Task, step: u64, options: &Options, low_priority: bool) -> Result<Self, SessionEnd> {
        let began = Instant::now();
        let store = WeightStore::new(step, copy(task)?).map_err(unusable)?;
        let cost = began.elapsed();
        let stop = Stop::new();
        let (alive, ended) = mpsc::sync_channel(0);
        let served = Served::Run { store: store.clone(), low_priority };
        let (options, stopped) = (options.clone(), stop.clone());
        let serve = move || {
            if let Err(error) = decode(served, &options, DRAIN_TIMEOUT, &stopped) {
                tracing::warn!("the run's model is no longer served from this worker: {error}");
            }
            drop(alive);
        };
        std::thread::Builder::new().name("live".into()).spawn(serve).map_err(unusable)?;
        Ok(Self { store, step, copied: Instant::now(), cost, copies: 1, stop, ended })
    }

    /// Copies the weights of `step`, if they are new and a copy is due.
    pub fn refresh(&mut self, task: &mut dyn Task, step: u64) -> Result<(), SessionEnd> {
        let pause = if self.copies < TIMED_COPIES { MIN_PAUSE } else { MIN_PAUSE.max(BUDGET * self.cost) };
        if step != self.step && self.copied.elapsed() >= pause {
            self.copies += 1;
            let began = Instant::now();
            self.store.replace(step, copy(task)?).map_err(unusable)?;
            self.step = step;
            self.copied = Instant::now();
            self.cost = self.cost.min(began.elapsed());
        }
        Ok(())
    }

    /// Waits for the answers that are being written, if there are any.
    pub fn finish(self, drain_timeout: Duration) {
        self.stop.cancel();
        let _ = self.ended.recv_timeout(drain_timeout);
    }
}

impl Drop for CopiedLive {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}
