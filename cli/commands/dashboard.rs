//! `brood dashboard`.

use brood_coordinator::{ListenOptions, Listener, RunFolders};

use crate::failure::Result;
use crate::options::Dashboard;
use crate::screen::log;
use crate::screen::units::counted;
use crate::signals::Signals;

/// Not a coordinator's usual port, which a run that is started later may want.
const USUAL_ADDRESS: &str = "127.0.0.1:7448";

pub fn run(flags: &Dashboard, signals: &Signals) -> Result<()> {
    let runs = RunFolders::find(&flags.dirs)?;
    // It waits for no worker, so off loopback a key is all that it needs.
    let listener = bind(ListenOptions { has_workers: true, only_serves: true, ..flags.listen.options(false)? })?;
    log::line(&format!("showing {} at {}", counted(runs.count() as u64, "run"), listener.url()));
    brood_coordinator::dashboard(&runs, listener, &signals.stop())?;
    signals.stopped()
}

fn bind(options: ListenOptions) -> Result<Listener> {
    let at = |address: &str| Listener::bind(ListenOptions { listen: Some(address.into()), ..options.clone() });
    Ok(match &options.listen {
        Some(address) => at(address)?,
        None => at(USUAL_ADDRESS).or_else(|_| at("127.0.0.1:0"))?,
    })
}
