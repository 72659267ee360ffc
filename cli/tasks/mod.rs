//! The things that brood trains. Each has a module that turns flags into a run, and describes that run to its user.

pub mod egg;

use std::path::PathBuf;

use brood_coordinator::{Manifest, Run, Start};
use brood_es::Profile;
use brood_proto::Error;

/// A run that is ready to be coordinated, with the parts of its output that only its task can give.
pub struct OpenedRun {
    pub run: Run,
    /// The sizes of its data, for the banner.
    pub data: String,
    /// Where its model is once it has finished.
    pub model: PathBuf,
    /// Prints the rest of the banner, and any advice, once the settings are final.
    pub announce: fn(&Start),
}

/// The profile of a stored run of any task.
pub fn profile_of(manifest: &Manifest) -> Result<Profile, Error> {
    match manifest.task.as_str() {
        brood_egg::TASK => Ok(egg::StoredRun::read(manifest)?.settings.profile()),
        other => Err(Error::Usage(format!("{}: the task {other:?} needs a newer brood", manifest.path().display()))),
    }
}
