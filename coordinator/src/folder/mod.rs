//! The run folder: its lock, and what is read from it and written to it.
//!
//! Writes come in an order that any stop leaves usable. A step goes to TensorBoard's file, then to the metrics, and
//! only then comes the journal entry that starts from it; the journal is synced before a snapshot is written; and old
//! files go only after that.

mod events;
mod files;
mod journal;
mod lines;
mod manifest;
mod metrics;
mod snapshot;
mod tensorboard;
#[cfg(test)]
mod tests;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use brood_es::{Fitness, JsonObject, Objective, Profile};
use brood_proto::Error;

pub(crate) use self::events::EventLog;
pub use self::events::{EventKind, FILE as EVENTS_FILE, LoggedEvent, Role, unix_time};
pub use self::files::cannot_read;
use self::files::{Log, cannot_write};
use self::journal::{JOURNALS, JournalEnd};
pub use self::lines::read_lines;
pub use self::manifest::Manifest;
pub use self::metrics::FILE as METRICS_FILE;
use self::metrics::MetricsLog;
use self::snapshot::SNAPSHOTS;
use self::tensorboard::EventFile;
use crate::machine::{Entry, History, Position, Snapshot};
use crate::metrics::{Metrics, MetricsTable};
use crate::run::RunSpec;
use crate::summary::Summary;

const MODEL: &str = "model.safetensors";
const LOCK: &str = "lock";
const SUMMARY: &str = "summary.json";

/// A run folder that this process has locked.
pub struct RunFolder {
    dir: PathBuf,
    /// The kernel lets go of it when the process ends, however it ends.
    lock: File,
}

/// The files of a run that has started.
pub(crate) struct Writer {
    dir: PathBuf,
    run: u64,
    table: MetricsTable,
    has_snapshots: bool,
    /// The state of the newest good snapshot.
    base: Position,
    /// The step of the one before, which is kept in case that one gets damaged.
    spare: u64,
    journal: Log,
    metrics: MetricsLog,
    tensorboard: EventFile,
    /// Of a task that has any.
    rollouts: Option<Log>,
}

