//! `run.json`: what a run was asked for, and what that resolved to.

use std::path::Path;

use brood_corpus::Hash;
use brood_egg::{Request, Settings};
use brood_proto::Error;
use serde::{Deserialize, Serialize};

use super::files;

const FILE: &str = "run.json";

/// Of the whole run folder.
pub(crate) const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub version: u32,
    /// A hash of the settings, the corpus and the first weights.
    pub id: u64,
    pub settings: Settings,
    pub request: Request,
    pub corpus_hash: Hash,
    /// Whether part of the corpus is held out of training.
    pub held_out: bool,
    pub init_from: Option<String>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Manifest {
    pub fn read(dir: &Path) -> Result<Option<Self>, Error> {
        let path = dir.join(FILE);
        let Some(bytes) = files::read(&path)? else { return Ok(None) };
        let unusable = |cause: String| Error::Usage(format!("{}: {cause}", path.display()));
        let damaged = |error: serde_json::Error| unusable(format!("{error}; restore it, or choose a new --out"));
        match serde_json::from_slice(&bytes).map_err(damaged)? {
            Versioned { version: VERSION } => serde_json::from_slice(&bytes).map(Some).map_err(damaged),
            Versioned { version } => Err(unusable(format!("format version {version} needs a newer brood"))),
        }
    }

    pub(super) fn write(&self, dir: &Path) -> Result<(), Error> {
        let json = serde_json::to_vec_pretty(self).expect("a manifest has no maps or odd floats");
        files::replace(&dir.join(FILE), &[&json, b"\n"])
    }
}
