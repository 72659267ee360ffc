//! Schedules a brood run and keeps its folder.
//!
//! [`Run::open`] locks and reads the folder, and [`coordinate`] trains. Every decision is made by a state machine
//! without I/O, in `machine`; the other modules carry its inputs and commands.
//!
//! This crate is internal to brood: its API may change in any release.

mod bench;
mod driver;
mod event;
pub mod folder;
mod machine;
mod options;
mod recorder;
mod run;
mod serve;
mod service;
mod status;

pub use bench::{FleetBench, FleetReport, bench_fleet};
pub use driver::{Outcome, coordinate};
pub use event::{Event, Metrics, Summary};
pub use folder::{Saved, read_saved, read_settings};
pub use options::{FleetOptions, UpdateMode};
pub use run::{FirstState, InitFrom, Run, RunOptions};
pub use serve::{ServeOptions, serve};
pub use status::{Fleet, Pages};