impl RunFolder {
    /// Makes the folder if it is not there, and takes its lock.
    pub fn lock(dir: &Path) -> Result<Self, Error> {
        let open = |()| File::options().create(true).append(true).open(dir.join(LOCK));
        let unusable = |error| Error::Usage(format!("cannot use {} as a run folder: {error}", dir.display()));
        let lock = fs::create_dir_all(dir).and_then(open).map_err(unusable)?;
        // A coordinator that was just killed may take a moment to go.
        for _ in 0..20 {
            match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::Error(error)) => {
                    tracing::warn!("cannot lock {} ({error}); start no other coordinator on it", dir.display())
                }
                Err(TryLockError::WouldBlock) => {
                    std::thread::sleep(Duration::from_millis(50));
                    continue;
                }
            }
            return Ok(Self { dir: dir.to_owned(), lock });
        }
        Err(Error::Usage(format!("another coordinator is using {}; stop it, or choose a new --out", dir.display())))
    }

    /// The manifest of the run in it, or `None` if none has started.
    pub fn manifest(&self) -> Result<Option<Manifest>, Error> {
        Manifest::read(&self.dir)
    }

    /// Its path, as it was given.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Moves the time that [`last_sign_of_life`] gives. A failure only makes a page take the run for stopped.
    pub(crate) fn touch(&self) {
        let _ = self.lock.set_modified(SystemTime::now());
    }

    /// Stores a resumed run's manifest, if it was amended.
    pub(crate) fn update_manifest(&self, manifest: &Manifest) -> Result<(), Error> {
        if manifest.is_stored() { Ok(()) } else { manifest.write(&self.dir) }
    }

    /// Refuses a folder without a manifest if a new run would overwrite someone's results.
    pub(crate) fn check_unused(&self) -> Result<(), Error> {
        let Some(name) = [MODEL, SUMMARY, metrics::FILE].into_iter().find(|name| self.dir.join(name).exists()) else {
            return Ok(());
        };
        let dir = self.dir.display();
        Err(Error::Usage(format!("{dir} holds a {name} but no run.json, so it cannot resume; choose a new --out")))
    }

    /// The summary of a finished run. If it or the model is lost, the run's end is taken again.
    pub(crate) fn summary(&self, profile: &Profile) -> Result<Option<Summary>, Error> {
        let model_is_lost = profile.has_snapshots && !self.dir.join(MODEL).exists();
        Ok(read_summary(&self.dir, &profile.objective)?.filter(|_| !model_is_lost))
    }

    /// Opens `events.jsonl`, for a run that has taken `step` steps.
    pub(crate) fn event_log(&self, step: u64) -> Result<EventLog, Error> {
        EventLog::open(&self.dir, step)
    }

    pub(crate) fn write_address(&self, address: &str) -> Result<(), Error> {
        files::replace(&self.dir.join("address"), &[address.as_bytes(), b"\n"])
    }

    /// Stores a new run.
    pub(crate) fn create(&self, spec: &RunSpec, first: &Snapshot) -> Result<Writer, Error> {
        snapshot::write(&self.dir, spec.manifest.id, first)?;
        spec.manifest.write(&self.dir)?;
        Writer::open(&self.dir, spec, first.position, JournalEnd::empty(0), 0)
    }

    /// Reads what a run has saved, and adds to `warnings` what of it was damaged.
    pub(crate) fn resume(&self, spec: &RunSpec, warnings: &mut Vec<String>) -> Result<(History, Writer), Error> {
        // If a power cut took metrics but not the journal, those steps are taken again to leave no gap.
        let (last_line, _) = metrics::last_line(&self.dir.join(METRICS_FILE), u64::MAX)?;
        let (history, end) = read_history(&self.dir, &spec.manifest, last_line.saturating_add(1), warnings)?;
        let writer = Writer::open(&self.dir, spec, history.base().position, end, history.head().step)?;
        Ok((history, writer))
    }
}

fn read_history(
    dir: &Path,
    run: &Manifest,
    limit: u64,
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
    let end = journal::read(dir, &mut history, limit)?;
    if end.torn {
        warnings
            .push(format!("the journal is torn after step {}; what followed is computed again", history.head().step));
    }
    Ok((history, end))
}

impl Writer {
    fn open(dir: &Path, spec: &RunSpec, base: Position, end: JournalEnd, head: u64) -> Result<Self, Error> {
        let spare = SNAPSHOTS.steps(dir)?.into_iter().rfind(|&step| step < base.step).unwrap_or(0);
        let metrics = MetricsLog::open(dir, head)?;
        let tensorboard = EventFile::open(dir, metrics.last)?;
        Ok(Self {
            dir: dir.to_owned(),
            run: spec.manifest.id,
            table: MetricsTable::new(&spec.profile),
            has_snapshots: spec.profile.has_snapshots,
            base,
            spare,
            journal: end.open(dir)?,
            metrics,
            tensorboard,
            rollouts: spec.profile.has_rollouts.then(|| metrics::open_rollouts(dir, head)).transpose()?,
        })
    }

    /// Returns whether the step was new.
    pub fn add_metrics(&mut self, metrics: &Metrics) -> bool {
        let new = self.metrics.append(&self.table, metrics);
        if new {
            self.tensorboard.append(&self.table, metrics);
        }
        new
    }

    pub fn add_rollouts(&mut self, lines: &[JsonObject]) {
        let Some(log) = &mut self.rollouts else { return };
        for line in lines {
            serde_json::to_writer(&mut log.pending, line).expect("a rollout is JSON already");
            log.pending.push(b'\n');
        }
    }

