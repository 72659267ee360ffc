//! Dials a coordinator, with TLS, credentials and keepalive.

use std::path::PathBuf;
use std::time::Duration;

use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request};

use crate::error::Error;
use crate::secret::Secret;
use crate::server::Server;
use crate::wire::coordinator_client::CoordinatorClient;
use crate::wire::{FRAME_BYTES, MAX_ORDER_BYTES, Status, StatusRequest, WINDOW_BYTES};

/// How long a coordinator may take to accept a connection or to answer a ping.
const TIMEOUT: Duration = Duration::from_secs(6);
const PING_INTERVAL: Duration = Duration::from_secs(2);

/// What a worker or a client proves, and what it trusts.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// The worker's token, or the client's key.
    pub secret: Option<Secret>,
    /// A PEM file with the authority that signed the coordinator's certificate. It turns TLS on.
    pub tls_ca: Option<PathBuf>,
}

/// A connection to a coordinator, for any of its services.
pub type Connection = InterceptedService<Channel, Credentials>;

/// A client of the `Coordinator` service.
pub type Client = CoordinatorClient<Connection>;

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, tonic::Status> {
        if let Some(secret) = &self.secret {
            secret.add_to(request.metadata_mut());
        }
        Ok(request)
    }
}

impl Credentials {
    /// [Dials](Self::dial) the `Coordinator` service.
    pub async fn connect(&self, server: &Server) -> Result<Client, Error> {
        Ok(CoordinatorClient::new(self.dial(server).await?).max_decoding_message_size(MAX_ORDER_BYTES))
    }

    /// Dials once. After [`Error::Failure`] another try may work.
    pub async fn dial(&self, server: &Server) -> Result<Connection, Error> {
        if matches!(server, Server::Secure(_)) && self.tls_ca.is_none() {
            return Err(Error::Usage(format!(
                "{server} uses TLS; pass --tls-ca with the authority that signed its certificate"
            )));
        }
        let address = server.address()?;
        let endpoint = self.endpoint(&address)?;
        let unreachable = |cause: String| Error::Failure(format!("cannot reach {address}: {cause}"));
        let channel = tokio::time::timeout(TIMEOUT, endpoint.connect())
            .await
            .map_err(|_| unreachable("no answer".into()))?
            .map_err(|error| match describe(&error) {
                cause if cause.contains("CaUsedAsEndEntity") => Error::Usage(format!(
                    "cannot trust {address}: it serves an authority's certificate; \
     make its own with basicConstraints=CA:FALSE"
                )),
                cause if cause.contains("invalid peer certificate") => {
                    Error::Usage(format!("cannot trust {address}: {cause}; check --tls-ca and the host's name"))
                }
                cause => unreachable(cause),
            })?;
        Ok(InterceptedService::new(channel, self.clone()))
    }

    fn endpoint(&self, address: &str) -> Result<Endpoint, Error> {
        let scheme = if self.tls_ca.is_some() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
            .map_err(|_| Error::Usage(format!("{address:?} is not a HOST:PORT")))?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(TIMEOUT);
        let Some(path) = &self.tls_ca else { return Ok(endpoint) };
        let unusable = |cause: String| Error::Usage(format!("cannot use --tls-ca {}: {cause}", path.display()));
        let pem = std::fs::read_to_string(path).map_err(|error| unusable(error.to_string()))?;
        if !pem.contains("BEGIN CERTIFICATE") {
            return Err(unusable("it holds no PEM certificate".into()));
        }
        let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)).domain_name(host);
        endpoint.tls_config(tls).map_err(|error| unusable(describe(&error)))
    }
}

/// The root cause of a transport's error, which says more than the layers around it.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    root.downcast_ref::<tonic::Status>().map_or_else(|| root.to_string(), |status| status.message().to_owned())
}

pub(crate) fn client_runtime() -> Result<tokio::runtime::Runtime, Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| Error::Failure(error.to_string()))
}

/// Asks a coordinator about its run and its workers.
pub fn status(server: &Server, credentials: &Credentials) -> Result<Status, Error> {
    client_runtime()?.block_on(async {
        let mut client = credentials.connect(server).await?;
        match tokio::time::timeout(TIMEOUT, client.get_status(StatusRequest {})).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(error)) if error.code() == Code::Unauthenticated => Err(Error::Usage(describe(&error))),
            Ok(Err(error)) => Err(Error::Failure(format!(
                "no status from {server}: {}; if it uses TLS, pass --tls-ca",
                describe(&error)
            ))),
            Err(_) => Err(Error::Failure(format!("no status from {server}: no answer"))),
        }
    })
}
