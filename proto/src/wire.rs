//! The messages of `fleet.proto`, and their limits.

#[allow(missing_docs, clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("brood.v1");
}

pub use generated::*;
pub use prost::bytes::Bytes;

/// A coordinator and its workers must have the same.
pub const PROTOCOL: u32 = 1;

/// The size of the pieces in which snapshots and corpora travel.
pub const CHUNK_BYTES: usize = 1 << 20;

/// The most pairs in a shard, so that its advantages fit a report.
pub const MAX_SHARD_PAIRS: u32 = 1 << 19;

/// The largest message that a coordinator reads.
pub const MAX_REPORT_BYTES: usize = 4 * MAX_SHARD_PAIRS as usize + (64 << 10);

/// The largest message that a worker reads. The largest population's fitness takes 16 MiB, and an audit of votes can
/// share a message with an update.
pub const MAX_ORDER_BYTES: usize = 33 << 20;

/// The most orders that a worker has yet to answer.
pub const MAX_QUEUED_ORDERS: usize = 256;

/// The HTTP/2 window of streams and connections: a step's message never waits for an acknowledgement.
pub const WINDOW_BYTES: u32 = 8 << 20;

/// The largest HTTP/2 frame.
pub const FRAME_BYTES: u32 = 256 << 10;

/// Cuts `bytes` into chunks without copying them.
pub fn chunks(bytes: Bytes) -> impl Iterator<Item = Chunk> {
    let length = bytes.len();
    (0..length).step_by(CHUNK_BYTES).map(move |at| Chunk { bytes: bytes.slice(at..length.min(at + CHUNK_BYTES)) })
}

impl From<order::Kind> for Order {
    fn from(kind: order::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl From<report::Kind> for Report {
    fn from(kind: report::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}
