//! A tuning run's folder as a model: its base, with the journal replayed.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use brood_coordinator::folder::{METRICS_FILE, read_lines, read_summary};
use brood_coordinator::{Manifest, SavedStep, Summary, read_saved};
use brood_models::Options;
use brood_models::tune::{Tuner, TunerSettings, hash_of_checkpoint};
use brood_worker::Position;
use brood_worker::tune::{TASK, apply_step};
use serde::Deserialize;

use super::{MODEL_FOLDER, StoredRun};
use crate::failure::{Failure, Result};
use crate::screen::downloads::downloads;
use crate::screen::log;
use crate::screen::meter::Meter;
use crate::screen::units::{counted, grouped};

/// A replay generates nothing, and may share its GPU with the run itself.
const REPLAY_KV_BYTES: usize = 64 << 20;

/// Whether `path` is the folder of a tuning run.
pub fn is_run(path: &Path) -> bool {
    Manifest::read(path).is_ok_and(|manifest| manifest.is_some_and(|manifest| manifest.task == TASK))
}

pub fn has_finished(dir: &Path) -> bool {
    dir.join("summary.json").exists()
}

/// The model of a finished run, if that was exported into its folder. The config is written last.
pub fn exported(dir: &Path) -> Option<PathBuf> {
    Some(dir.join(MODEL_FOLDER)).filter(|model| has_finished(dir) && model.join("config.json").exists())
}

/// What is wrong with the model that a finished run has exported. This reads all of it.
pub fn fault_of_export(model: &Path, summary: &Summary) -> Option<String> {
    match hash_of_checkpoint(model) {
        Ok(hash) if hash == summary.weights_hash => None,
        Ok(_) => Some(format!("{} is damaged or replaced: its hash is not that in summary.json", model.display())),
        Err(error) => Some(error.to_string()),
    }
}

/// A folder in the Hugging Face layout with the newest model of the run in `dir`: its own, or else `rebuilt`.
pub fn checkpoint(dir: &Path, rebuilt: &Path, device: &Options) -> Result<PathBuf> {
    if let Some(model) = exported(dir) {
        return Ok(model);
    }
    let run = SavedRun::read(dir)?;
    let step = run.last_step();
    if run.summary.is_none() {
        log::line(&format!("{} has not finished; this is its model after step {}", dir.display(), grouped(step)));
    }
    run.export(step, None, rebuilt, device)?;
    Ok(rebuilt.into())
}

/// A run that may be running, stopped or finished.
pub struct SavedRun {
    dir: PathBuf,
    stored: StoredRun,
    journal: Vec<SavedStep>,
    summary: Option<Summary>,
}

#[derive(Deserialize)]
struct ScoredLine {
    step: u64,
    base_valid_reward: Option<f64>,
    valid_reward: Option<f64>,
}

impl SavedRun {
    pub fn read(dir: &Path) -> Result<Self> {
        // The summary comes first, so that a run that ends meanwhile does not seem to lack steps.
        let stored = StoredRun::in_folder(dir)?;
        let stored = stored.ok_or_else(|| Failure::file(dir, "is not a run folder: it has no run.json"))?;
        let summary = read_summary(dir, &stored.settings.profile().objective)?;
        let saved = read_saved(dir)?;
        if let Some(loss) = saved.loss.filter(|_| summary.is_none()) {
            log::warning(&loss);
        }
        Ok(Self { dir: dir.into(), journal: saved.journal, stored, summary })
    }

    /// Warns if a finished run could no longer be rebuilt.
    pub fn check_journal(&self) {
        let journaled = self.journal.len() as u64;
        if journaled < self.last_step() {
            let dir = self.dir.display();
            let advice = "restore it, or delete summary.json and run this again to take those steps anew";
            log::warning(&format!("the journal in {dir} is missing or damaged after step {journaled}; {advice}"));
        }
    }

    pub fn last_step(&self) -> u64 {
        self.summary.as_ref().map_or(self.journal.len() as u64, |summary| summary.steps)
    }

