//! What a run shows of itself, as a browser, Prometheus, TensorBoard and a log collector see it.

#[path = "../harness/clients.rs"]
mod clients;
#[path = "../harness/mod.rs"]
mod harness;
#[path = "../tuning/task.rs"]
mod task;
#[path = "../../models/tests/tiny/mod.rs"]
mod tiny;

mod banner;
mod browser;
mod events;
mod folders;
mod logs;
mod prometheus;
mod server;
mod tensorboard;
mod tuning;
