//! What a run shows of itself, as a browser, Prometheus, TensorBoard and a log collector see it.

#[path = "../harness/clients.rs"]
mod clients;
#[path = "../harness/mod.rs"]
mod harness;

mod banner;
mod browser;
mod events;
mod folders;
mod logs;
mod prometheus;
mod server;
mod tensorboard;
