//! Asks a fleet for text, as blocking calls.

use tokio::runtime::Runtime;
use tonic::{Code, Status};

use crate::client::{Connection, Credentials, client_runtime, describe};
use crate::error::Error;
use crate::server::Server;
use crate::wire::generator_client::GeneratorClient;
use crate::wire::{GenerateRequest, GenerateResponse};

/// A connection to a coordinator's `Generator` service.
pub struct Generator {
    runtime: Runtime,
    client: GeneratorClient<Connection>,
    server: Server,
}

impl Generator {
    /// Dials once.
    pub fn connect(server: &Server, credentials: &Credentials) -> Result<Self, Error> {
        let runtime = client_runtime()?;
        let client = GeneratorClient::new(runtime.block_on(credentials.dial(server))?);
        Ok(Self { runtime, client, server: server.clone() })
    }

    /// The responses as they come. An answer that is cut short ends in an error, and dropping one cancels it.
    pub fn generate(
        &mut self,
        request: GenerateRequest,
    ) -> Result<impl Iterator<Item = Result<GenerateResponse, Error>>, Error> {
        let Self { runtime, client, server } = self;
        let opened = runtime.block_on(client.generate(request));
        let mut responses = opened.map_err(|status| explain(&status, server))?.into_inner();
        Ok(std::iter::from_fn(move || {
            runtime.block_on(responses.message()).map_err(|status| explain(&status, server)).transpose()
        }))
    }
}

fn explain(status: &Status, server: &Server) -> Error {
    let cause = describe(status);
    match status.code() {
        Code::InvalidArgument | Code::NotFound | Code::OutOfRange | Code::Unauthenticated => Error::Usage(cause),
        // The server's own refusals have no cause beneath them, and a broken connection has.
        _ if std::error::Error::source(status).is_none() => Error::Failure(cause),
        _ => Error::Failure(format!("lost {server}: {cause}; it has stopped, or it uses TLS and needs --tls-ca")),
    }
}
