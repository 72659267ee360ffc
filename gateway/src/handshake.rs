//! How a worker's stream begins and ends, whether it trains or decodes.

use std::time::Duration;

use brood_proto::wire::{Hello, PROTOCOL};
use brood_proto::{describe, escape};
use tokio::sync::mpsc::error::TrySendError;
use tonic::{Code, Status, Streaming};

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const CLOSED: &str = "its connection closed";

/// The first message of a stream, which must come soon.
pub async fn first_message<T: Default>(reports: &mut Streaming<T>) -> Result<T, Status> {
    let first = tokio::time::timeout(HELLO_TIMEOUT, reports.message()).await;
    Ok(first.map_err(|_| Status::deadline_exceeded("no Hello came"))??.unwrap_or_default())
}

/// Refuses a worker of another protocol version, in words for its user.
pub fn check_protocol(hello: &Hello) -> Result<(), String> {
    if hello.protocol == PROTOCOL {
        return Ok(());
    }
    Err(format!(
        "{} speaks protocol version {}, but the coordinator speaks version {PROTOCOL}; \
         run the same release of brood on both",
        escape::excerpt(&hello.name),
        hello.protocol
    ))
}

/// Why a stream took no next order.
pub fn send_failure_reason<T>(error: &TrySendError<T>) -> &'static str {
    if matches!(error, TrySendError::Full(_)) { "it has stopped reading its orders" } else { CLOSED }
}

/// Why a stream gave no next message.
pub fn disconnect_reason(error: Option<Status>) -> String {
    match error {
        Some(error) if error.code() == Code::OutOfRange || error.message().contains("decode") => {
            format!("it sent a malformed message: {}", escape::excerpt(&describe(&error)))
        }
        _ => CLOSED.to_owned(),
    }
}
