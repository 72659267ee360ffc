//! The run folders that are shown: those that were named, and those that come and go in a folder of runs.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use brood_coordinator::Manifest;
use brood_gateway::Routes;
use brood_proto::Error;

use crate::run::WatchedRun;
use crate::{Describe, routes};

/// More curves than this cannot be told apart.
const MAX_RUNS: usize = 64;

/// Run folders to show side by side.
pub struct RunFolders {
    /// Each is a run folder, or a folder of them.
    paths: Vec<PathBuf>,
    describe: Describe,
    /// In the order in which they were found.
    pub(crate) runs: Vec<WatchedRun>,
    /// The runs that were found after there was no more room.
    pub(crate) left_out: usize,
    /// Of the next run that is found. A run keeps its number while others come and go.
    next_number: usize,
}

impl RunFolders {
    /// Each of `paths` is a run folder, or a folder of them.
    pub fn find(paths: &[PathBuf], describe: Describe) -> Result<Self, Error> {
        for path in paths {
            check(path, describe)?;
        }
        let mut folders = Self { paths: paths.to_vec(), ..Self::only(None, describe) };
        folders.look_again();
        if folders.left_out > 0 {
            return Err(Error::Usage(format!("there are over {MAX_RUNS} runs to show; name fewer")));
        }
        Ok(folders)
    }

    /// A coordinator's own run, if it has one. That is shown even before it has a manifest.
    pub(crate) fn only(dir: Option<&Path>, describe: Describe) -> Self {
        let runs = dir.map(|dir| WatchedRun::new(0, name_of(dir), dir, describe)).into_iter().collect();
        Self { paths: Vec::new(), describe, runs, left_out: 0, next_number: 0 }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.runs.len()
    }

    /// The dashboard of these runs. It takes no lock and changes nothing in them.
    pub fn pages(self) -> Routes {
        routes::routes(None, self)
    }

    /// Adds the runs that have started since the last look, and drops those that are gone.
    pub(crate) fn look_again(&mut self) {
        if self.paths.is_empty() {
            return;
        }
        self.runs.retain(|run| may_be_run(run.dir()));
        self.left_out = 0;
        let mut known: HashSet<PathBuf> = self.runs.iter().map(|run| whole(run.dir())).collect();
        for dir in self.paths.iter().flat_map(|path| runs_in(path).unwrap_or_default()) {
            if !known.insert(whole(&dir)) {
                continue;
            }
            if self.runs.len() == MAX_RUNS {
                self.left_out += 1;
                continue;
            }
            self.runs.push(WatchedRun::new(self.next_number, String::new(), &dir, self.describe));
            self.next_number += 1;
        }
        // A run goes by its folder's name, or by its path if another has that name too.
        let names: Vec<String> = self.runs.iter().map(|run| name_of(run.dir())).collect();
        for (run, name) in self.runs.iter_mut().zip(&names) {
            let is_shared = names.iter().filter(|&other| other == name).count() > 1;
            run.name = if is_shared { run.dir().display().to_string() } else { name.clone() };
        }
    }
}

fn check(path: &Path, describe: Describe) -> Result<(), Error> {
    if let Some(manifest) = Manifest::read(path)? {
        return describe(&manifest).map(drop);
    }
    let cause = match runs_in(path) {
        Ok(runs) if !runs.is_empty() => return Ok(()),
        Ok(_) => "neither it nor a folder in it has a run.json".into(),
        Err(error) => error.to_string(),
    };
    Err(Error::Usage(format!("{}: {cause}; give the --out folder of a run", path.display())))
}

/// A run that is damaged, or that cannot be read just now, stays among the others with what is wrong with it.
fn may_be_run(dir: &Path) -> bool {
    dir.join("run.json").try_exists().unwrap_or(true)
}

fn runs_in(path: &Path) -> io::Result<Vec<PathBuf>> {
    let is_run = |dir: &Path| dir.join("run.json").exists();
    if is_run(path) {
        return Ok(vec![path.to_owned()]);
    }
    let mut runs: Vec<PathBuf> = fs::read_dir(path)?.flatten().map(|it| it.path()).filter(|dir| is_run(dir)).collect();
    runs.sort();
    Ok(runs)
}

fn whole(dir: &Path) -> PathBuf {
    dir.canonicalize().unwrap_or_else(|_| dir.to_owned())
}

fn name_of(dir: &Path) -> String {
    let whole = whole(dir);
    dir.file_name().or(whole.file_name()).unwrap_or(dir.as_os_str()).to_string_lossy().into_owned()
}
