//! The gRPC service and the HTTP routes. They check credentials, and hand everything else to the driver.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use brood_corpus::Corpus;
use brood_proto::wire::coordinator_server::{Coordinator, CoordinatorServer};
use brood_proto::wire::{
    self, Bytes, CHUNK_BYTES, Chunk, FRAME_BYTES, Hello, MAX_QUEUED_ORDERS, MAX_REPORT_BYTES, Order, PROTOCOL, Report,
    StatusRequest, WINDOW_BYTES, order, report,
};
use brood_proto::{Secret, Stop, describe};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tonic::service::Routes;
use tonic::transport::Server;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::accept;
use crate::listener::Listener;
use crate::machine::{Input, WorkerId, printable};

const HELLO_TIME: Duration = Duration::from_secs(10);

/// What the service hands to the driver.
pub(crate) enum Arrival {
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

struct Service {
    arrivals: mpsc::Sender<Arrival>,
    texts: Vec<Corpus>,
    token: Option<Secret>,
    api_key: Option<Secret>,
    sessions: AtomicU64,
}

/// Serves on each of the listener's sockets until `closing`, and then until the open streams end.
pub(crate) fn serve(
    listener: Listener,
    texts: Vec<Corpus>,
    arrivals: mpsc::Sender<Arrival>,
    worker_timeout: Duration,
    closing: &Stop,
) -> std::io::Result<JoinSet<Result<(), tonic::transport::Error>>> {
    accept::allow_many_connections();
    let Listener { sockets, token, api_key, .. } = listener;
    let service = Service { arrivals, texts, token, api_key, sessions: AtomicU64::new(0) };
    let grpc = Routes::new(CoordinatorServer::new(service).max_decoding_message_size(MAX_REPORT_BYTES));
    let routes = grpc.into_axum_router().route("/health", axum::routing::get(async || "ok\n"));
    // Heartbeats notice a silent worker first. Pings only free its socket afterwards.
    let mut server = Server::builder()
        .accept_http1(true)
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(32)
        .http2_keepalive_interval(Some(Duration::from_secs(20)))
        .http2_keepalive_timeout(Some(worker_timeout.clamp(Duration::from_secs(20), Duration::from_secs(86_400))));
    let mut tasks = JoinSet::new();
    for (socket, tls) in sockets {
        let socket = accept::prepare(socket)?;
        let (router, closed) = (server.add_routes(routes.clone().into()), closing.clone().cancelled_owned());
        match tls {
            Some(tls) => {
                let incoming = accept::encrypted(socket, tls).map(Ok::<_, Infallible>);
                tasks.spawn(router.serve_with_incoming_shutdown(incoming, closed))
            }
            None => {
                tasks.spawn(router.serve_with_incoming_shutdown(accept::plain(socket).map(Ok::<_, Infallible>), closed))
            }
        };
    }
    Ok(tasks)
}

impl Service {
    fn check_worker<T>(&self, request: &Request<T>) -> Result<(), Status> {
        if self.token.as_ref().is_some_and(|token| !token.proved_by(request.metadata())) {
            return Err(Status::unauthenticated("the token is missing or wrong; set BROOD_TOKEN to the coordinator's"));
        }
        Ok(())
    }

    /// A worker's token opens the status too, and is what guards it where there is no key.
    fn check_client<T>(&self, request: &Request<T>) -> Result<(), Status> {
        let mut secrets = self.api_key.iter().chain(&self.token).peekable();
        if secrets.peek().is_some() && !secrets.any(|secret| secret.proved_by(request.metadata())) {
            let name = if self.api_key.is_some() { "BROOD_API_KEY" } else { "BROOD_TOKEN" };
            return Err(Status::unauthenticated(format!(
                "the key is missing or wrong; set {name} to the coordinator's"
            )));
        }
        Ok(())
    }

    async fn hand_over(&self, arrival: Arrival) -> Result<(), Status> {
        self.arrivals.send(arrival).await.map_err(|_| Status::unavailable("the coordinator is stopping"))
    }

