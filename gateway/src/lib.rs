//! The port of a brood fleet: its OpenAI and gRPC routes, and the router that gives requests to decode workers.
//!
//! Read two types first. `Router`, in `router`, is a state machine without I/O that makes every decision, and
//! [`Gateway`] shares it among the tasks of clients and workers. Prompts and tokens are opaque here: a worker owns the
//! template, the tokenizer and the sampling. Whatever else a port carries, such as training, comes as [`Routes`].
//!
//! This crate is internal to brood: its API may change in any release.

mod accept;
mod api;
mod auth;
mod decoding;
mod error;
mod event;
mod handle;
pub mod handshake;
mod limits;
mod listener;
mod router;
mod server;

pub use accept::allow_many_connections;
pub use event::{EventSink, WorkerEvent};
pub use handle::Gateway;
pub use listener::{ListenOptions, Listener, TlsFiles};
pub use router::{Histogram, Usage};
pub use server::{LINGER, Routes, RunningServer, all_methods, cannot_serve};
