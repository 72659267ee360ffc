//! Errors, in OpenAI's shape.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::auth::is_grpc;
use crate::error::{ApiError, ErrorKind};

/// How much of a refused body is read, and for how long.
const DISCARDED_BYTES: usize = 64 << 20;
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn json_response(body: String) -> Response {
    let headers = [(header::CONTENT_TYPE, "application/json"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, body).into_response()
}

pub(super) fn error_object(error: &ApiError) -> Value {
    let (status, code, _) = error.kind.codes();
    let kind = match error.kind {
        ErrorKind::Busy => "rate_limit_error",
        _ if status.is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": error.message, "type": kind, "param": error.parameter, "code": code } })
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.kind.codes().0, json_response(error_object(&self).to_string())).into_response();
        response.headers_mut().extend(match self.kind {
            ErrorKind::Busy | ErrorKind::Unavailable => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            ErrorKind::Unauthenticated => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        });
        response
    }
}

/// Most clients read nothing until they have sent all, so closing on one in mid-body would show it only a reset.
pub(super) async fn discard(mut body: BodyDataStream) {
    let reading = async {
        if HttpBody::size_hint(&body).lower() as usize > DISCARDED_BYTES {
            return;
        }
        let mut discarded = 0;
        while discarded <= DISCARDED_BYTES
            && let Some(Ok(chunk)) = body.next().await
        {
            discarded += chunk.len();
        }
    };
    let _ = tokio::time::timeout(DISCARD_TIMEOUT, reading).await;
}

/// Answers an unread request in its own protocol.
pub(crate) async fn refuse(request: Request, error: ApiError) -> Response {
    if is_grpc(request.headers()) {
        return tonic::Status::from(error).into_http();
    }
    // Reading would ask such a client for a body that it has held back.
    if !request.headers().contains_key(header::EXPECT) {
        discard(request.into_body().into_data_stream()).await;
    }
    error.into_response()
}
