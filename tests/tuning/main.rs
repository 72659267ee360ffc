//! Tuning a tiny random model with the real binary, and with real rewards in Python.

#[path = "../harness/clients.rs"]
mod clients;
#[path = "../harness/mod.rs"]
mod harness;
#[path = "../../models/tests/tiny/mod.rs"]
mod tiny;

mod data;
mod faults;
mod fleet;
mod folder;
mod live;
mod models;
mod rewards;
mod runs;
mod stored;
mod task;
