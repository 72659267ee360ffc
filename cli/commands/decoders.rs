//! Decode workers in a coordinator's own process. They dial it as any others do.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use brood_gateway::Listener;
use brood_kernels::DeviceChoice;
use brood_models::Model;
use brood_proto::{Error, Stop};
use brood_worker::{GIVE_UP_AFTER, Options, Served, WeightStore};

use super::load;
use crate::failure::{Result, catch_worker_panic};
use crate::options::{DeviceFlags, ServedModel};
use crate::screen::log;

/// One worker's models.
pub fn load_all(
    served_models: &[ServedModel],
    device: DeviceChoice,
    flags: &DeviceFlags,
) -> Result<Vec<(String, Model)>> {
    let load = |ServedModel { name, path, options }: &ServedModel| {
        let mut options = options.clone();
        options.device = device.to_string();
        Ok((name.clone(), load::model(path, &options, flags)?))
    };
    served_models.iter().map(load).collect()
}

/// Their threads outlast the coordinator's drain, and end with the process.
pub struct Decoders {
    options: Options,
    /// Why the last of them failed.
    fatal: Arc<OnceLock<Error>>,
}

impl Decoders {
    pub fn new(listener: &Listener) -> Self {
        let (server, credentials) = listener.local();
        // Only training fetches data into a cache.
        let cache_dir = PathBuf::new();
        let options = Options { server, credentials, cache_dir, name: None, give_up_after: GIVE_UP_AFTER };
        Self { options, fatal: Arc::default() }
    }

    fn start(&self, served: Served, on_failure: impl FnOnce(Error) + Send + 'static) {
        let options = self.options.clone();
        std::thread::spawn(move || {
            let exit = catch_worker_panic(|| brood_worker::decode(served, &options, Duration::ZERO, &Stop::new()));
            if let Err(error) = exit {
                on_failure(error);
            }
        });
    }

    /// A worker for each list of models. If all of them fail, `stop` is cancelled.
    pub fn start_all(&self, loaded: Vec<Vec<(String, Model)>>, stop: &Stop) {
        let alive = Arc::new(AtomicUsize::new(loaded.len()));
        for models in loaded {
            let (alive, fatal, stop) = (alive.clone(), self.fatal.clone(), stop.clone());
            self.start(Served::Models { models, local: true }, move |error| {
                if alive.fetch_sub(1, SeqCst) > 1 {
                    return log::warning(&format!("a worker failed, and the others go on: {error}"));
                }
                fatal.get_or_init(|| error);
                stop.cancel();
            });
        }
    }

    /// Serves a finished run's model, since its training workers have left.
    pub fn start_finished(&self, out: &Path, step: u64) {
        let warn = |error: &dyn std::error::Error| log::warning(&format!("the run's model is not served: {error}"));
        match brood_models::internal::open(out)
            .and_then(|model| WeightStore::new(step, brood_worker::egg::loader(model)))
        {
            Ok(store) => self.start(Served::Run { store, low_priority: false }, move |error| warn(&error)),
            Err(error) => warn(&error),
        }
    }

    /// Serves the model that a tuning run has ended on.
    pub fn start_tuned(&self, model: Model, step: u64) {
        let warn = |error| log::warning(&format!("the run's model is no longer served: {error}"));
        self.start(Served::FinishedRun { model, step }, warn);
    }

    pub fn finish(self) -> Result<()> {
        self.fatal.get().cloned().map_or(Ok(()), |error| Err(error.into()))
    }
}
