//! The dashboard and `/metrics`.
//!
//! All that is shown of a run comes from its folder, and is read only when someone asks. So a step pays nothing for
//! it, the history is there after a restart, and a run of this process is shown by the same code as any other.
//!
//! This crate is internal to brood: its API may change in any release.

mod assets;
mod curves;
mod fleet;
mod folders;
mod prometheus;
mod routes;
mod run;
mod tail;
mod timeline;
mod tuning;

use brood_coordinator::{Fleet, Manifest};
use brood_es::Profile;
use brood_gateway::Routes;
use brood_proto::Error;

use self::fleet::CachedFleet;
pub use self::folders::RunFolders;

/// The most workers that are listed, on the page or in `/metrics`.
const MAX_WORKERS: usize = 1024;

/// What only a run's task can tell from its manifest.
pub struct RunDescription {
    /// Its shown settings name its data and its first weights too.
    pub profile: Profile,
    /// Equal for two runs only if their held-out scores measure the same thing. `None` if that is not known.
    pub scored_on: Option<String>,
}

/// The caller knows the tasks, so that this crate need not.
pub type Describe = fn(&Manifest) -> Result<RunDescription, Error>;

/// The pages of a running coordinator, with its run if it has one.
pub fn pages(fleet: Fleet, describe: Describe) -> Routes {
    let runs = RunFolders::only(fleet.run().map(|run| &*run.dir), describe);
    routes::routes(Some(CachedFleet::new(fleet)), runs)
}