    /// The first step with the highest held-out reward, and that reward. Scores under an earlier reward do not count.
    pub fn best_step(&self) -> Result<(u64, f64)> {
        let path = self.dir.join(METRICS_FILE);
        let change = self.stored.earlier_rewards.last().map(|earlier| earlier.until_step).filter(|&step| step > 0);
        let mut best: Option<(u64, f64)> = None;
        let mut consider = |line: &[u8], _| {
            let Ok(line) = serde_json::from_slice::<ScoredLine>(line) else { return ControlFlow::Continue(()) };
            for (step, reward) in [(0, line.base_valid_reward), (line.step, line.valid_reward)] {
                let counts = step <= self.last_step() && (change < Some(step) || step == self.last_step());
                if let Some(reward) = reward.filter(|&reward| counts && best.is_none_or(|(_, most)| reward > most)) {
                    best = Some((step, reward));
                }
            }
            ControlFlow::Continue(())
        };
        let read = std::fs::File::open(&path).and_then(|file| read_lines(file, 0..u64::MAX, &mut consider));
        let _ = read.map_err(|cause| Failure::file(&path, cause))?;
        best.ok_or_else(|| Failure::file(&self.dir, "no step has been scored yet; give --step a number"))
    }

    /// Writes the model after `step` into `out`, and returns its hash. `base` stands in for where the run found it.
    pub fn export(&self, step: u64, base: Option<&Path>, out: &Path, device: &Options) -> Result<String> {
        let hash = self.replay(step, base, device)?.export(out)?;
        match self.summary.as_ref().filter(|summary| summary.steps == step && summary.weights_hash != hash) {
            Some(summary) => {
                let hashes = format!("{hash}, but the run ended on {}", summary.weights_hash);
                Err(Failure::Other(format!("the model in {} has the hash {hashes}; do not use it", out.display())))
            }
            None => Ok(hash),
        }
    }

    fn replay(&self, step: u64, base: Option<&Path>, device: &Options) -> Result<Tuner> {
        let journaled = self.journal.len() as u64;
        if step > self.last_step() {
            return Err(Failure::file(&self.dir, format!("has only {}", counted(self.last_step(), "step"))));
        }
        if step > journaled {
            let advice = format!("restore it, or pass --step {journaled} to brood export");
            return Err(Failure::file(&self.dir, format!("its journal is damaged after step {journaled}; {advice}")));
        }
        let settings = &self.stored.settings;
        let base = base.unwrap_or(&settings.setup.model);
        if base.is_absolute() && !base.exists() {
            let problem = format!("its base {} is not there", base.display());
            return Err(Failure::file(&self.dir, format!("{problem}; name a copy with brood export --base")));
        }
        let mut options = Options::default();
        options.device = device.device.clone();
        options.threads = device.threads;
        options.cache_dir = device.cache_dir.clone();
        options.kv_cache_bytes = Some(REPLAY_KV_BYTES);
        options.tokenizer = settings.setup.tokenizer.clone();
        let stored = TunerSettings { stored: Some(&self.stored.base), ..TunerSettings::default() };
        let mut tuner = Tuner::open(base, &options, stored, &mut downloads())?;
        let mut meter = Meter::new(0.0);
        for (done, entry) in (0..step).zip(&self.journal) {
            if entry.fitness.len() != settings.pairs() as usize {
                return Err(Failure::file(&self.dir, "its journal is not of the population in its run.json"));
            }
            let at = Position { step: done, steps: entry.steps.unwrap_or(settings.steps) };
            let digest = apply_step(&mut tuner, settings, at, &entry.fitness)?.digest;
            if self.journal.get(done as usize + 1).is_some_and(|next| next.digest != digest) {
                let problem = format!("step {} gives other weights here than it did in the run", done + 1);
                let causes = "its run.json has been edited, or this device is faulty";
                return Err(Failure::Other(format!("{}: {problem}: {causes}", self.dir.display())));
            }
            meter.show((done + 1) as f64 / step as f64, || {
                format!("replaying step {} of {}", grouped(done + 1), grouped(step))
            });
        }
        Ok(tuner)
    }
}
