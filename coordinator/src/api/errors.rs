//! Refusals, in OpenAI's shape.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::guard::is_grpc;
use crate::serving::{Reason, Refusal};

/// How much of a refused body is read, and for how long.
const DISCARDED_BYTES: usize = 64 << 20;
const DISCARD_TIME: Duration = Duration::from_secs(2);

pub(super) fn json_response(body: String) -> Response {
    let headers = [(header::CONTENT_TYPE, "application/json"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, body).into_response()
}

pub(super) fn error_object(refusal: &Refusal) -> Value {
    let (status, code, _) = refusal.reason.codes();
    let kind = match refusal.reason {
        Reason::Busy => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": refusal.message, "type": kind, "param": refusal.parameter, "code": code } })
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = (self.reason.codes().0, json_response(error_object(&self).to_string())).into_response();
        response.headers_mut().extend(match self.reason {
            Reason::Busy | Reason::Unavailable => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            Reason::Unauthenticated => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}

/// Most clients read nothing until they have sent all, so closing on one in mid-body would show it only a reset.
pub(super) async fn discard(mut body: BodyDataStream) {
    let reading = async {
        let mut room =
            DISCARDED_BYTES.checked_sub(HttpBody::size_hint(&body).lower() as usize).map(|_| DISCARDED_BYTES);
        while let Some(left) = room
            && let Some(Ok(chunk)) = body.next().await
        {
            room = left.checked_sub(chunk.len());
        }
    };
    let _ = tokio::time::timeout(DISCARD_TIME, reading).await;
}

/// Answers an unread request in its own protocol.
pub(crate) async fn refuse(request: Request, refusal: Refusal) -> Response {
    if is_grpc(request.headers()) {
        return tonic::Status::from(refusal).into_http();
    }
    // Reading would ask such a client for a body that it has held back.
    if !request.headers().contains_key(header::EXPECT) {
        discard(request.into_body().into_data_stream()).await;
    }
    refusal.into_response()
}
