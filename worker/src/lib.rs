//! One device's loop in a brood fleet.
//!
//! [`run`] dials a coordinator and carries out its orders until the run ends. What is trained sits behind the
//! [`Task`] trait, so the session knows nothing of EGG. [`decode`] lends models to a coordinator instead.
//!
//! This crate is internal to brood: its API may change in any release.

mod decode;
mod egg;
mod link;
mod live;
mod orders;
mod reactor;
mod session;
mod task;
mod texts;

pub use decode::{Opener, Served, Shelf, decode};
pub use egg::{EggTask, opener, replay};
pub use session::{Exit, GIVE_UP_AFTER, Options, run};
pub use task::{Backend, Sampler, Snapshot, Task};
pub use texts::Texts;
