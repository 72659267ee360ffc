//! How a worker's stream begins and ends, whether it trains or decodes.

use std::time::Duration;

use brood_proto::describe;
use brood_proto::wire::{Hello, PROTOCOL};
use tokio::sync::mpsc::error::TrySendError;
use tonic::{Code, Status, Streaming};

use crate::machine::printable;

const HELLO_TIME: Duration = Duration::from_secs(10);
const CLOSED: &str = "its connection closed";

pub(crate) async fn first_message<T: Default>(reports: &mut Streaming<T>) -> Result<T, Status> {
    let first = tokio::time::timeout(HELLO_TIME, reports.message()).await;
    Ok(first.map_err(|_| Status::deadline_exceeded("no Hello came"))??.unwrap_or_default())
}

pub(crate) fn check_protocol(hello: &Hello) -> Result<(), String> {
    if hello.protocol == PROTOCOL {
        return Ok(());
    }
    Err(format!(
        "{} speaks protocol version {}, but the coordinator speaks version {PROTOCOL}; \
         run the same release of brood on both",
        printable(&hello.name),
        hello.protocol
    ))
}

/// Why a stream took no next order.
pub(crate) fn why_unsent<T>(error: &TrySendError<T>) -> &'static str {
    if matches!(error, TrySendError::Full(_)) { "it has stopped reading its orders" } else { CLOSED }
}

/// Why a stream gave no next message.
pub(crate) fn why_broken(error: Option<Status>) -> String {
    match error {
        Some(error) if error.code() == Code::OutOfRange || error.message().contains("decode") => {
            format!("it sent a malformed message: {}", printable(&describe(&error)))
        }
        _ => CLOSED.to_owned(),
    }
}
