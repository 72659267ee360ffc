//! A MODEL argument: a model file, or a run folder.

use std::path::Path;

use brood_coordinator::{Manifest, Saved, read_saved};
use brood_egg::{Model, Settings, State};
use brood_kernels::{Device, DeviceChoice, DeviceOptions};
use brood_models::internal::open;

use super::StoredRun;
use crate::failure::Result;
use crate::screen::log;
use crate::screen::units::{counted, grouped};

/// The multiply-adds of a replay that takes a CPU a few seconds.
const QUICK_REPLAY: f64 = 1e11;

/// The file's model, or the folder's newest. The journal of an unfinished run is ahead of its last snapshot, and is
/// replayed if that is quick.
pub fn model(path: &Path) -> Result<Model> {
    let unfinished = path.is_dir() && !path.join("summary.json").exists();
    if !unfinished {
        return Ok(open(path)?);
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
    let settings = StoredRun::read(&saved.manifest)?.settings;
    Ok((saved, settings))
}

/// Applies the journal to the snapshot, on `device` or else on the CPU.
fn replay(saved: &Saved, settings: &Settings, device: Option<&Device>) -> Result<State> {
    let device = device.cloned().map_or_else(|| Device::open(DeviceChoice::Cpu, &DeviceOptions::default()), Ok)?;
    let fitness: Vec<_> = saved.journal.iter().map(|step| step.fitness.clone()).collect();
    Ok(brood_worker::egg::replay(&device, settings, saved.state.as_deref(), saved.step, &fitness)?)
}
