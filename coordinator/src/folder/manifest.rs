//! `run.json`: which task a run is of, what was asked for, and what that resolved to.

use std::path::{Path, PathBuf};

use brood_proto::Error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::files;
use super::lock::LockedDir;

const FILE: &str = "run.json";

/// Of the whole run folder. The first release would take any folder of version 1 for a run of its one task, so only
/// that task still writes it.
const FIRST_VERSION: u32 = 1;
const VERSION: u32 = 2;

/// A run's `run.json`. Besides these fields it has the task's own, which the coordinator does not read.
#[derive(Clone, Debug)]
pub struct Manifest {
    /// A hash of the settings, the data and the first weights.
    pub id: u64,
    /// The name of the task.
    pub task: String,
    /// The model that the first state came from, as the user named it. Only a snapshot can give such a state again.
    pub init_from: Option<String>,
    json: Vec<u8>,
    /// Where it was read from, if it was.
    path: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Stored<D> {
    version: u32,
    id: u64,
    #[serde(default = "task_of_unnamed_runs")]
    task: String,
    #[serde(flatten)]
    details: D,
    init_from: Option<String>,
}

/// The first release had one task, and stored no name.
fn task_of_unnamed_runs() -> String {
    "egg".into()
}

fn damaged(path: &Path) -> impl Fn(serde_json::Error) -> Error {
    move |error| {
        Error::Usage(format!(
            "{} is damaged ({error}); restore it, or start the run anew in another folder",
            path.display()
        ))
    }
}

impl Manifest {
    /// Of a new run. The fields of `details` become keys of the file.
    pub fn new(id: u64, task: &str, init_from: Option<String>, details: &impl Serialize) -> Self {
        let version = if task == task_of_unnamed_runs() { FIRST_VERSION } else { VERSION };
        let stored = Stored { version, id, task: task.into(), details, init_from };
        let mut json = serde_json::to_vec_pretty(&stored).expect("a task's details are a struct");
        json.push(b'\n');
        Self { id, task: stored.task, init_from: stored.init_from, json, path: None }
    }

    /// The manifest of the run in `dir`, or `None` if no run has started there.
    pub fn read(dir: &Path) -> Result<Option<Self>, Error> {
        let path = dir.join(FILE);
        let Some(json) = files::read(&path)? else { return Ok(None) };
        let Versioned { version } = serde_json::from_slice(&json).map_err(damaged(&path))?;
        if !(FIRST_VERSION..=VERSION).contains(&version) {
            return Err(Error::Usage(format!("{}: format version {version} needs a newer brood", path.display())));
        }
        let Stored::<()> { id, task, init_from, .. } = serde_json::from_slice(&json).map_err(damaged(&path))?;
        Ok(Some(Self { id, task, init_from, json, path: Some(path) }))
    }

    /// The task's own fields.
    pub fn details<D: DeserializeOwned>(&self) -> Result<D, Error> {
        serde_json::from_slice(&self.json).map_err(damaged(self.path()))
    }

    /// Where it was read from.
    pub fn path(&self) -> &Path {
        self.path.as_deref().unwrap_or(Path::new(FILE))
    }

    pub(super) fn is_stored(&self) -> bool {
        self.path.is_some()
    }

    pub(super) fn write(&self, dir: &LockedDir) -> Result<(), Error> {
        files::replace(dir, &dir.join(FILE), &[&self.json])
    }
}
