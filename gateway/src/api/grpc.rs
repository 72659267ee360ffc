//! The `Generator` service.

use brood_proto::wire::{GenerateRequest, GenerateResponse, ListModelsRequest, ListModelsResponse, generator_server};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status};

use crate::handle::Gateway;
use crate::router::Delivery;

pub(crate) struct Generator(pub Gateway);

#[tonic::async_trait]
impl generator_server::Generator for Generator {
    type GenerateStream = BoxStream<'static, Result<GenerateResponse, Status>>;

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        let reply = self.0.submit(request.into_inner(), Delivery::Stream)?.map_err(Status::from);
        Ok(Response::new(reply.map_ok(|responses| stream::iter(responses).map(Ok)).try_flatten().boxed()))
    }

    async fn list_models(&self, _: Request<ListModelsRequest>) -> Result<Response<ListModelsResponse>, Status> {
        Ok(Response::new(ListModelsResponse { models: self.0.models() }))
    }
}
