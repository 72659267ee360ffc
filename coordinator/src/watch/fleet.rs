//! What only a running coordinator knows: its workers' health, and the models that it serves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use brood_proto::{Status, WorkerStatus};
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::service::Arrival;
use crate::serving::Hub;

/// A status costs the machine's thread a look at every worker, so all who ask within this time share one.
const FRESH: Duration = Duration::from_millis(500);

/// The fleet at one moment.
pub(super) struct Roster {
    /// Its `workers` are those that train, though they may serve `live` too. In both lists the unhealthy come first.
    pub status: Status,
    pub decoders: Vec<WorkerStatus>,
}

pub(crate) struct Fleet {
    pub(super) hub: Hub,
    /// The way to the run's machine, if there is a run.
    machine: Option<mpsc::Sender<Arrival>>,
    latest: Mutex<Option<(Instant, Arc<Roster>)>>,
}

impl Fleet {
    pub fn new(hub: Hub, machine: Option<mpsc::Sender<Arrival>>) -> Self {
        Self { hub, machine, latest: Mutex::default() }
    }

    /// `None` once the coordinator is stopping.
    pub(super) async fn roster(&self) -> Option<Arc<Roster>> {
        let mut latest = self.latest.lock().await;
        if latest.as_ref().is_none_or(|(taken, _)| taken.elapsed() > FRESH) {
            let mut status = self.run_status().await?;
            let trainers = status.workers.len();
            self.hub.describe(&mut status);
            let mut decoders = status.workers.split_off(trainers);
            for workers in [&mut status.workers, &mut decoders] {
                workers.sort_by_key(|worker| worker.health == "healthy");
            }
            *latest = Some((Instant::now(), Arc::new(Roster { status, decoders })));
        }
        latest.as_ref().map(|(_, roster)| roster.clone())
    }

    async fn run_status(&self) -> Option<Status> {
        let Some(machine) = &self.machine else { return Some(Status { phase: "serving".into(), ..Status::default() }) };
        let (ask, answer) = oneshot::channel();
        machine.send(Arrival::Status(ask)).await.ok()?;
        answer.await.ok()
    }
}