    /// A snapshot syncs the journal that leads to it. Without snapshots nothing else would, so each entry does.
    pub fn add_entry(&mut self, entry: &Entry) -> Result<(), Error> {
        journal::append(&mut self.journal, entry);
        if self.has_snapshots { Ok(()) } else { self.sync() }
    }

    /// Hands what was added to the operating system, where it outlives this process.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.rollouts.iter_mut().try_for_each(Log::flush)?;
        self.tensorboard.log.flush()?;
        self.metrics.log.flush()?;
        self.journal.flush()
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        self.rollouts.iter_mut().try_for_each(Log::flush)?;
        self.tensorboard.log.sync()?;
        self.metrics.log.sync()?;
        self.journal.sync()
    }

    /// Stores a snapshot of the head and its model, and prunes.
    pub fn save(&mut self, snapshot: &Snapshot, model: &[u8], keep: bool) -> Result<(), Error> {
        let step = snapshot.position.step;
        self.sync()?;
        if keep {
            let kept = self.dir.join("kept");
            fs::create_dir_all(&kept).map_err(cannot_write(&kept))?;
            files::replace(&kept.join(format!("model-{step:08}.safetensors")), &[model])?;
        }
        files::replace(&self.dir.join(MODEL), &[model])?;
        snapshot::write(&self.dir, self.run, snapshot)?;
        self.journal = JournalEnd::empty(step).open(&self.dir)?;
        if step > self.base.step {
            self.spare = self.base.step;
            self.base = snapshot.position;
        }
        SNAPSHOTS.retain(&self.dir, |old| old == step || old == self.spare)?;
        JOURNALS.retain(&self.dir, |old| old >= self.spare)
    }

    /// Forgets the entry that starts from state `step`, the metrics of that step, and all after them.
    pub fn rewind(&mut self, step: u64) -> Result<(), Error> {
        self.flush()?;
        let mut history = History::new(Snapshot { position: self.base, ..Snapshot::default() });
        self.journal = journal::read(&self.dir, &mut history, step)?.open(&self.dir)?;
        self.metrics = MetricsLog::open(&self.dir, step.saturating_sub(1))?;
        self.tensorboard = EventFile::open(&self.dir, self.metrics.last)?;
        if let Some(log) = &mut self.rollouts {
            *log = metrics::open_rollouts(&self.dir, step)?;
        }
        Ok(())
    }

    pub fn finish(&mut self, summary: &Summary) -> Result<(), Error> {
        self.sync()?;
        let json = serde_json::to_vec_pretty(summary).expect("a summary has text for keys");
        files::replace(&self.dir.join(SUMMARY), &[&json, b"\n"])
    }
}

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
    [LOCK, METRICS_FILE].iter().filter_map(|name| dir.join(name).metadata().ok()?.modified().ok()).max()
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

/// Reads the newest state of a run that may be running, stopped or finished. It takes no lock and changes nothing.
pub fn read_saved(dir: &Path) -> Result<Saved, Error> {
    let not_a_run = || Error::Usage(format!("{} is not a run folder: it has no run.json", dir.display()));
    let manifest = Manifest::read(dir)?.ok_or_else(not_a_run)?;
    let read = || read_history(dir, &manifest, u64::MAX, &mut Vec::new());
    // A running coordinator may prune the snapshots between their listing and their reading.
    let mut result = read();
    for _ in 0..5 {
        if result.is_ok() {
            break;
        }
        result = read();
    }
    let (history, _) = result?;
    let saved_step = |entry: &Entry| {
        let fitness = Fitness::from_packed(entry.fitness.to_vec(), entry.pairs as usize)?;
        Some(SavedStep { fitness, steps: entry.steps, digest: entry.digest, chain: entry.to.chain })
    };
    Ok(Saved {
        step: history.base().position.step,
        state: history.base().state.as_ref().map(|state| state.bytes.to_vec()),
        journal: history.entries().iter().map_while(saved_step).collect(),
        manifest,
    })
}
