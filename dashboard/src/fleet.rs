//! What only a running coordinator knows: its workers' health, and the models that it serves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use brood_coordinator::{Fleet, MetricsTable, Viewers};
use brood_gateway::Gateway;
use brood_proto::{Status, WorkerStatus};
use tokio::sync::Mutex;

/// A status costs the state machine's thread a look at every worker, so all who ask within this time share one.
const CACHE_TIME: Duration = Duration::from_millis(500);

/// The fleet at one moment.
pub(super) struct FleetStatus {
    /// Its `workers` are those that train, though they may serve `live` too. In both lists the unhealthy come first.
    pub status: Status,
    pub decoders: Vec<WorkerStatus>,
}

pub(super) struct CachedFleet {
    fleet: Fleet,
    latest: Mutex<Option<(Instant, Arc<FleetStatus>)>>,
}

impl CachedFleet {
    pub fn new(fleet: Fleet) -> Self {
        Self { fleet, latest: Mutex::default() }
    }

    pub fn metrics_table(&self) -> Option<&MetricsTable> {
        self.fleet.run().map(|run| &run.metrics)
    }

    pub fn viewers(&self) -> Option<&Viewers> {
        self.fleet.run().map(|run| &run.viewers)
    }

    pub fn gateway(&self) -> &Gateway {
        self.fleet.gateway()
    }

    /// `None` once the coordinator is stopping.
    pub async fn status(&self) -> Option<Arc<FleetStatus>> {
        let mut latest = self.latest.lock().await;
        if latest.as_ref().is_none_or(|(taken, _)| taken.elapsed() > CACHE_TIME) {
            let mut status = self.fleet.run_status().await?;
            let trainers = status.workers.len();
            self.gateway().describe(&mut status);
            let mut decoders = status.workers.split_off(trainers);
            for workers in [&mut status.workers, &mut decoders] {
                workers.sort_by_key(|worker| worker.health == "healthy");
            }
            *latest = Some((Instant::now(), Arc::new(FleetStatus { status, decoders })));
        }
        latest.as_ref().map(|(_, status)| status.clone())
    }
}
