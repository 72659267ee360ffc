//! Serves a model that is being tuned, on the tuning's own thread and decoder, between its forward passes.
//!
//! There is no room for a copy of the weights, so they may move while an answer is written. Each token names its step.

use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use brood_models::engine::Decoder;
use brood_models::tune::Tuner;
use brood_proto::wire::{LIVE, Offer, ProgressEntry, generate_response, progress_entry};
use brood_proto::{Error, Stop};

use super::device::Batch;
use super::handoff::Handoff;
use super::session::Sessions;
use super::weights::{Source, Sources, Version};
use super::{RUN_REPORT_INTERVAL, RUN_SLOTS};
use crate::session::Options;

pub(crate) struct SharedDecoding {
    batch: Batch,
    /// That of the session, while there is one.
    handoff: Option<Arc<Handoff>>,
    handoffs: mpsc::Receiver<Arc<Handoff>>,
    output: Vec<ProgressEntry>,
    sessions: JoinHandle<()>,
}

impl SharedDecoding {
    /// Offers `tuner`'s model, which has [`RUN_SLOTS`] slots to spare. Once `stop` is cancelled it takes no more
    /// requests, and has `drain_timeout` to finish those that it holds.
    pub fn start(tuner: &Tuner, options: &Options, drain_timeout: Duration, stop: &Stop) -> std::io::Result<Self> {
        let source = Source::Resident(Version::new(tuner.reader()));
        let hello = Some(options.hello(tuner.device().into()));
        let (sender, handoffs) = mpsc::sync_channel(1);
        let sessions = Sessions {
            options: options.clone(),
            offer: Offer { hello, models: vec![source.announce(LIVE)], slots: RUN_SLOTS as u32, serves_run: true },
            logs_reconnects: false,
            sources: Arc::new(Sources::from([(LIVE.into(), source)])),
            report_interval: RUN_REPORT_INTERVAL,
            drain_timeout,
            stop: stop.clone(),
            handoffs: sender,
        };
        let run = move || {
            if let Err(error) = sessions.run() {
                tracing::warn!("the run's model is no longer served from this worker: {error}");
            }
        };
        Ok(Self {
            batch: Batch::new(tuner.live_scheduler(), tuner.vocabulary().clone(), tuner.is_on_gpu()),
            handoff: None,
            handoffs,
            output: Vec::new(),
            sessions: std::thread::Builder::new().name("decode link".into()).spawn(run)?,
        })
    }

    /// Takes a forward pass if any request wants one, and returns whether one did. The weights are those after `step`.
    pub fn pass(&mut self, decoder: &mut dyn Decoder, step: u64) -> Result<bool, Error> {
        if self.handoff.is_none() {
            self.handoff = self.handoffs.try_recv().ok();
        }
        self.exchange(decoder, step);
        if self.batch.is_idle() {
            return Ok(false);
        }
        self.batch.step(decoder, &mut self.output)?;
        // The next pass may be long in coming, and this one's tokens need not wait for it.
        self.exchange(decoder, step);
        Ok(true)
    }

    /// Hands over what has been made, and takes new requests.
    fn exchange(&mut self, decoder: &mut dyn Decoder, step: u64) {
        let Some(handoff) = &self.handoff else { return };
        self.output.iter_mut().for_each(|entry| name_step(entry, step));
        let Some(inbox) = handoff.swap(&mut self.output, false) else {
            self.handoff = None;
            self.output.clear();
            return self.batch.cancel(None, decoder);
        };
        inbox.cancelled.into_iter().for_each(|id| self.batch.cancel(Some(id), decoder));
        inbox.requests.into_iter().for_each(|prepared| self.batch.accept(prepared, &mut self.output));
    }

    /// Whether its last session is over.
    pub fn has_ended(&self) -> bool {
        self.sessions.is_finished()
    }

    /// Drops every request, and leaves the decoder's slots empty for another time.
    pub fn close(mut self, decoder: &mut dyn Decoder) {
        self.handoff.take().into_iter().chain(self.handoffs.try_iter()).for_each(|handoff| handoff.close());
        self.batch.cancel(None, decoder);
    }
}

fn name_step(entry: &mut ProgressEntry, step: u64) {
    let Some(progress_entry::Kind::Response(response)) = &mut entry.kind else { return };
    match &mut response.kind {
        Some(generate_response::Kind::Start(start)) => start.step = Some(step),
        Some(generate_response::Kind::Token(token)) => token.step = Some(step),
        _ => {}
    }
}
