//! Schedules a brood run and keeps its folder.
//!
//! [`Run::open`] locks and reads the folder, [`Listener::bind`] takes the port, and [`coordinate`] trains. Every
//! decision is made by a state machine without I/O, in `machine`; the other modules carry its inputs and commands.
//! Requests for text have a state machine of their own, in `serving`, which [`serve`] runs without a run.
//!
//! This crate is internal to brood: its API may change in any release.

mod accept;
mod api;
mod bench;
mod driver;
mod event;
mod folder;
mod greeting;
mod guard;
mod listener;
mod machine;
mod options;
mod recorder;
mod run;
mod service;
mod serving;
mod site;
mod watch;

pub use accept::allow_many_connections;
pub use bench::{FleetBench, FleetReport, bench_fleet};
pub use driver::{Outcome, coordinate};
pub use event::{Event, Metrics, Summary};
pub use folder::{Saved, read_saved, read_settings};
pub use listener::{ListenOptions, Listener, TlsFiles};
pub use options::{FleetOptions, UpdateMode};
pub use run::{FirstState, InitFrom, Run, RunOptions};
pub use serving::{ServeOptions, serve};
pub use watch::{RunFolders, dashboard};
