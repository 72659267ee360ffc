//! `brood export`.

use std::path::Path;

use brood_coordinator::Manifest;
use brood_models::internal::MODEL_FILE;
use serde_json::json;

use crate::failure::{Failure, Result};
use crate::options::{Export, StepChoice};
use crate::screen::units::grouped;
use crate::screen::{log, output};
use crate::tasks::tune::MODEL_FOLDER;
use crate::tasks::tune::saved::{SavedRun, has_finished};

pub fn run(flags: &Export) -> Result<()> {
    let dir = &flags.model;
    if Manifest::read(dir)?.is_some_and(|manifest| manifest.task == brood_egg::TASK) {
        return Err(Failure::file(
            dir,
            format!("is a run of EGG, which needs no export: its model is its {MODEL_FILE}"),
        ));
    }
    let run = SavedRun::read(dir)?;
    let step = match flags.step {
        Some(StepChoice::Number(step)) => step,
        Some(StepChoice::Best) => {
            let (step, reward) = run.best_step()?;
            let base = if step == 0 { ", which is the base" } else { "" };
            log::line(&format!("the best held-out reward is {reward:.4}, after step {}{base}", grouped(step)));
            step
        }
        None => run.last_step(),
    };
    check_out(flags, has_finished(dir) && step == run.last_step())?;
    if flags.step.is_none() && !has_finished(dir) {
        log::line(&format!("{} has not finished; this is its model after step {}", dir.display(), grouped(step)));
    }
    let weights_hash = run.export(step, flags.base.as_deref(), &flags.out, &flags.device.model_options())?;
    let model = flags.out.display().to_string();
    let json = json!({ "model": model, "step": step, "weights_hash": weights_hash });
    output::result(
        &flags.output,
        &json,
        &output::fields([("model", model), ("step", grouped(step)), ("weights", weights_hash)]),
    )
}

/// A run's own `model/` stands for the run in every command, so only its last model may go there.
fn check_out(flags: &Export, is_last_model: bool) -> Result<()> {
    let out = &flags.out;
    let real = |path: &Path| std::path::absolute(path).ok()?.parent()?.canonicalize().ok();
    if out.ends_with(MODEL_FOLDER) && real(out).is_some() && real(out) == flags.model.canonicalize().ok() {
        let refusal = || Failure::file(out, "is for the model that the run ends on; choose another --out");
        return if is_last_model { Ok(()) } else { Err(refusal()) };
    }
    let has = |name: &str| out.join(name).exists();
    let problem = if out.is_file() {
        "is a file; give --out a folder"
    } else if has("run.json") {
        "is a run folder; choose another --out"
    } else if has("model.safetensors.index.json") || has("adapter_config.json") {
        "holds another kind of checkpoint, which would hide the new one; choose another --out"
    } else if (has("config.json") || has(MODEL_FILE)) && !flags.overwrite {
        "holds a model; choose another --out, or pass --overwrite"
    } else {
        return Ok(());
    };
    Err(Failure::file(out, problem))
}
