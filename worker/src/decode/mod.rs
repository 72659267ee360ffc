//! Serves models to a coordinator.
//!
//! The device's thread only decodes. A second thread holds the session, and prompts are tokenized beside that one, so
//! neither the network nor a long prompt keeps the device waiting.

mod device;
mod handoff;
mod intake;
mod session;
mod shared;
mod weights;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use brood_models::Model;
use brood_models::internal::{Reader, device_name};
use brood_proto::wire::{LIVE, Offer};
use brood_proto::{Error, Stop};

use self::device::DecodeLoop;
use self::session::Sessions;
pub(crate) use self::shared::SharedDecoding;
pub use self::weights::{ModelLoader, WeightStore};
use self::weights::{Source, Sources, Version};
use crate::session::{Exit, Options};

/// The least time between two reports. What is made meanwhile travels in one, and a token waits no longer than this.
const REPORT_INTERVAL: Duration = Duration::from_millis(1);

/// A run's coordinator has steps to lead, so it hears of its own model less often.
const RUN_REPORT_INTERVAL: Duration = Duration::from_millis(20);

/// The sequences of a run's model that a worker decodes at once.
pub(crate) const RUN_SLOTS: usize = 16;

/// What a worker serves.
pub enum Served {
    /// Models under their names, all on one device and opened with the same number of slots.
    Models {
        /// At least one.
        models: Vec<(String, Model)>,
        /// The coordinator is in this process, so its going away is no news.
        local: bool,
    },
    /// The coordinator's own run, as [`LIVE`]. Each request gets the weights that are in the store when it arrives.
    Run {
        /// The newest weights.
        store: WeightStore,
        /// Decode only with what other threads leave of a core.
        low_priority: bool,
    },
    /// The model that a tuning run has ended on, as [`LIVE`].
    #[allow(missing_docs)]
    FinishedRun { model: Model, step: u64 },
}

/// Decodes for a coordinator on this thread, reconnecting as needed. Once `stop` is cancelled it takes no more
/// requests, and has `drain_timeout` to finish those that it holds.
pub fn decode(served: Served, options: &Options, drain_timeout: Duration, stop: &Stop) -> Result<Exit, Error> {
    let serves_run = !matches!(served, Served::Models { .. });
    let low_priority = matches!(served, Served::Run { low_priority: true, .. });
    let logs_reconnects = matches!(served, Served::Models { local: false, .. });
    let mut device = DecodeLoop::default();
    let mut sources = Sources::new();
    let (slots, place) = match served {
        Served::Run { store, .. } => {
            sources.insert(LIVE.into(), Source::WeightStore(store));
            (RUN_SLOTS, "CPU".to_owned())
        }
        Served::FinishedRun { model, step } => {
            let described = (Reader::of(&model).slots(), device_name(&model).to_owned());
            sources.insert(
                LIVE.into(),
                Source::Resident(Version { step: Some(step), ..device.add_resident(LIVE, model) }),
            );
            described
        }
        Served::Models { models, .. } => {
            let first = models.first().ok_or_else(|| Error::Usage("a decode worker needs a model".into()))?;
            // An EGG model is on a plain "CPU" whatever the worker's device, which any other model names in full.
            let place = models.iter().map(|(_, model)| device_name(model)).max_by_key(|name| name.len());
            let described = (Reader::of(&first.1).slots(), place.unwrap_or_default().to_owned());
            for (name, model) in models {
                let version = device.add_resident(&name, model);
                sources.insert(name, Source::Resident(version));
            }
            described
        }
    };
    let models = sources.iter().map(|(name, source)| source.announce(name)).collect();
    let offer = Offer { hello: Some(options.hello(place)), models, slots: slots as u32, serves_run };
    let (handoffs, opened) = mpsc::sync_channel(1);
    let sessions = Sessions {
        options: options.clone(),
        offer,
        logs_reconnects,
        sources: Arc::new(sources),
        report_interval: if serves_run { RUN_REPORT_INTERVAL } else { REPORT_INTERVAL },
        drain_timeout,
        stop: stop.clone(),
        handoffs,
    };
    let cannot_start = |error| Error::Failure(format!("cannot start a worker: {error}"));
    let session_thread =
        std::thread::Builder::new().name("decode link".into()).spawn(|| sessions.run()).map_err(cannot_start)?;
    // Only on Linux is a priority the thread's own, and not the whole process's.
    if low_priority && cfg!(target_os = "linux") {
        let _ = rustix::process::setpriority_process(None, 19);
    }
    for handoff in opened {
        device.serve(&handoff)?;
    }
    session_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
