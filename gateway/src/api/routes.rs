//! OpenAI's routes under `/v1`, and those of the tokenizer.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use brood_proto::wire::{ServedModel, TokenizerInfoRequest, lookup};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::errors::{discard, json_response, refuse};
use super::request::ApiRequest;
use super::response::{ResponseWriter, unix_seconds};
use super::{Endpoint, tokenizer};
use crate::error::{ApiError, ErrorKind};
use crate::handle::{Gateway, ResponseStream};
use crate::limits::{MAX_BODY_BYTES, MAX_QUEUED_BYTES};
use crate::router::Delivery;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);

struct Api {
    gateway: Gateway,
    started: u64,
    /// A permit for each byte that bodies under way may take.
    uploads: Semaphore,
}

type Shared = State<Arc<Api>>;

pub(crate) fn routes(gateway: Gateway) -> Router {
    let wrong_method = |request: Request| {
        let message = format!("{} does not take {}", request.uri().path(), request.method());
        refuse(request, ErrorKind::WrongMethod.with_message(message))
    };
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(one_model))
        .route("/v1/completions", post(|api, request| generate(api, request, Endpoint::Completions)))
        .route("/v1/chat/completions", post(|api, request| generate(api, request, Endpoint::Chat)))
        .route("/tokenize", post(|api, request| look_up(api, request, tokenizer::read_tokenize)))
        .route("/detokenize", post(|api, request| look_up(api, request, tokenizer::read_detokenize)))
        .route("/tokenizer_info", get(tokenizer_info))
        .method_not_allowed_fallback(wrong_method)
        .with_state(Arc::new(Api { gateway, started: unix_seconds(), uploads: Semaphore::new(MAX_QUEUED_BYTES) }))
}

impl Api {
    fn describe(&self, model: &ServedModel) -> Value {
        json!({ "id": model.name, "object": "model", "created": self.started, "owned_by": "brood", "chat": model.chat })
    }

    async fn receive(&self, request: Request) -> Result<Vec<u8>, ApiError> {
        let late = |_| {
            ErrorKind::SlowClient.with_message(format!("the body took over {} s to arrive", UPLOAD_TIMEOUT.as_secs()))
        };
        tokio::time::timeout(UPLOAD_TIMEOUT, self.read_body(request.into_body())).await.map_err(late)?
    }

    async fn answer(&self, lookup: lookup::Kind) -> Result<Response, ApiError> {
        Ok(json_response(tokenizer::write(self.gateway.look_up(lookup).await?).to_string()))
    }

    async fn read_body(&self, body: Body) -> Result<Vec<u8>, ApiError> {
        let announced = body.size_hint().lower();
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        let mut permits = Vec::new();
        let error = loop {
            let Some(chunk) = chunks.next().await else { return Ok(bytes) };
            let chunk = chunk.map_err(|_| ErrorKind::Invalid.with_message("the body was cut short"))?;
            if announced.max((bytes.len() + chunk.len()) as u64) > MAX_BODY_BYTES as u64 {
                break ErrorKind::TooLarge.with_message(format!("a body may have {MAX_BODY_BYTES} bytes at most"));
            }
            let Ok(permit) = self.uploads.try_acquire_many(chunk.len() as u32) else {
                break ErrorKind::Busy.with_message("too many large requests are arriving at once; try again shortly");
            };
            match permits.first_mut() {
                None => permits.push(permit),
                Some(held) => held.merge(permit),
            }
            bytes.extend_from_slice(&chunk);
        };
        drop((bytes, permits));
        discard(chunks).await;
        Err(error)
    }
}

async fn list_models(State(api): Shared) -> Response {
    let models: Vec<_> = api.gateway.models().iter().map(|model| api.describe(model)).collect();
    json_response(json!({ "object": "list", "data": models }).to_string())
}

async fn one_model(State(api): Shared, name: Result<Path<String>, PathRejection>) -> Result<Response, ApiError> {
    let Path(name) = name.map_err(|_| ApiError::invalid_parameter("model", "must be UTF-8"))?;
    Ok(json_response(api.describe(&api.gateway.model(&name)?).to_string()))
}

async fn look_up(
    State(api): Shared,
    request: Request,
    read: fn(&[u8]) -> Result<lookup::Kind, ApiError>,
) -> Result<Response, ApiError> {
    let lookup = read(&api.receive(request).await?)?;
    api.answer(lookup).await
}

async fn tokenizer_info(
    State(api): Shared,
    query: Result<Query<HashMap<String, String>>, QueryRejection>,
) -> Result<Response, ApiError> {
    let Query(mut query) = query.map_err(|_| ApiError::invalid_parameter("model", "must be UTF-8"))?;
    api.answer(lookup::Kind::Info(TokenizerInfoRequest { model: query.remove("model").unwrap_or_default() })).await
}

/// The status waits for the first token, so that whatever goes wrong before that is an HTTP error.
async fn generate(State(api): Shared, request: Request, endpoint: Endpoint) -> Result<Response, ApiError> {
    let parsed = ApiRequest::read(&api.receive(request).await?, endpoint)?;
    let mut writer = ResponseWriter::new(&parsed, endpoint);
    let delivery = parsed.delivery;
    let mut reply = api.gateway.submit(parsed.request, delivery)?;
    let first = reply.next().await.transpose()?.unwrap_or_default();
    Ok(match delivery {
        Delivery::Whole => json_response(writer.whole(first)),
        Delivery::Stream => event_stream(writer.events(&first), writer, reply),
    })
}

fn event_stream(first: Vec<u8>, writer: ResponseWriter, reply: ResponseStream) -> Response {
    let rest = stream::unfold(Some((writer, reply)), async |open| {
        let (mut writer, mut reply) = open?;
        Some(match reply.next().await.transpose() {
            Ok(Some(responses)) => (writer.events(&responses), Some((writer, reply))),
            end => (writer.last_events(end.err().as_ref()), None),
        })
    });
    // The last header keeps nginx from holding tokens back.
    let headers = [
        (header::CONTENT_TYPE.as_str(), "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL.as_str(), "no-cache"),
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::from_stream(stream::iter([first]).chain(rest).map(Ok::<_, Infallible>))).into_response()
}
