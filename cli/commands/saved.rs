//! A MODEL argument: a model file, or a run folder.

use std::path::Path;

use brood_es::{Model, State};
use brood_kernels::{Device, DeviceChoice, DeviceOptions};
use brood_models::internal::{MODEL_FILE, open};

use crate::failure::Result;
use crate::screen::log;
use crate::screen::units::counted;

fn is_run(path: &Path) -> Result<bool> {
    Ok(path.is_dir() && brood_coordinator::read_settings(path)?.is_some())
}

/// The file's model, or the folder's newest. A run that stopped before its first snapshot has only its journal.
pub fn model(path: &Path) -> Result<Model> {
    if !path.join(MODEL_FILE).exists() && is_run(path)? {
        return Ok(state(path, None)?.model());
    }
    Ok(open(path)?)
}

/// The state to train on from. A run folder gives its master weights after its last step, which `device` or else the
/// CPU replays from the journal.
pub fn state(path: &Path, device: Option<&Device>) -> Result<State> {
    if !is_run(path)? {
        return Ok(State::from_model(&open(path)?));
    }
    let saved = brood_coordinator::read_saved(path)?;
    if !saved.fitness.is_empty() {
        log::line(&format!("replaying {} of {}", counted(saved.fitness.len() as u64, "step"), path.display()));
    }
    let device = device.cloned().map_or_else(|| Device::open(DeviceChoice::Cpu, &DeviceOptions::default()), Ok)?;
    Ok(brood_worker::replay(&device, &saved.settings, saved.state.as_deref(), saved.step, &saved.fitness)?)
}
