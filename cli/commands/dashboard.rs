//! `brood dashboard`.

use brood_coordinator::{Fleet, FleetOptions, ServeOptions};
use brood_dashboard::RunFolders;
use brood_gateway::{ListenOptions, Listener, Routes};

use crate::failure::Result;
use crate::options::Dashboard;
use crate::screen::log;
use crate::screen::units::counted;
use crate::signals::Signals;
use crate::tasks;

/// Not a coordinator's usual port, which a run that is started later may want.
const DEFAULT_PORT: u16 = 7448;

/// The dashboard that every coordinator shows of itself.
pub fn pages(fleet: Fleet) -> Routes {
    brood_dashboard::pages(fleet, tasks::describe)
}

pub fn run(flags: &Dashboard, signals: &Signals) -> Result<()> {
    let runs = RunFolders::find(&flags.dirs, tasks::describe)?;
    let options = ListenOptions { default_port: Some(DEFAULT_PORT), ..flags.listen.options(true)? };
    // It waits for no worker, so off loopback a key is all that it needs.
    let listener = Listener::bind(ListenOptions { has_workers: true, only_serves: true, ..options })?;
    log::line(&format!("showing {} at {}", counted(runs.count() as u64, "run"), listener.url()));
    brood_coordinator::serve(listener, &ServeOptions::from(&FleetOptions::default()), &signals.stop(), |_| {
        runs.pages()
    })?;
    signals.stopped()
}
