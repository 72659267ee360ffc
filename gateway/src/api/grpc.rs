//! The `Generator` service.

use brood_proto::wire::{
    DetokenizeRequest, DetokenizeResponse, GenerateRequest, GenerateResponse, ListModelsRequest, ListModelsResponse,
    TokenizeRequest, TokenizeResponse, TokenizerInfo, TokenizerInfoRequest, generator_server, lookup, lookup_result,
};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status};

use crate::handle::Gateway;
use crate::router::Delivery;

pub(crate) struct Generator(pub Gateway);

fn wrong_kind() -> Status {
    Status::internal("the worker answered another question")
}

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

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Result<Response<TokenizeResponse>, Status> {
        match self.0.look_up(lookup::Kind::Tokenize(request.into_inner())).await? {
            lookup_result::Kind::Tokens(tokens) => Ok(Response::new(tokens)),
            _ => Err(wrong_kind()),
        }
    }

    async fn detokenize(&self, request: Request<DetokenizeRequest>) -> Result<Response<DetokenizeResponse>, Status> {
        match self.0.look_up(lookup::Kind::Detokenize(request.into_inner())).await? {
            lookup_result::Kind::Text(text) => Ok(Response::new(text)),
            _ => Err(wrong_kind()),
        }
    }

    async fn get_tokenizer_info(
        &self,
        request: Request<TokenizerInfoRequest>,
    ) -> Result<Response<TokenizerInfo>, Status> {
        match self.0.look_up(lookup::Kind::Info(request.into_inner())).await? {
            lookup_result::Kind::Info(info) => Ok(Response::new(info)),
            _ => Err(wrong_kind()),
        }
    }
}
