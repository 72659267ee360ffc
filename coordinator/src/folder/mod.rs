//! The run folder: its lock, and what is read from it and written to it.
//!
//! Writes come in an order that any stop leaves usable. A step goes to TensorBoard's file, then to the metrics, and
//! only then comes the journal entry that starts from it; the journal is synced before a snapshot is written; and old
//! files go only after that. The journal is the truth: at a resume the logs are cut or filled in to match it.

mod events;
mod files;
mod journal;
mod lines;
mod lock;
mod manifest;
mod metrics;
mod saved;
mod snapshot;
mod tensorboard;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::Path;

use brood_es::{JsonObject, Profile};
use brood_proto::Error;

pub(crate) use self::events::EventLog;
pub use self::events::{EventKind, FILE as EVENTS_FILE, LoggedEvent, Role, unix_time};
pub use self::files::cannot_read;
use self::files::{Log, cannot_write};
use self::journal::{JOURNALS, JournalEnd};
pub use self::lines::read_lines;
pub use self::lock::LockedDir;
pub use self::manifest::Manifest;
pub use self::metrics::FILE as METRICS_FILE;
use self::metrics::MetricsLog;
use self::saved::read_history;
pub use self::saved::{Saved, SavedStep, last_sign_of_life, read_latest, read_saved, read_summary};
use self::snapshot::SNAPSHOTS;
use self::tensorboard::EventFile;
use crate::machine::{Entry, History, Position, Snapshot};
use crate::metrics::{Metrics, MetricsTable};
use crate::run::RunSpec;
use crate::summary::Summary;

const MODEL: &str = "model.safetensors";
const SUMMARY: &str = "summary.json";

/// A run folder that this process has locked.
pub struct RunFolder {
    dir: LockedDir,
}

/// The files of a run that has started.
pub(crate) struct Writer {
    dir: LockedDir,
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
    /// Makes the folder if it is not there, and takes its lock. A finished run's may be one that can only be read.
    pub fn lock(dir: &Path) -> Result<Self, Error> {
        Ok(Self { dir: LockedDir::acquire(dir, dir.join(SUMMARY).exists())? })
    }

    /// The manifest of the run in it, or `None` if none has started.
    pub fn manifest(&self) -> Result<Option<Manifest>, Error> {
        Manifest::read(&self.dir)
    }

    /// Its path, as it was given.
    pub fn dir(&self) -> &LockedDir {
        &self.dir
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

    /// The summary of a finished run. If it is damaged, the run's end is taken again.
    pub(crate) fn summary(&self, profile: &Profile, warnings: &mut Vec<String>) -> Result<Option<Summary>, Error> {
        let path = self.dir.join(SUMMARY);
        let summary = read_summary(&self.dir, &profile.objective)?;
        if summary.is_none() && path.exists() {
            warnings.push(format!("{} is damaged; the run's end is computed again", path.display()));
        }
        Ok(summary)
    }

    /// Opens `events.jsonl`, for a run that has taken `step` steps.
    pub(crate) fn event_log(&self, step: u64) -> Result<EventLog, Error> {
        EventLog::open(&self.dir, step)
    }

    pub(crate) fn write_address(&self, address: &str) -> Result<(), Error> {
        files::replace(&self.dir, &self.dir.join("address"), &[address.as_bytes(), b"\n"])
    }

    /// Stores a new run.
    pub(crate) fn create(&self, spec: &RunSpec, first: &Snapshot) -> Result<Writer, Error> {
        snapshot::write(&self.dir, spec.manifest.id, first)?;
        spec.manifest.write(&self.dir)?;
        Writer::open(&self.dir, spec, first.position, JournalEnd::empty(0), 0)
    }

    /// Reads what a run has saved, and adds to `warnings` what of it was damaged.
    pub(crate) fn resume(&self, spec: &RunSpec, warnings: &mut Vec<String>) -> Result<(History, Writer), Error> {
        let (history, end) = read_history(&self.dir, &spec.manifest, warnings)?;
        let head = history.head().step;
        let (last_line, _) = metrics::last_line(&self.dir.join(METRICS_FILE), u64::MAX)?;
        let loss = match end.missing_file(&self.dir) {
            // A run that is killed as it starts has no journal yet.
            Some(path) if head > 0 || last_line > 0 => Some(format!("{} is missing", path.display())),
            _ if end.torn => Some(format!("the journal is torn after step {head}")),
            _ if last_line > head => Some(format!("the journal ends at step {head}, and the metrics at {last_line}")),
            _ => None,
        };
        warnings.extend(loss.map(|loss| format!("{loss}; what followed step {head} is computed again")));
        let mut writer = Writer::open(&self.dir, spec, history.base().position, end, head)?;
        writer.fill_in_metrics(&spec.profile, &history, warnings);
        Ok((history, writer))
    }
}

impl Writer {
    fn open(dir: &LockedDir, spec: &RunSpec, base: Position, end: JournalEnd, head: u64) -> Result<Self, Error> {
        let spare = SNAPSHOTS.steps(dir)?.into_iter().rfind(|&step| step < base.step).unwrap_or(0);
        let metrics = MetricsLog::open(dir, head)?;
        let tensorboard = EventFile::open(dir, metrics.last)?;
        Ok(Self {
            dir: dir.clone(),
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

    /// Fills in the lines that the metrics lack, from the journal. The head's own comes once its workers have reported.
    fn fill_in_metrics(&mut self, profile: &Profile, history: &History, warnings: &mut Vec<String>) {
        let last_line = self.metrics.last;
        let head = history.head().step;
        let mut rollout_tokens = 0;
        for entry in history.entries().iter().filter(|entry| entry.to.step < head) {
            rollout_tokens += entry.rollout_tokens();
            if entry.to.step > last_line {
                self.add_metrics(&Metrics::of_entry(profile, entry, rollout_tokens));
            }
        }
        let snapshot = history.base().position.step;
        let path = self.dir.join(METRICS_FILE);
        let path = path.display();
        if last_line < snapshot {
            warnings.push(format!("{path} has lost steps {} to {snapshot}; the run itself has not", last_line + 1));
        }
        if self.metrics.last > last_line {
            let steps = format!("steps {} to {}", last_line.max(snapshot) + 1, self.metrics.last);
            warnings.push(format!("{path} lacked {steps}; they are rebuilt from the journal, without held-out scores"));
        }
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
            self.dir.check()?;
            fs::create_dir_all(&kept).map_err(cannot_write(&kept))?;
            files::replace(&self.dir, &kept.join(format!("model-{step:08}.safetensors")), &[model])?;
        }
        files::replace(&self.dir, &self.dir.join(MODEL), &[model])?;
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
        files::replace(&self.dir, &self.dir.join(SUMMARY), &[&json, b"\n"])
    }
}
