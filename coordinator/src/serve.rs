//! A coordinator without a run.

use std::time::Duration;

use brood_gateway::{Gateway, Listener, Routes, RunningServer, cannot_serve};
use brood_proto::{Error, Stop};

use crate::options::FleetOptions;
use crate::service;
use crate::status::Fleet;

/// Writing answers takes little work, and more threads would only pass the router's lock around.
const MAX_THREADS: usize = 4;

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

/// Routes requests to decode workers and serves `pages` until `stop` is cancelled, and then drains.
pub fn serve(
    listener: Listener,
    options: &ServeOptions,
    stop: &Stop,
    pages: impl FnOnce(Fleet) -> Routes,
) -> Result<(), Error> {
    let ServeOptions { worker_timeout, drain_timeout, awaited } = options.clone();
    FleetOptions { worker_timeout, ..FleetOptions::default() }.check()?;
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get() / 4).clamp(1, MAX_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let runtime = runtime.map_err(cannot_serve)?;
    let served = runtime.block_on(async {
        let gateway = Gateway::new(worker_timeout, &awaited, Box::new(|_| false));
        let fleet = Fleet::new(gateway.clone(), None);
        let routes = service::routes(None, fleet.clone(), pages(fleet));
        let server = RunningServer::start(listener, &gateway, routes, awaited)?;
        stop.cancelled().await;
        gateway.drain(drain_timeout, false).await;
        server.close().await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}
