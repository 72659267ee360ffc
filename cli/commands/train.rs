//! `brood train`, and `brood coordinator` for the same run, which differ only in whether the workers are local.

use std::path::Path;

use brood_gateway::ListenOptions;

use super::coordinate::{Leader, coordinate};
use super::local::Workers;
use crate::failure::Result;
use crate::options::{Coordinator, CoordinatorFlags, RunFlags, Train};
use crate::signals::Signals;
use crate::tasks::{OpenedRun, egg};

pub fn train(flags: &Train, signals: &Signals) -> Result<()> {
    let listen = ListenOptions { has_workers: true, ..flags.coordinator.listen.options(true)? };
    let device = &flags.workers.device;
    let workers = Workers::open(device, flags.workers.workers)?;
    let opened = egg::open(&flags.run, workers.count, &device.cache.dir(), workers.devices.first())?;
    lead(&flags.coordinator, &flags.run.out, opened, listen, Some(&workers), signals)
}

pub fn coordinator(flags: &Coordinator, run: &RunFlags, signals: &Signals) -> Result<()> {
    let listen = flags.coordinator.listen.options(false)?;
    let opened = egg::open(run, flags.workers, &flags.cache.dir(), None)?;
    lead(&flags.coordinator, &run.out, opened, listen, None, signals)
}

fn lead(
    flags: &CoordinatorFlags,
    out: &Path,
    opened: OpenedRun,
    listen: ListenOptions,
    workers: Option<&Workers>,
    signals: &Signals,
) -> Result<()> {
    let leader = Leader {
        flags,
        out,
        listen,
        workers,
        complete: &|_| Ok(()),
        keep_serving: &|decoders, summary| decoders.start_finished(out, summary.steps),
    };
    coordinate(leader, opened, signals)
}
