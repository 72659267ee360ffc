//! What clients call: OpenAI's HTTP API, and the `Generator` gRPC service.

mod chat;
mod errors;
mod fields;
mod grpc;
mod logprobs;
mod request;
mod response;
mod routes;
mod sampling;
mod tokenizer;

pub(crate) use self::errors::refuse;
pub(crate) use self::grpc::Generator;
pub(crate) use self::routes::routes;

/// The two endpoints that generate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Endpoint {
    Completions,
    Chat,
}
