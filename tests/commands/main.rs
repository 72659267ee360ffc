//! The `brood` binary, run as users run it.

#[path = "../harness/mod.rs"]
mod harness;

mod bench;
mod data;
mod exactness;
mod init_from;
mod models;
mod refusals;
mod runs;
