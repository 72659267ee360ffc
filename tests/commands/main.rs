//! The `brood` binary, run as users run it.

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../../models/tests/tiny/mod.rs"]
mod tiny;

mod auto;
mod bench;
mod data;
mod exactness;
mod finished;
mod hub;
mod init_from;
mod models;
mod pretrained;
mod prompts;
mod refusals;
mod runs;
mod smollm2;
mod stored;
