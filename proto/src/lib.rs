//! The gRPC protocol of a brood fleet, and how to connect to a coordinator.
//!
//! This crate is internal to brood: its API may change in any release.

mod client;
mod error;
mod generator;
mod random;
mod rollouts;
mod secret;
mod server;
pub mod wire;

pub use brood_escape as escape;
pub use client::{Client, Connection, Credentials, describe, status};
pub use error::Error;
pub use generator::Generator;
pub use random::random_u64;
pub use secret::Secret;
pub use server::Server;
pub use tokio_util::sync::CancellationToken as Stop;
pub use wire::{Status, WorkerStatus};
