//! One device's loop in a brood fleet.
//!
//! [`run`] dials a coordinator and carries out its orders until the run ends. What is trained sits behind the
//! [`Task`] trait, so the loop knows nothing of it. [`decode`] lends models to a coordinator instead.
//!
//! This crate is internal to brood: its API may change in any release.

mod datasets;
mod decode;
mod link;
mod live;
mod monitor;
mod orders;
mod reactor;
mod session;
mod tasks;

pub use decode::{ModelLoader, Served, WeightStore, decode};
pub use monitor::Monitor;
pub use session::{Exit, GIVE_UP_AFTER, Options, run};
pub use tasks::*;
