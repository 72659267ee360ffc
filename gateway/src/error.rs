//! Why a request gets no answer, in the terms of both HTTP and gRPC.

use axum::http::StatusCode;
use tonic::{Code, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    Invalid,
    /// A prompt does not fit the context.
    PromptTooLong,
    Unauthenticated,
    /// It comes from a web page that is not the server's own.
    CrossOrigin,
    UnknownModel,
    UnknownRoute,
    WrongMethod,
    /// The client sends or reads too slowly.
    SlowClient,
    TooLarge,
    /// The queue is full.
    Busy,
    DeviceFailed,
    /// No worker has the model, or the server is stopping.
    Unavailable,
}

impl ErrorKind {
    /// The HTTP status, OpenAI's `code`, and the gRPC status.
    pub fn codes(self) -> (StatusCode, &'static str, Code) {
        match self {
            Self::Invalid => (StatusCode::BAD_REQUEST, "invalid_value", Code::InvalidArgument),
            Self::PromptTooLong => (StatusCode::BAD_REQUEST, "context_length_exceeded", Code::InvalidArgument),
            Self::Unauthenticated => (StatusCode::UNAUTHORIZED, "invalid_api_key", Code::Unauthenticated),
            Self::CrossOrigin => (StatusCode::FORBIDDEN, "foreign_origin", Code::PermissionDenied),
            Self::UnknownModel => (StatusCode::NOT_FOUND, "model_not_found", Code::NotFound),
            Self::UnknownRoute => (StatusCode::NOT_FOUND, "unknown_url", Code::Unimplemented),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", Code::Unimplemented),
            Self::SlowClient => (StatusCode::REQUEST_TIMEOUT, "slow_client", Code::Aborted),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", Code::OutOfRange),
            Self::Busy => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", Code::ResourceExhausted),
            Self::DeviceFailed => (StatusCode::INTERNAL_SERVER_ERROR, "device_failed", Code::Internal),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", Code::Unavailable),
        }
    }

    pub fn with_message(self, message: impl Into<String>) -> ApiError {
        ApiError { kind: self, message: message.into(), parameter: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The request's parameter that is at fault.
    pub parameter: Option<String>,
}

impl ApiError {
    /// The message is the parameter's name followed by its `problem`.
    pub fn invalid_parameter(name: &str, problem: impl std::fmt::Display) -> Self {
        Self { kind: ErrorKind::Invalid, message: format!("{name} {problem}"), parameter: Some(name.into()) }
    }
}

impl From<ApiError> for Status {
    fn from(error: ApiError) -> Self {
        // The message travels in a header, and clients limit those to 8 KiB.
        Self::new(error.kind.codes().2, &error.message[..error.message.floor_char_boundary(2048)])
    }
}
