//! What a running coordinator shows of itself, to gRPC clients and to pages.

use std::path::{Path, PathBuf};

use brood_gateway::{Gateway, Routes};
use brood_proto::Status;
use tokio::sync::{mpsc, oneshot};

use crate::service::Arrival;

/// Makes the HTTP routes that show a fleet, such as the dashboard's.
pub type Pages = fn(Fleet) -> Routes;

/// A read-only view of a running coordinator.
#[derive(Clone)]
pub struct Fleet {
    gateway: Gateway,
    /// The run's folder and the way to its state machine, if there is a run.
    run: Option<(PathBuf, mpsc::Sender<Arrival>)>,
}

impl Fleet {
    pub(crate) fn new(gateway: Gateway, run: Option<(PathBuf, mpsc::Sender<Arrival>)>) -> Self {
        Self { gateway, run }
    }

    /// It knows the decode workers and their models.
    pub fn gateway(&self) -> &Gateway {
        &self.gateway
    }

    /// The folder of the run, if there is one.
    pub fn run_dir(&self) -> Option<&Path> {
        self.run.as_ref().map(|(dir, _)| dir.as_path())
    }

    /// The run and its training workers, or `None` once the coordinator is stopping.
    pub async fn run_status(&self) -> Option<Status> {
        let Some((_, driver)) = &self.run else { return Some(Status { phase: "serving".into(), ..Status::default() }) };
        let (ask, answer) = oneshot::channel();
        driver.send(Arrival::Status(ask)).await.ok()?;
        answer.await.ok()
    }
}