    async fn greet(&self, reports: &mut Streaming<Report>) -> Result<Hello, Status> {
        let first = tokio::time::timeout(HELLO_TIME, reports.message()).await;
        let first = first.map_err(|_| Status::deadline_exceeded("no Hello came"))??;
        let Some(report::Kind::Hello(hello)) = first.and_then(|report| report.kind) else {
            return Err(Status::invalid_argument("a session must open with Hello"));
        };
        if hello.protocol != PROTOCOL {
            let refusal = format!(
                "{} speaks protocol version {}, but the coordinator speaks version {PROTOCOL}; \
                 run the same release of brood on both",
                printable(&hello.name),
                hello.protocol
            );
            self.hand_over(Arrival::Warning(format!("refused a worker: {refusal}"))).await?;
            return Err(Status::failed_precondition(refusal));
        }
        Ok(hello)
    }
}

async fn forward(id: WorkerId, mut reports: Streaming<Report>, arrivals: mpsc::Sender<Arrival>) {
    let reason = loop {
        match reports.message().await {
            Ok(Some(Report { kind: Some(kind) })) => {
                if arrivals.send(Arrival::Input(Input::Report(id, kind))).await.is_err() {
                    return;
                }
            }
            Ok(Some(Report { kind: None })) => break "it sent a malformed message of no known kind".to_owned(),
            Err(error) if error.code() == Code::OutOfRange || error.message().contains("decode") => {
                break format!("it sent a malformed message: {}", printable(&describe(&error)));
            }
            Ok(None) | Err(_) => break "its connection closed".to_owned(),
        }
    };
    let _ = arrivals.send(Arrival::Input(Input::Left(id, reason))).await;
}

#[tonic::async_trait]
impl Coordinator for Service {
    type JoinStream = BoxStream<'static, Result<Order, Status>>;
    type FetchStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn join(&self, request: Request<Streaming<Report>>) -> Result<Response<Self::JoinStream>, Status> {
        self.check_worker(&request)?;
        let mut reports = request.into_inner();
        let hello = self.greet(&mut reports).await?;
        let id = WorkerId(self.sessions.fetch_add(1, Ordering::Relaxed));
        let ((orders, mut outgoing), (reading, ended)) = (mpsc::channel(MAX_QUEUED_ORDERS), oneshot::channel());
        self.hand_over(Arrival::Session(id, hello, Session { orders, _reading: reading })).await?;
        let forwarding = forward(id, reports, self.arrivals.clone());
        tokio::spawn(async {
            tokio::select! { () = forwarding => {}, _ = ended => {} }
        });
        let orders = stream::poll_fn(move |context| outgoing.poll_recv(context)).flat_map(|item| {
            let (order, bytes) = match item {
                Outgoing::Order(order) => (Some(order), Bytes::new()),
                Outgoing::Chunks(bytes) => (None, bytes),
            };
            stream::iter(wire::chunks(bytes).map(order::Kind::Chunk).chain(order))
        });
        Ok(Response::new(orders.map(|kind| Ok(kind.into())).boxed()))
    }

    async fn fetch(&self, request: Request<wire::Text>) -> Result<Response<Self::FetchStream>, Status> {
        self.check_worker(&request)?;
        let text = self.texts.iter().find(|text| request.get_ref().hash == text.hash().0[..]);
        let text = text.ok_or_else(|| Status::not_found("the run has no text of that hash"))?.clone();
        let length = text.as_ref().len();
        // Reading a memory map may wait for the disk, which this thread must not.
        let chunks = stream::iter((0..length).step_by(CHUNK_BYTES)).then(move |at| {
            let text = text.clone();
            tokio::task::spawn_blocking(move || {
                Bytes::copy_from_slice(&text.as_ref()[at..length.min(at + CHUNK_BYTES)])
            })
        });
        let chunks =
            chunks.map(|read| read.map(|bytes| Chunk { bytes }).map_err(|_| Status::internal("cannot read the text")));
        Ok(Response::new(chunks.boxed()))
    }

    async fn get_status(&self, request: Request<StatusRequest>) -> Result<Response<wire::Status>, Status> {
        self.check_client(&request)?;
        let (ask, answer) = oneshot::channel();
        self.hand_over(Arrival::Status(ask)).await?;
        answer.await.map(Response::new).map_err(|_| Status::unavailable("the coordinator is stopping"))
    }
}
