//! What a running coordinator shows of itself, to gRPC clients and to pages.

use std::path::PathBuf;

use brood_gateway::{Gateway, Routes};
use brood_proto::Status;
use tokio::sync::{mpsc, oneshot};

use crate::metrics::MetricsTable;
use crate::service::DriverMessage;
use crate::viewers::Viewers;

/// Makes the HTTP routes that show a fleet, such as the dashboard's.
pub type Pages = fn(Fleet) -> Routes;

/// A read-only view of a running coordinator.
#[derive(Clone)]
pub struct Fleet {
    gateway: Gateway,
    run: Option<LiveRun>,
}

/// The run of a running coordinator.
#[derive(Clone)]
pub struct LiveRun {
    /// Its folder.
    pub dir: PathBuf,
    /// The metrics that it reports. They are known before it starts, and so before its folder can say.
    pub metrics: MetricsTable,
    /// The pages that show it.
    pub viewers: Viewers,
    pub(crate) driver: mpsc::Sender<DriverMessage>,
}

impl Fleet {
    pub(crate) fn new(gateway: Gateway, run: Option<LiveRun>) -> Self {
        Self { gateway, run }
    }

    /// It knows the decode workers and their models.
    pub fn gateway(&self) -> &Gateway {
        &self.gateway
    }

    /// `None` if the coordinator only serves.
    pub fn run(&self) -> Option<&LiveRun> {
        self.run.as_ref()
    }

    /// The run and its training workers, or `None` once the coordinator is stopping.
    pub async fn run_status(&self) -> Option<Status> {
        let Some(run) = &self.run else { return Some(Status { phase: "serving".into(), ..Status::default() }) };
        let (ask, answer) = oneshot::channel();
        run.driver.send(DriverMessage::Status(ask)).await.ok()?;
        answer.await.ok()
    }
}
