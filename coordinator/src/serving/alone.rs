//! A coordinator without a run.

use std::sync::Weak;
use std::time::Duration;

use brood_proto::{Error, Stop};

use super::Hub;
use crate::listener::Listener;
use crate::options::FleetOptions;
use crate::site::{Pages, Site, unserved};
use crate::watch::{self, Fleet};

/// Writing answers takes little work, and more threads would only pass the router's lock around.
const MOST_THREADS: usize = 4;

/// The choices of [`serve`].
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// A worker that is silent for this long is dropped.
    pub worker_timeout: Duration,
    /// Once stopped, the time that open requests have to finish.
    pub drain_timeout: Duration,
    /// The models of workers that are known to come. Requests for them wait, and `/health` fails until they have.
    pub awaited: Vec<String>,
}

impl From<&FleetOptions> for ServeOptions {
    fn from(&FleetOptions { worker_timeout, drain_timeout, .. }: &FleetOptions) -> Self {
        Self { worker_timeout, drain_timeout, awaited: Vec::new() }
    }
}

/// Routes requests to decode workers until `stop` is cancelled, and then drains.
pub fn serve(listener: Listener, options: &ServeOptions, stop: &Stop) -> Result<(), Error> {
    host(listener, options, stop, |hub| watch::pages(Fleet::new(hub.clone(), None), None))
}

/// The same, with the `pages` that are made for its hub.
pub(crate) fn host(
    listener: Listener,
    options: &ServeOptions,
    stop: &Stop,
    pages: impl FnOnce(&Hub) -> Pages,
) -> Result<(), Error> {
    let ServeOptions { worker_timeout, drain_timeout, awaited } = options.clone();
    FleetOptions { worker_timeout, ..FleetOptions::default() }.check()?;
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get() / 4).clamp(1, MOST_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let runtime = runtime.map_err(unserved)?;
    let served = runtime.block_on(async {
        let hub = Hub::new(worker_timeout, &awaited, Weak::new());
        let site = Site { training: None, hub: hub.clone(), pages: pages(&hub), awaited, worker_timeout };
        let open = site.open(listener)?;
        stop.cancelled().await;
        hub.drain(drain_timeout, false).await;
        open.close().await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}
