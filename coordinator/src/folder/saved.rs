//! Reads a run that may be running, stopped or finished. Nothing here takes the lock or changes a file.

use std::path::Path;
use std::time::{Duration, SystemTime};

use brood_es::{Fitness, JsonObject, Objective};
use brood_proto::Error;

use super::files::{self, cannot_read};
use super::journal::{self, JOURNALS, JournalEnd};
use super::snapshot::{self, SNAPSHOTS};
use super::{METRICS_FILE, MODEL, Manifest, SUMMARY, lines, lock, metrics};
use crate::machine::{Entry, History, Position, Snapshot};
use crate::summary::Summary;

/// Far longer than a coordinator takes between two of its files.
const WRITE_LAG: Duration = Duration::from_secs(2);

/// All that is needed to rebuild the newest state of a run.
#[derive(Clone, Debug)]
pub struct Saved {
    /// Its task, and that task's settings.
    pub manifest: Manifest,
    /// The step of `state`.
    pub step: u64,
    /// The newest snapshot, or `None` for the first state that the task makes.
    pub state: Option<Vec<u8>>,
    /// Each step since.
    pub journal: Vec<SavedStep>,
    /// Set if the run has taken more steps than its files now give: a sentence that says so.
    pub loss: Option<String>,
}

/// What the journal holds of one update.
#[derive(Clone, Debug)]
pub struct SavedStep {
    /// Of every pair.
    pub fitness: Fitness,
    /// Under a time budget, the steps of the whole run as they were then reckoned.
    pub steps: Option<u64>,
    /// Of the state that it applies to.
    pub digest: u64,
    /// Names the state that it leads to.
    pub chain: u64,
}

/// When a coordinator last showed that it is at work in `dir`. It does so every few seconds, however long a step takes.
pub fn last_sign_of_life(dir: &Path) -> Option<SystemTime> {
    [lock::FILE, METRICS_FILE].iter().filter_map(|name| dir.join(name).metadata().ok()?.modified().ok()).max()
}

/// The summary of the run in `dir`, if it has finished.
pub fn read_summary(dir: &Path, objective: &Objective) -> Result<Option<Summary>, Error> {
    Ok(files::read(&dir.join(SUMMARY))?.and_then(|json| Summary::parse(&json, objective)))
}

/// The newest line of a run's metrics.
pub fn read_latest(dir: &Path) -> Result<Option<JsonObject>, Error> {
    let path = dir.join(METRICS_FILE);
    Ok(serde_json::from_slice(&lines::last_whole_line(&path).map_err(cannot_read(&path))?.0).ok())
}

/// Reads the newest state of a run.
pub fn read_saved(dir: &Path) -> Result<Saved, Error> {
    let not_a_run = || Error::Usage(format!("{} is not a run folder: it has no run.json", dir.display()));
    let manifest = Manifest::read(dir)?.ok_or_else(not_a_run)?;
    let (last_line, _) = metrics::last_line(&dir.join(METRICS_FILE), u64::MAX)?;
    let read = || read_history(dir, &manifest, &mut Vec::new());
    // A running coordinator may prune the snapshots between their listing and their reading.
    let mut result = read();
    for _ in 0..5 {
        if result.is_ok() {
            break;
        }
        result = read();
    }
    let (history, _) = result?;
    let head = history.head().step;
    // A running coordinator writes its metrics a moment before its journal.
    let is_idle = last_sign_of_life(dir).is_none_or(|time| time.elapsed().unwrap_or_default() > WRITE_LAG);
    let is_short = last_line > head && (is_idle || !JOURNALS.path(dir, history.base().position.step).exists());
    let loss = is_short.then(|| {
        let dir = dir.display();
        format!("{dir} had reached step {last_line}, but its journal is missing or damaged after step {head}")
    });
    let saved_step = |entry: &Entry| {
        let fitness = Fitness::from_packed(entry.fitness.to_vec(), entry.pairs as usize)?;
        Some(SavedStep { fitness, steps: entry.steps, digest: entry.digest, chain: entry.to.chain })
    };
    Ok(Saved {
        step: history.base().position.step,
        state: history.base().state.as_ref().map(|state| state.bytes.to_vec()),
        journal: history.entries().iter().map_while(saved_step).collect(),
        manifest,
        loss,
    })
}

/// The newest good snapshot, with the journal since. Damaged snapshots are added to `warnings`.
pub(super) fn read_history(
    dir: &Path,
    run: &Manifest,
    warnings: &mut Vec<String>,
) -> Result<(History, JournalEnd), Error> {
    let mut newest = None;
    for step in SNAPSHOTS.steps(dir)?.into_iter().rev() {
        newest = snapshot::read(dir, run.id, step);
        if newest.is_some() {
            break;
        }
        warnings.push(format!("{} is damaged; using an older state", SNAPSHOTS.path(dir, step).display()));
    }
    // The task can make its own first state again, which is of use while the journal still starts there.
    let from_start = run.init_from.is_none() && JOURNALS.steps(dir)?.first().is_none_or(|&step| step == 0);
    let first = from_start.then(|| Snapshot { position: Position { step: 0, chain: run.id }, ..Snapshot::default() });
    let mut history = History::new(newest.or(first).ok_or_else(|| {
        Error::Failure(format!(
            "{} has no undamaged snapshot; restore one, or go on with --init-from {} and a new --out",
            dir.display(),
            dir.join(MODEL).display()
        ))
    })?);
    let end = journal::read(dir, &mut history, u64::MAX)?;
    Ok((history, end))
}
