//! All that one port carries: the workers' sessions, the clients' APIs, the health checks and the pages.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use brood_proto::wire::decoding_server::DecodingServer;
use brood_proto::wire::generator_server::{self, GeneratorServer};
use brood_proto::wire::{DESCRIPTORS, FRAME_BYTES, MAX_REPORT_BYTES, WINDOW_BYTES};
use brood_proto::{Error, Stop};
use futures_util::StreamExt;
use tokio::task::JoinSet;
use tonic::server::NamedService;
use tonic::transport::Server;
use tonic_health::ServingStatus;

use crate::auth::{AccessPolicy, Role};
use crate::decoding::DecodingService;
use crate::error::ErrorKind;
use crate::handle::Gateway;
use crate::limits::MAX_BODY_BYTES;
use crate::listener::Listener;
use crate::{accept, api};

/// At the end, workers and clients get this long to read what is left and hang up.
pub const LINGER: Duration = Duration::from_millis(1500);

/// The calls at once on one HTTP/2 connection, which a gRPC client or a proxy shares among all its requests.
const MAX_STREAMS: u32 = 1024;

/// The routes that a port carries besides the gateway's own, by who may use them.
#[derive(Default)]
pub struct Routes {
    /// Open to all.
    pub public: Router,
    /// For those who may act as clients.
    pub clients: Router,
    /// For those who may act as workers.
    pub workers: Router,
}

/// Serves a listener's sockets until it is closed.
pub struct RunningServer {
    sockets: JoinSet<Result<(), tonic::transport::Error>>,
    closing: Stop,
}

/// The error of a server that cannot start.
pub fn cannot_serve(error: impl std::fmt::Display) -> Error {
    Error::Failure(format!("cannot serve: {error}"))
}

/// The path that matches every method of a gRPC service.
pub fn all_methods<S: NamedService>(_: &S) -> String {
    format!("/{}/{{*method}}", S::NAME)
}

impl RunningServer {
    /// Serves in the runtime that calls this. `/health` fails while one of the `awaited` models has no worker.
    pub fn start(listener: Listener, gateway: &Gateway, more: Routes, awaited: Vec<String>) -> Result<Self, Error> {
        accept::allow_many_connections();
        tokio::spawn(gateway.clone().run_ticker());
        // Heartbeats notice a silent worker first. Pings only free its socket afterwards.
        let ping_timeout = gateway.worker_timeout().clamp(Duration::from_secs(20), Duration::from_secs(86_400));
        let mut server = Server::builder()
            .accept_http1(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .http2_keepalive_interval(Some(Duration::from_secs(20)))
            .http2_keepalive_timeout(Some(ping_timeout));
        let routes = all_routes(gateway, more, awaited, &listener.policy)?;
        let mut sockets = JoinSet::new();
        let closing = Stop::new();
        for (socket, tls) in listener.sockets {
            let socket = accept::prepare(socket).map_err(cannot_serve)?;
            let router = server.add_routes(routes.clone().into());
            let closed = closing.clone().cancelled_owned();
            match tls {
                Some(tls) => {
                    let incoming = accept::encrypted(socket, tls).map(Ok::<_, Infallible>);
                    sockets.spawn(router.serve_with_incoming_shutdown(incoming, closed))
                }
                None => {
                    let incoming = accept::plain(socket).map(Ok::<_, Infallible>);
                    sockets.spawn(router.serve_with_incoming_shutdown(incoming, closed))
                }
            };
        }
        Ok(Self { sockets, closing })
    }

    /// Takes no more connections, and gives the open ones a moment to end.
    pub async fn close(self) {
        self.closing.cancel();
        let _ = tokio::time::timeout(LINGER, self.sockets.join_all()).await;
    }
}

fn all_routes(gateway: &Gateway, more: Routes, awaited: Vec<String>, policy: &AccessPolicy) -> Result<Router, Error> {
    let decoding = DecodingServer::new(DecodingService(gateway.clone())).max_decoding_message_size(MAX_REPORT_BYTES);
    let generator = GeneratorServer::new(api::Generator(gateway.clone())).max_decoding_message_size(MAX_BODY_BYTES);
    let workers = more.workers.route_service(&all_methods(&decoding), decoding);
    let clients = api::routes(gateway.clone()).route_service(&all_methods(&generator), generator).merge(more.clients);
    let unknown = |request: Request| {
        let message = format!("there is no {:.200}; the OpenAI API is under /v1", request.uri().path());
        api::refuse(request, ErrorKind::UnknownRoute.with_message(message))
    };
    let protected = policy.protect(Role::Worker, workers).merge(policy.protect(Role::Client, clients));
    Ok(protected.merge(more.public).merge(health(gateway.clone(), awaited)).merge(reflection()?).fallback(unknown))
}

fn health(gateway: Gateway, awaited: Vec<String>) -> Router {
    let (reporter, service) = tonic_health::server::health_reporter();
    let draining = gateway.draining().clone();
    tokio::spawn(async move {
        reporter.set_service_status(generator_server::SERVICE_NAME, ServingStatus::Serving).await;
        draining.cancelled().await;
        for name in ["", generator_server::SERVICE_NAME] {
            reporter.set_service_status(name, ServingStatus::NotServing).await;
        }
    });
    let check = async move || {
        if gateway.draining().is_cancelled() {
            (StatusCode::SERVICE_UNAVAILABLE, "stopping\n")
        } else if awaited.iter().any(|name| gateway.model(name).is_err()) {
            (StatusCode::SERVICE_UNAVAILABLE, "starting\n")
        } else {
            (StatusCode::OK, "ok\n")
        }
    };
    Router::new().route("/health", axum::routing::get(check)).route_service(&all_methods(&service), service)
}

/// Older tools know only the second version.
fn reflection() -> Result<Router, Error> {
    let described = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let newer = described().build_v1().map_err(cannot_serve)?;
    let older = described().build_v1alpha().map_err(cannot_serve)?;
    Ok(Router::new().route_service(&all_methods(&newer), newer).route_service(&all_methods(&older), older))
}
