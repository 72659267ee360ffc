//! Text from fleets of real processes, over HTTP and gRPC.

#[path = "../harness/clients.rs"]
mod clients;
#[path = "../harness/mod.rs"]
mod harness;
#[path = "../../models/tests/tiny/mod.rs"]
mod tiny;

mod access;
mod api;
mod commands;
mod faults;
mod fleet;
mod limits;
mod live;
mod real_clients;
mod steering;
