//! The gRPC service that training workers join. It hands all that they say to the driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Duration;

use brood_corpus::Corpus;
use brood_gateway::handshake::{check_protocol, disconnect_reason, first_message};
use brood_gateway::{Routes, all_methods};
use brood_proto::wire::coordinator_server::{Coordinator, CoordinatorServer};
use brood_proto::wire::{
    self, Bytes, CHUNK_BYTES, Chunk, Hello, MAX_QUEUED_ORDERS, MAX_REPORT_BYTES, Order, Report, StatusRequest, order,
    report,
};
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tonic::{Request, Response, Status, Streaming};

use crate::machine::{Input, WorkerId};
use crate::status::Fleet;

/// The workers that serve the run's model. Each spends a little of its time on copies, and every step waits for all.
const LIVE_WORKERS: usize = 2;

/// What the service hands to the driver.
pub(crate) enum DriverMessage {
    Session(WorkerId, Hello, Session),
    Input(Input),
    Warning(String),
    Status(oneshot::Sender<wire::Status>),
}

pub(crate) enum Outgoing {
    Order(order::Kind),
    Chunks(Bytes),
}

/// The driver's end of a worker's stream. Dropping it ends the session, once the orders are sent.
pub(crate) struct Session {
    pub orders: mpsc::Sender<Outgoing>,
    _reading: oneshot::Sender<()>,
}

/// The service's end of a run.
pub(crate) struct Training {
    messages: mpsc::Sender<DriverMessage>,
    datasets: Vec<Corpus>,
    sessions: AtomicU64,
    live_permits: Arc<Semaphore>,
    drain_timeout: Duration,
}

struct Service {
    training: Option<Training>,
    fleet: Fleet,
}

/// Adds the service to the `pages`. Without `training`, it refuses workers and only answers for the status.
pub(crate) fn routes(training: Option<Training>, fleet: Fleet, pages: Routes) -> Routes {
    let server = CoordinatorServer::new(Service { training, fleet }).max_decoding_message_size(MAX_REPORT_BYTES);
    Routes {
        public: pages.public,
        clients: pages.clients.route_service("/brood.v1.Coordinator/GetStatus", server.clone()),
        workers: pages.workers.route_service(&all_methods(&server), server),
    }
}

impl Service {
    fn training(&self) -> Result<&Training, Status> {
        let refusal = "it has no run, and only serves; give the worker a --model, or the coordinator --data and --out";
        self.training.as_ref().ok_or_else(|| Status::failed_precondition(refusal))
    }
}

impl Training {
    pub fn new(datasets: Vec<Corpus>, messages: mpsc::Sender<DriverMessage>, drain_timeout: Duration) -> Self {
        let live_permits = Semaphore::new(LIVE_WORKERS).into();
        Self { messages, datasets, sessions: AtomicU64::new(0), live_permits, drain_timeout }
    }

    async fn send_to_driver(&self, message: DriverMessage) -> Result<(), Status> {
        self.messages.send(message).await.map_err(|_| Status::unavailable("the coordinator is stopping"))
    }

    async fn handshake(&self, reports: &mut Streaming<Report>) -> Result<Hello, Status> {
        let Some(report::Kind::Hello(hello)) = first_message(reports).await?.kind else {
            return Err(Status::invalid_argument("a session must open with Hello"));
        };
        if let Err(refusal) = check_protocol(&hello) {
            self.send_to_driver(DriverMessage::Warning(format!("refused a worker: {refusal}"))).await?;
            return Err(Status::failed_precondition(refusal));
        }
        Ok(hello)
    }

    /// The driver's orders, and the one to serve the run's model once a permit is free. The stream keeps the permit.
    fn with_live(&self, mut orders: mpsc::Receiver<Outgoing>) -> impl Stream<Item = Outgoing> + use<> {
        let mut claim = Box::pin(self.live_permits.clone().acquire_owned());
        let mut permit = None;
        let drain_millis = self.drain_timeout.as_millis().try_into().unwrap_or(u64::MAX);
        stream::poll_fn(move |context| match orders.poll_recv(context) {
            Poll::Pending if permit.is_none() => claim.as_mut().poll(context).map(|claimed| {
                permit = Some(claimed);
                Some(Outgoing::Order(order::Kind::ServeLive(drain_millis)))
            }),
            polled => polled,
        })
    }
}

async fn forward(id: WorkerId, mut reports: Streaming<Report>, messages: mpsc::Sender<DriverMessage>) {
    let reason = loop {
        match reports.message().await {
            Ok(Some(Report { kind: Some(kind) })) => {
                if messages.send(DriverMessage::Input(Input::Report(id, kind))).await.is_err() {
                    return;
                }
            }
            Ok(Some(Report { kind: None })) => break "it sent a malformed message of no known kind".to_owned(),
            ended => break disconnect_reason(ended.err()),
        }
    };
    let _ = messages.send(DriverMessage::Input(Input::Left(id, reason))).await;
}

#[tonic::async_trait]
impl Coordinator for Service {
    type JoinStream = BoxStream<'static, Result<Order, Status>>;
    type FetchStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn join(&self, request: Request<Streaming<Report>>) -> Result<Response<Self::JoinStream>, Status> {
        let training = self.training()?;
        let mut reports = request.into_inner();
        let hello = training.handshake(&mut reports).await?;
        let id = WorkerId(training.sessions.fetch_add(1, Ordering::Relaxed));
        let (orders, outgoing) = mpsc::channel(MAX_QUEUED_ORDERS);
        let (reading, ended) = oneshot::channel();
        training.send_to_driver(DriverMessage::Session(id, hello, Session { orders, _reading: reading })).await?;
        let forwarding = forward(id, reports, training.messages.clone());
        tokio::spawn(async {
            tokio::select! { () = forwarding => {}, _ = ended => {} }
        });
        let orders = training.with_live(outgoing).flat_map(|item| match item {
            Outgoing::Order(order) => stream::iter([order]).left_stream(),
            Outgoing::Chunks(bytes) => stream::iter(wire::chunks(bytes).map(order::Kind::Chunk)).right_stream(),
        });
        Ok(Response::new(orders.map(|kind| Ok(kind.into())).boxed()))
    }

    async fn fetch(&self, request: Request<wire::Dataset>) -> Result<Response<Self::FetchStream>, Status> {
        let wanted = &request.get_ref().hash;
        let dataset = self.training()?.datasets.iter().find(|dataset| *wanted == dataset.hash().0[..]);
        let dataset = dataset.ok_or_else(|| Status::not_found("the run has no data set of that hash"))?.clone();
        let length = dataset.as_ref().len();
        // Reading a memory map may wait for the disk, which this thread must not.
        let reads = stream::iter((0..length).step_by(CHUNK_BYTES)).then(move |start| {
            let dataset = dataset.clone();
            let end = length.min(start + CHUNK_BYTES);
            tokio::task::spawn_blocking(move || Chunk { bytes: Bytes::copy_from_slice(&dataset.as_ref()[start..end]) })
        });
        Ok(Response::new(reads.map(|read| read.map_err(|_| Status::internal("cannot read the data set"))).boxed()))
    }

    async fn get_status(&self, _: Request<StatusRequest>) -> Result<Response<wire::Status>, Status> {
        let status = self.fleet.run_status().await;
        let mut status = status.ok_or_else(|| Status::unavailable("the coordinator is stopping"))?;
        self.fleet.gateway().describe(&mut status);
        Ok(Response::new(status))
    }
}
