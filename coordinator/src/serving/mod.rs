//! Queues clients' requests, and routes them to the workers that hold their models.
//!
//! Every decision is made by `router`, a state machine without I/O. The [`Hub`] shares it among the tasks of clients
//! and workers. Prompts and tokens are opaque here: a worker owns the template, the tokenizer and the sampling.

mod alone;
mod hub;
pub(crate) mod limits;
mod refusal;
mod router;
mod sessions;

pub(crate) use self::alone::host;
pub use self::alone::{ServeOptions, serve};
pub(crate) use self::hub::{Hub, Reply};
pub(crate) use self::refusal::{Reason, Refusal};
pub(crate) use self::router::{Delivery, Usage};
pub(crate) use self::sessions::Sessions;
