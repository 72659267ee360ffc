//! Schedules a brood run and keeps its folder.
//!
//! Read two types first. A [`RunSpec`] is all that the coordinator knows of what it trains: a task's
//! [`Profile`](brood_es::Profile), and some bytes that it passes on unread. `StateMachine`, in `machine`, makes every
//! decision and does no I/O; the other modules carry its inputs and commands. [`RunFolder::lock`], then [`Run::create`]
//! or [`Run::resume`], and then [`coordinate`] train a run.
//!
//! This crate is internal to brood: its API may change in any release.

mod bench;
mod driver;
mod event;
pub mod folder;
mod machine;
pub mod metrics;
mod options;
mod recorder;
mod run;
mod serve;
mod service;
mod status;
mod summary;
#[cfg(test)]
mod toy;
mod viewers;

pub use bench::{FleetBench, FleetReport, bench_fleet};
pub use driver::{Outcome, coordinate};
pub use event::{Event, Start};
pub use folder::{LockedDir, Manifest, RunFolder, Saved, SavedStep, read_saved};
pub use metrics::{Metrics, MetricsTable};
pub use options::{FleetOptions, UpdateMode};
pub use run::{Calibration, Measured, NewRun, Run, RunOptions, RunSpec, SavedState};
pub use serve::{ServeOptions, serve};
pub use status::{Fleet, LiveRun, Pages};
pub use summary::Summary;
pub use viewers::Viewers;
