//! A coordinator with workers in its own process. They dial it as any others do.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use brood_coordinator::{Event, FleetOptions, Outcome, Run};
use brood_gateway::Listener;
use brood_kernels::{Device, DeviceChoice};
use brood_proto::{Error, Stop};
use brood_worker::tune::{Node, TuneBackend};
use brood_worker::{GIVE_UP_AFTER, Options};

use crate::failure::{Result, catch_worker_panic};
use crate::options::DeviceFlags;
use crate::screen::{log, subscriber};

/// How long a worker gets to close its device. It may be deep in a shard, and holds nothing that the run needs.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Workers {
    /// No more than there are workers, which take them in turn.
    pub devices: Vec<Device>,
    pub count: u32,
    cache_dir: PathBuf,
    /// If they tune: what they share, and how each opens its model.
    tuning: Option<(Arc<Node>, Vec<brood_models::Options>)>,
}

/// Decides when the failures of workers are the failure of the run.
struct Supervisor {
    started: bool,
    alive: u32,
    fatal: Option<Error>,
}

impl Workers {
    pub fn open(flags: &DeviceFlags, count: Option<u32>) -> Result<Self> {
        let mut devices = Device::open_all(flags.device, &flags.options())?;
        let count = count.unwrap_or(devices.len() as u32);
        devices.truncate(count as usize);
        Ok(Self { devices, count, cache_dir: flags.cache.dir(), tuning: None })
    }

    /// Has them tune instead of train.
    pub fn tune(&mut self, node: Arc<Node>, flags: &DeviceFlags) {
        let options_for = |(ordinal, device): (usize, &Device)| {
            let mut options = flags.model_options();
            if device.is_gpu() && !matches!(flags.device, DeviceChoice::Cuda(Some(_))) {
                options.device = DeviceChoice::Cuda(Some(ordinal)).to_string();
            }
            // Each has a model of its own, with threads of its own.
            let threads = options.threads.or(std::thread::available_parallelism().ok()).map_or(1, usize::from);
            options.threads = NonZeroUsize::new((threads / self.count as usize).max(1));
            options
        };
        self.tuning = Some((node, self.devices.iter().enumerate().map(options_for).collect()));
    }

    pub fn coordinate(
        &self,
        run: Run,
        listener: Listener,
        options: &FleetOptions,
        stop: &Stop,
        mut on_event: impl FnMut(Event),
    ) -> Result<Outcome> {
        subscriber::workers_are_local();
        let supervisor = Arc::new(Mutex::new(Supervisor { started: false, alive: self.count, fatal: None }));
        let stop_run = stop.child_token();
        let stop_workers = stop.child_token();
        // Nothing is sent: the channel closes when the last worker has ended.
        let (alive, ended) = mpsc::sync_channel::<()>(0);
        for index in (0..self.devices.len()).cycle().take(self.count as usize) {
            let device = self.devices[index].clone();
            let tuning = self.tuning.as_ref().map(|(node, options)| (node.clone(), options[index].clone()));
            let (server, credentials) = listener.local();
            let cache_dir = self.cache_dir.clone();
            let options = Options { server, credentials, cache_dir, name: None, give_up_after: GIVE_UP_AFTER };
            let (supervisor, stop_run, stop, alive) =
                (supervisor.clone(), stop_run.clone(), stop_workers.clone(), alive.clone());
            std::thread::spawn(move || {
                let exit = catch_worker_panic(|| match tuning {
                    Some((node, model)) => {
                        brood_worker::run(TuneBackend { device, options: model, node }, &options, &stop)
                    }
                    None => brood_worker::run(device, &options, &stop),
                });
                if let Err(error) = exit {
                    lock(&supervisor).failed(error, &stop_run);
                }
                drop(alive);
            });
        }
        drop(alive);
        let outcome =
            brood_coordinator::coordinate(run, listener, super::dashboard::pages, options, &stop_run, |event| {
                match event {
                    Event::Started(_) => lock(&supervisor).started = true,
                    // Whatever opens the tuned model next needs the devices' memory.
                    Event::Finished(_) if self.tuning.is_some() => _ = ended.recv_timeout(options.drain_timeout),
                    _ => {}
                }
                on_event(event);
            });
        let fatal = lock(&supervisor).fatal.take();
        stop_workers.cancel();
        let _ = ended.recv_timeout(CLOSE_TIMEOUT);
        match (outcome?, fatal) {
            (Outcome::Stopped { .. }, Some(error)) => Err(error.into()),
            (outcome, _) => Ok(outcome),
        }
    }
}

fn lock(supervisor: &Mutex<Supervisor>) -> std::sync::MutexGuard<'_, Supervisor> {
    supervisor.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl Supervisor {
    /// A run waits for all of its workers to start, and goes on while it has one.
    fn failed(&mut self, error: Error, stop_run: &Stop) {
        self.alive -= 1;
        if self.started && self.alive > 0 {
            log::warning(&format!("a worker failed, and the run goes on without it: {error}"));
        } else if !stop_run.is_cancelled() {
            self.fatal = Some(error);
            stop_run.cancel();
        }
    }
}
