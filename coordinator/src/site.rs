//! All that one port carries: the workers' sessions, the clients' APIs, the health checks and the pages.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use brood_proto::wire::coordinator_server::CoordinatorServer;
use brood_proto::wire::decoding_server::DecodingServer;
use brood_proto::wire::generator_server::{self, GeneratorServer};
use brood_proto::wire::{DESCRIPTORS, FRAME_BYTES, MAX_REPORT_BYTES, WINDOW_BYTES};
use brood_proto::{Error, Stop};
use futures_util::StreamExt;
use tokio::task::JoinSet;
use tonic::server::NamedService;
use tonic::transport::Server;
use tonic_health::ServingStatus;

use crate::guard::{Guard, Role};
use crate::listener::Listener;
use crate::service::{Service, Training};
use crate::serving::limits::BODY_BYTES;
use crate::serving::{Hub, Reason, Sessions};
use crate::{accept, api};

/// At the end, workers and clients get this long to read what is left and hang up.
pub(crate) const LINGER: Duration = Duration::from_millis(1500);

/// The calls at once on one HTTP/2 connection, which a gRPC client or a proxy shares among all its requests.
const STREAMS: u32 = 1024;

/// HTTP routes beside the API's.
#[derive(Default)]
pub(crate) struct Pages {
    /// Open to all.
    pub public: Router,
    /// For those who may act as clients.
    pub private: Router,
}

pub(crate) struct Site {
    /// Without it, the coordinator only serves.
    pub training: Option<Training>,
    pub hub: Hub,
    pub pages: Pages,
    /// `/health` fails while one of these models has no worker.
    pub awaited: Vec<String>,
    pub worker_timeout: Duration,
}

/// A site that is being served.
pub(crate) struct Open {
    servers: JoinSet<Result<(), tonic::transport::Error>>,
    closing: Stop,
}

pub(crate) fn unserved(error: impl std::fmt::Display) -> Error {
    Error::Failure(format!("cannot serve: {error}"))
}

/// The path that matches every method of a gRPC service.
fn methods<S: NamedService>(_: &S) -> String {
    format!("/{}/{{*method}}", S::NAME)
}

impl Site {
    /// Serves on each of the listener's sockets, in the runtime that calls this.
    pub fn open(self, listener: Listener) -> Result<Open, Error> {
        accept::allow_many_connections();
        tokio::spawn(self.hub.clone().keep_time());
        // Heartbeats notice a silent worker first. Pings only free its socket afterwards.
        let patience = self.worker_timeout.clamp(Duration::from_secs(20), Duration::from_secs(86_400));
        let mut server = Server::builder()
            .accept_http1(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(STREAMS)
            .http2_keepalive_interval(Some(Duration::from_secs(20)))
            .http2_keepalive_timeout(Some(patience));
        let (routes, mut servers, closing) = (self.routes(&listener.guard)?, JoinSet::new(), Stop::new());
        for (socket, tls) in listener.sockets {
            let socket = accept::prepare(socket).map_err(unserved)?;
            let (router, closed) = (server.add_routes(routes.clone().into()), closing.clone().cancelled_owned());
            match tls {
                Some(tls) => {
                    let incoming = accept::encrypted(socket, tls).map(Ok::<_, Infallible>);
                    servers.spawn(router.serve_with_incoming_shutdown(incoming, closed))
                }
                None => {
                    let incoming = accept::plain(socket).map(Ok::<_, Infallible>);
                    servers.spawn(router.serve_with_incoming_shutdown(incoming, closed))
                }
            };
        }
        Ok(Open { servers, closing })
    }

    fn routes(self, guard: &Guard) -> Result<Router, Error> {
        let Self { training, hub, pages, awaited, .. } = self;
        let coordinator = CoordinatorServer::new(Service::new(training, hub.clone()));
        let coordinator = coordinator.max_decoding_message_size(MAX_REPORT_BYTES);
        let decoding = DecodingServer::new(Sessions(hub.clone())).max_decoding_message_size(MAX_REPORT_BYTES);
        let generator = GeneratorServer::new(api::Generator(hub.clone())).max_decoding_message_size(BODY_BYTES);
        let workers = Router::new()
            .route_service(&methods(&coordinator), coordinator.clone())
            .route_service(&methods(&decoding), decoding);
        let clients = api::routes(hub.clone())
            .route_service("/brood.v1.Coordinator/GetStatus", coordinator)
            .route_service(&methods(&generator), generator)
            .merge(pages.private);
        let unknown = |request: Request| {
            let message = format!("there is no {:.200}; the OpenAI API is under /v1", request.uri().path());
            api::refuse(request, Reason::UnknownRoute.because(message))
        };
        let guarded = guard.protect(Role::Worker, workers).merge(guard.protect(Role::Client, clients));
        Ok(guarded.merge(pages.public).merge(health(hub, awaited)).merge(reflection()?).fallback(unknown))
    }
}

fn health(hub: Hub, awaited: Vec<String>) -> Router {
    let ((reporter, service), draining) = (tonic_health::server::health_reporter(), hub.draining().clone());
    tokio::spawn(async move {
        reporter.set_service_status(generator_server::SERVICE_NAME, ServingStatus::Serving).await;
        draining.cancelled().await;
        for name in ["", generator_server::SERVICE_NAME] {
            reporter.set_service_status(name, ServingStatus::NotServing).await;
        }
    });
    let check = async move || match awaited.iter().all(|name| hub.model(name).is_ok()) {
        _ if hub.draining().is_cancelled() => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        true => (StatusCode::OK, "ok\n"),
    };
    Router::new().route("/health", axum::routing::get(check)).route_service(&methods(&service), service)
}

/// Older tools know only the second version.
fn reflection() -> Result<Router, Error> {
    let described = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let (newer, older) = (described().build_v1().map_err(unserved)?, described().build_v1alpha().map_err(unserved)?);
    Ok(Router::new().route_service(&methods(&newer), newer).route_service(&methods(&older), older))
}

impl Open {
    /// Takes no more connections, and gives the open ones a moment to end.
    pub async fn close(self) {
        self.closing.cancel();
        let _ = tokio::time::timeout(LINGER, self.servers.join_all()).await;
    }
}
