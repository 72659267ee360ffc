//! The dashboard of run folders that are given by name, without a coordinator.

use std::fs;
use std::path::{Path, PathBuf};

use brood_coordinator::Manifest;
use brood_gateway::Routes;
use brood_proto::Error;

use crate::run::WatchedRun;
use crate::{ProfileOf, routes};

/// More curves than this cannot be told apart.
const MAX_RUNS: usize = 64;

/// Run folders to show side by side.
pub struct RunFolders {
    dirs: Vec<PathBuf>,
    profile_of: ProfileOf,
}

impl RunFolders {
    /// Each of `paths` is a run folder, or a folder of them.
    pub fn find(paths: &[PathBuf], profile_of: ProfileOf) -> Result<Self, Error> {
        let mut dirs: Vec<PathBuf> = Vec::new();
        for path in paths {
            for dir in runs_in(path, profile_of)? {
                if !dirs.iter().any(|known| whole(known) == whole(&dir)) {
                    dirs.push(dir);
                }
                if dirs.len() > MAX_RUNS {
                    return Err(Error::Usage(format!("there are over {MAX_RUNS} runs to show; name fewer")));
                }
            }
        }
        Ok(Self { dirs, profile_of })
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.dirs.len()
    }

    /// The dashboard of these runs. It takes no lock and changes nothing in them.
    pub fn pages(&self) -> Routes {
        routes::routes(None, self.watch())
    }

    /// A run goes by its folder's name, or by its path if another has that name too.
    fn watch(&self) -> Vec<WatchedRun> {
        let names: Vec<String> = self.dirs.iter().map(|dir| name_of(dir)).collect();
        let is_shared = |name: &String| names.iter().filter(|&other| other == name).count() > 1;
        let watch = |(dir, name): (&PathBuf, &String)| {
            WatchedRun::new(
                if is_shared(name) { dir.display().to_string() } else { name.clone() },
                dir,
                self.profile_of,
            )
        };
        self.dirs.iter().zip(&names).map(watch).collect()
    }
}

fn runs_in(path: &Path, profile_of: ProfileOf) -> Result<Vec<PathBuf>, Error> {
    if let Some(manifest) = Manifest::read(path)? {
        profile_of(&manifest)?;
        return Ok(vec![path.to_owned()]);
    }
    let refuse = |cause: String| Error::Usage(format!("{}: {cause}; give the --out folder of a run", path.display()));
    let inner = fs::read_dir(path).map_err(|error| refuse(error.to_string()))?.flatten().map(|entry| entry.path());
    // A damaged run among the others is shown, with what is wrong with it.
    let mut runs: Vec<PathBuf> = inner.filter(|dir| dir.join("run.json").exists()).collect();
    runs.sort();
    if runs.is_empty() { Err(refuse("neither it nor a folder in it has a run.json".into())) } else { Ok(runs) }
}

fn whole(dir: &Path) -> PathBuf {
    dir.canonicalize().unwrap_or_else(|_| dir.to_owned())
}

pub(super) fn name_of(dir: &Path) -> String {
    let whole = whole(dir);
    dir.file_name().or(whole.file_name()).unwrap_or(dir.as_os_str()).to_string_lossy().into_owned()
}
