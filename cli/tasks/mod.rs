//! The things that brood trains. Each has a module that turns flags into a run, and describes that run to its user.

pub mod egg;
pub mod tune;

use std::path::Path;

use brood_coordinator::folder::read_summary;
use brood_coordinator::{Event, Manifest, Run, Start, Summary};
use brood_dashboard::RunDescription;
use brood_proto::Error;
use serde::Serialize;

/// A run that is ready to be coordinated, with the parts of its output that only its task can give.
pub struct OpenedRun {
    pub run: Run,
    /// The sizes of its data, for the banner.
    pub data: String,
    /// Where its model is once it has finished.
    pub model: String,
    /// Prints the rest of the banner, and any advice, once the settings are final.
    pub announce: fn(&Start),
    /// Hears of every event, and warns of what only shows once the run is under way.
    pub advise: Box<dyn FnMut(&Event)>,
    /// The first lines of the result: what was done, and how well.
    pub summarize: fn(&Summary) -> Vec<(&'static str, String)>,
}

fn usage(error: impl ToString) -> Error {
    Error::Usage(error.to_string())
}

/// A run's id: the hash of all that tells it from other runs.
fn id_of(identity: &impl Serialize) -> Result<u64, Error> {
    let hash = blake3::hash(&serde_json::to_vec(identity).map_err(usage)?);
    Ok(u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]))
}

/// Whether a MODEL is a checkpoint, a hub id or a tuning run's folder, and so not an EGG model.
pub fn is_pretrained(name: &Path) -> bool {
    brood_models::internal::is_pretrained(name) || tune::saved::is_run(name)
}

/// The summary of the run in `dir`, if there is one that has finished.
pub fn summary_of(dir: &Path) -> Option<Summary> {
    let profile = describe(&Manifest::read(dir).ok()??).ok()?.profile;
    read_summary(dir, &profile.objective).ok()?
}

/// A stored run of any task.
pub fn describe(manifest: &Manifest) -> Result<RunDescription, Error> {
    match manifest.task.as_str() {
        brood_egg::TASK => Ok(egg::StoredRun::read(manifest)?.describe(manifest)),
        brood_worker::tune::TASK => Ok(tune::StoredRun::read(manifest)?.describe()),
        other => Err(Error::Usage(format!("{}: the task {other:?} needs a newer brood", manifest.path().display()))),
    }
}
