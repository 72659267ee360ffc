//! A MODEL argument: a model file, or a run folder.

use std::path::Path;

use brood_coordinator::{Manifest, Saved, Summary, read_saved};
use brood_egg::{Model, Settings, State};
use brood_kernels::{Device, DeviceChoice, DeviceOptions};
use brood_models::internal::{MODEL_FILE, open, weights_hash};

use super::StoredRun;
use crate::failure::{Failure, Result};
use crate::screen::log;
use crate::screen::units::{counted, grouped};
use crate::tasks::summary_of;

/// The multiply-adds of a replay that takes a CPU a few seconds.
const QUICK_REPLAY: f64 = 1e11;

/// The file's model, or the folder's newest. The journal of an unfinished run is ahead of its last snapshot, and is
/// replayed if that is quick.
pub fn model(path: &Path) -> Result<Model> {
    if !path.is_dir() {
        return Ok(open(path)?);
    }
    if let Some(summary) = summary_of(path) {
        return final_model(path, &summary).or_else(|fault| rebuild(path, &summary, &fault));
    }
    let Ok((mut saved, settings)) = read_run(path) else { return Ok(open(path)?) };
    let votes = settings.shape.parameters() as f64 * f64::from(settings.pairs());
    if votes * saved.journal.len() as f64 > QUICK_REPLAY && saved.step > 0 {
        saved.journal.clear();
    }
    let step = grouped(saved.step + saved.journal.len() as u64);
    let steps = grouped(settings.steps);
    log::line(&format!("{} has not finished; this is its model after step {step} of {steps}", path.display()));
    Ok(replay(&saved, &settings, None)?.model())
}

/// The model in a finished run's folder, or why that is not the one that the run ended on.
pub fn final_model(dir: &Path, summary: &Summary) -> std::result::Result<Model, String> {
    let path = dir.join(MODEL_FILE);
    if !path.exists() {
        return Err(format!("{} is missing", path.display()));
    }
    let model = open(&path).map_err(|error| error.to_string())?;
    if weights_hash(&model) != summary.weights_hash {
        return Err(format!("{} is damaged or replaced: its hash is not that in summary.json", path.display()));
    }
    Ok(model)
}

/// A finished run's model from its last snapshot, since its file has a `fault`.
fn rebuild(dir: &Path, summary: &Summary, fault: &str) -> Result<Model> {
    let rebuilt = read_run(dir).and_then(|(saved, settings)| replay(&saved, &settings, None));
    match rebuilt.map(|state| state.model()) {
        Ok(model) if weights_hash(&model) == summary.weights_hash => {
            log::warning(&format!("{fault}; using the run's snapshot. The run's own command writes the file again"));
            Ok(model)
        }
        _ => Err(Failure::Usage(format!("{fault}; no snapshot gives the run's model, so restore the file"))),
    }
}

/// The state to train on from. A run folder gives its master weights after its last step.
pub fn state(path: &Path, device: Option<&Device>) -> Result<State> {
    if !path.is_dir() || Manifest::read(path)?.is_none() {
        return Ok(State::from_model(&open(path)?));
    }
    let (saved, settings) = read_run(path)?;
    if !saved.journal.is_empty() {
        log::line(&format!("replaying {} of {}", counted(saved.journal.len() as u64, "step"), path.display()));
    }
    replay(&saved, &settings, device)
}

fn read_run(dir: &Path) -> Result<(Saved, Settings)> {
    let saved = read_saved(dir)?;
    if let Some(loss) = &saved.loss {
        log::warning(loss);
    }
    let settings = StoredRun::read(&saved.manifest)?.settings;
    Ok((saved, settings))
}

/// Applies the journal to the snapshot, on `device` or else on the CPU.
fn replay(saved: &Saved, settings: &Settings, device: Option<&Device>) -> Result<State> {
    let device = device.cloned().map_or_else(|| Device::open(DeviceChoice::Cpu, &DeviceOptions::default()), Ok)?;
    let fitness: Vec<_> = saved.journal.iter().map(|step| step.fitness.clone()).collect();
    Ok(brood_worker::egg::replay(&device, settings, saved.state.as_deref(), saved.step, &fitness)?)
}
