//! One device's loop in a brood fleet.
//!
//! [`run`] dials a coordinator and carries out its orders until the run ends. What is trained sits behind the
//! [`Task`] trait, so the session knows nothing of EGG.
//!
//! This crate is internal to brood: its API may change in any release.

mod egg;
mod link;
mod orders;
mod reactor;
mod session;
mod task;
mod texts;

pub use egg::{EggTask, replay};
pub use session::{Exit, GIVE_UP_AFTER, Options, run};
pub use task::{Backend, Sampler, Snapshot, Task};
pub use texts::Texts;
