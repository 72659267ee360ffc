//! From a tuning run's flags to its data, its rewards and its open folder.

use std::path::{Path, PathBuf};

use brood_coordinator::{RunFolder, RunOptions};
use brood_corpus::{Cache, Dataset};
use brood_worker::tune::{LoadedRewards, Rewards, Setup};

use super::advice::Advisor;
use super::request::{DataSizes, Request};
use super::spec::{Inputs, StoredRun};
use super::{MODEL_FOLDER, banner, saved};
use crate::failure::{Failure, Result};
use crate::options::TuneFlags;
use crate::screen::log;
use crate::screen::units::{counted, grouped};
use crate::tasks::{OpenedRun, is_pretrained};

/// Where a run keeps a base that it had to rebuild from another run.
const BASE_FOLDER: &str = "base";

/// What a command's flags come to before any model or run folder is opened.
pub(super) struct Checked {
    /// Without their data sets, and with the model as it was named.
    pub inputs: Inputs,
    pub data: Dataset,
    pub valid: Option<Dataset>,
    pub rewards: LoadedRewards,
}

/// Checks the settings, the data and the rewards, in the order of the time that this takes.
pub(super) fn check(flags: &TuneFlags, workers: u32, rewards: &Rewards) -> Result<Checked> {
    let request = Request::of(flags, workers)?;
    check_out(flags)?;
    let stored = StoredRun::in_folder(&flags.out)?;
    let model = match stored.filter(|stored| stored.request.model == request.model && !is_plain_base(&request.model)) {
        // The run that was the base may have gone on since, or be gone.
        Some(stored) => stored.settings.setup.model,
        None => base_name(&flags.model.name)?,
    };
    let (data, valid) = Dataset::read_with_valid(&flags.data, &flags.valid, &flags.scoring.prompt_field)?;
    let sizes = DataSizes { data: data.examples().len(), valid: valid.as_ref().map(|valid| valid.examples().len()) };
    if valid.is_none() && sizes.data < 2 {
        return Err(Failure::file(
            &flags.data[0],
            "has one prompt, so none can be held out; add more, or give --valid",
        ));
    }
    let valid_hash = valid.as_ref().map(Dataset::hash);
    if valid_hash == Some(data.hash()) {
        log::warning("--valid has the same prompts as --data, so its reward says nothing of other prompts");
    }
    let policy = flags.scoring.policy();
    let rewards = rewards.load(&policy, data.columns())?;
    let setup = Setup {
        model,
        tokenizer: flags.model.tokenizer.as_deref().map(absolute),
        dtype: flags.model.dtype.clone(),
        generation: flags.scoring.generation(flags.temperature),
        rewards: rewards.identities.clone(),
        policy,
    };
    let options = RunOptions { workers, eval_every: flags.eval_every, keep_every: None };
    let inputs = Inputs { request, setup, options, sizes, data_hash: data.hash(), valid_hash, datasets: Vec::new() };
    Ok(Checked { inputs, data, valid, rewards })
}

/// Opens a new run or a stored one. Should its base be another run's model that was never exported, that is rebuilt with
/// the `device`'s options.
pub fn open(flags: &TuneFlags, workers: u32, rewards: &Rewards, device: &brood_models::Options) -> Result<OpenedRun> {
    let Checked { mut inputs, data, valid, .. } = check(flags, workers, rewards)?;
    let cache = Cache::new(device.cache_dir.clone().unwrap_or_default());
    for dataset in [data].into_iter().chain(valid) {
        inputs.datasets.push(cache.store(&dataset.to_bytes())?);
    }
    let folder = RunFolder::lock(&flags.out)?;
    let manifest = folder.manifest()?;
    if saved::is_run(&inputs.setup.model) {
        let rebuilt = absolute(&flags.out).join(BASE_FOLDER);
        if manifest.is_none() {
            folder.dir().check()?;
            inputs.setup.model = saved::checkpoint(&inputs.setup.model, &rebuilt, device)?;
        } else {
            // Workers refuse it unless it is the same base under another name.
            inputs.setup.model.push(MODEL_FOLDER);
        }
    }
    let data = describe_data(inputs.sizes);
    let run = match manifest {
        Some(manifest) => inputs.resume(folder, manifest)?,
        None => inputs.create(folder)?,
    };
    Ok(OpenedRun {
        run,
        data,
        model: flags.out.join(MODEL_FOLDER).display().to_string(),
        announce: banner::announce,
        advise: Advisor::start(flags.scoring.generation(flags.temperature).max_tokens),
        summarize: banner::summarize,
    })
}

pub(super) fn describe_data(sizes: DataSizes) -> String {
    let data = counted(sizes.data as u64, "prompt");
    match sizes.valid {
        Some(valid) => format!("{data} to train on, {} held out", grouped(valid as u64)),
        None => format!("{data}, of which some are held out"),
    }
}

/// Workers and later commands may run in other folders. A hub id stays as it is.
fn absolute(name: &Path) -> PathBuf {
    name.canonicalize().unwrap_or_else(|_| name.into())
}

fn is_plain_base(name: &Path) -> bool {
    name.exists() && !saved::is_run(name)
}

/// An absolute path that is not here may still be on the workers, which alone open the model.
fn base_name(name: &Path) -> Result<PathBuf> {
    if is_pretrained(name) || (name.is_absolute() && !name.exists()) {
        return Ok(absolute(name));
    }
    let problem = if name.exists() { "is no pretrained model" } else { "does not exist" };
    let advice = "give a folder with a config.json, a hub id such as OWNER/NAME, or a tuning run's folder";
    Err(Failure::file(name, format!("{problem}; {advice}")))
}

fn check_out(flags: &TuneFlags) -> Result<()> {
    if flags.out.is_file() {
        return Err(Failure::file(&flags.out, "is a file; give --out a folder"));
    }
    // The part of it that exists may be a link.
    let out = std::path::absolute(&flags.out).unwrap_or_default();
    let existing = out.ancestors().find_map(|folder| folder.canonicalize().ok()).unwrap_or_default();
    let holds_out = |path: &PathBuf| path.is_dir() && existing.starts_with(absolute(path));
    if let Some(folder) = flags.data.iter().chain(&flags.valid).find(|path| holds_out(path)) {
        let problem = format!("lies in {}, so its files would be read as data", folder.display());
        return Err(Failure::file(&flags.out, format!("{problem}; give --out a folder elsewhere")));
    }
    let model = absolute(&flags.model.name);
    if flags.out.exists() && (model == existing || model == existing.join(MODEL_FOLDER)) {
        return Err(Failure::file(&flags.out, "holds the model that is to be tuned; choose a new --out"));
    }
    if !flags.out.join("run.json").exists() && flags.out.join(MODEL_FOLDER).exists() {
        return Err(Failure::file(&flags.out, "holds a model/ that the run would replace; choose a new --out"));
    }
    Ok(())
}
