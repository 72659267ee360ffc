//! The routes under `/v1`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use brood_proto::wire::ServedModel;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::Endpoint;
use super::answer::{Answer, unix_seconds};
use super::errors::{discard, json_response, refuse};
use super::question::Question;
use crate::serving::limits::{BODY_BYTES, QUEUED_BYTES};
use crate::serving::{Delivery, Hub, Reason, Refusal, Reply};

const UPLOAD_TIME: Duration = Duration::from_secs(30);

struct Api {
    hub: Hub,
    started: u64,
    /// A permit for each byte that bodies under way may take.
    uploads: Semaphore,
}

type Shared = State<Arc<Api>>;

pub(crate) fn routes(hub: Hub) -> Router {
    let wrong_method = |request: Request| {
        let message = format!("{} does not take {}", request.uri().path(), request.method());
        refuse(request, Reason::WrongMethod.because(message))
    };
    Router::new()
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(one_model))
        .route("/v1/completions", post(|api, request| generate(api, request, Endpoint::Completions)))
        .route("/v1/chat/completions", post(|api, request| generate(api, request, Endpoint::Chat)))
        .method_not_allowed_fallback(wrong_method)
        .with_state(Arc::new(Api { hub, started: unix_seconds(), uploads: Semaphore::new(QUEUED_BYTES) }))
}

impl Api {
    fn describe(&self, model: &ServedModel) -> Value {
        json!({ "id": model.name, "object": "model", "created": self.started, "owned_by": "brood", "chat": model.chat })
    }

    async fn receive(&self, body: Body) -> Result<Vec<u8>, Refusal> {
        let (announced, mut chunks) = (body.size_hint().lower(), body.into_data_stream());
        let (mut bytes, mut permits) = (Vec::new(), Vec::new());
        let refusal = loop {
            let Some(chunk) = chunks.next().await else { return Ok(bytes) };
            let chunk = chunk.map_err(|_| Reason::Invalid.because("the body was cut short"))?;
            if announced.max((bytes.len() + chunk.len()) as u64) > BODY_BYTES as u64 {
                break Reason::TooLarge.because(format!("a body may have {BODY_BYTES} bytes at most"));
            }
            let Ok(permit) = self.uploads.try_acquire_many(chunk.len() as u32) else {
                break Reason::Busy.because("too many large requests are arriving at once; try again shortly");
            };
            match permits.first_mut() {
                None => permits.push(permit),
                Some(held) => held.merge(permit),
            }
            bytes.extend_from_slice(&chunk);
        };
        drop((bytes, permits));
        discard(chunks).await;
        Err(refusal)
    }
}

async fn list_models(State(api): Shared) -> Response {
    let models: Vec<_> = api.hub.models().iter().map(|model| api.describe(model)).collect();
    json_response(json!({ "object": "list", "data": models }).to_string())
}

async fn one_model(State(api): Shared, name: Result<Path<String>, PathRejection>) -> Result<Response, Refusal> {
    let Path(name) = name.map_err(|_| Refusal::of_parameter("model", "must be UTF-8"))?;
    Ok(json_response(api.describe(&api.hub.model(&name)?).to_string()))
}

/// The status waits for the first token, so that whatever goes wrong before that is an HTTP error.
async fn generate(State(api): Shared, request: Request, endpoint: Endpoint) -> Result<Response, Refusal> {
    let late = |_| Reason::SlowClient.because(format!("the body took over {} s to arrive", UPLOAD_TIME.as_secs()));
    let body = tokio::time::timeout(UPLOAD_TIME, api.receive(request.into_body())).await.map_err(late)??;
    let question = Question::read(&body, endpoint)?;
    drop(body);
    let (mut answer, delivery) = (Answer::to(&question, endpoint), question.delivery);
    let mut reply = api.hub.submit(question.request, delivery)?;
    let first = reply.next().await.transpose()?.unwrap_or_default();
    Ok(match delivery {
        Delivery::Whole => json_response(answer.whole(first)),
        Delivery::Stream => event_stream(answer.events(&first), answer, reply),
    })
}

fn event_stream(first: Vec<u8>, answer: Answer, reply: Reply) -> Response {
    let rest = stream::unfold(Some((answer, reply)), async |open| {
        let (mut answer, mut reply) = open?;
        Some(match reply.next().await.transpose() {
            Ok(Some(responses)) => (answer.events(&responses), Some((answer, reply))),
            end => (answer.last_events(end.err().as_ref()), None),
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
