//! From a run's flags to its corpora and its open folder.

use std::path::{Path, PathBuf};

use brood_coordinator::{Manifest, RunFolder, RunOptions};
use brood_corpus::{Cache, Corpus, Purpose, ReaderVersion, Sources};
use brood_egg::Context;
use brood_kernels::Device;
use brood_models::internal::MODEL_FILE;

use super::{Inputs, StoredRun, banner, saved};
use crate::failure::{Failure, Result};
use crate::options::RunFlags;
use crate::screen::log;
use crate::screen::units::{counted, grouped};
use crate::tasks::{OpenedRun, is_pretrained};

/// Checks the settings before it builds the corpus, which may take long, and both before it touches the run folder.
pub fn open(flags: &RunFlags, workers: u32, cache_dir: &Path, device: Option<&Device>) -> Result<OpenedRun> {
    check_out(flags)?;
    let request = flags.request();
    let mut new_settings = None;
    let mut reader = ReaderVersion::LATEST;
    if let Some(manifest) = Manifest::read(&flags.out)? {
        reader = StoredRun::read(&manifest)?.reader;
    } else {
        check_init_from(flags)?;
        let checked = if request.is_auto() { request.probe() } else { request.clone() };
        new_settings = Some(checked.resolve(&Context { workers, ..Context::default() })?);
    }
    let (corpus, valid) = corpora(flags, reader, cache_dir)?;
    let options = RunOptions { workers, eval_every: flags.eval_every, keep_every: flags.keep_every };
    let announce = if request.is_auto() { banner::announce_plan } else { banner::announce };
    let mut inputs = Inputs::new(request, options, corpus, valid);
    let others = if flags.text.data.len() > 1 { format!(" and {} more", flags.text.data.len() - 1) } else { "".into() };
    inputs.data_name = Some(format!("{}{others}", flags.text.data[0].display()));
    let (train, held_out) = inputs.lengths();
    if let Some(settings) = new_settings {
        check_lengths(flags, train, held_out, settings.seq_len)?;
    }

    let folder = RunFolder::lock(&flags.out)?;
    let manifest = folder.manifest()?;
    if let Some(path) = &flags.init_from {
        // A run that resumes under the same name does not read the model again, so it may be gone by then.
        let source = path.display().to_string();
        let is_known = manifest.as_ref().is_some_and(|manifest| manifest.init_from.as_ref() == Some(&source));
        inputs.start_from(source, if is_known { None } else { Some(saved::state(path, device)?) });
    }
    let run = match manifest {
        Some(manifest) => inputs.resume(folder, manifest)?,
        None => inputs.create(folder)?,
    };
    let data = format!("{} to train on, {} held out", counted(train, "byte"), grouped(held_out));
    Ok(OpenedRun {
        run,
        data,
        model: flags.out.join(MODEL_FILE).display().to_string(),
        announce,
        advise: Box::new(|_| {}),
        summarize: banner::summarize,
    })
}

fn check_out(flags: &RunFlags) -> Result<()> {
    let Ok(out) = flags.out.canonicalize() else { return Ok(()) };
    if !out.is_dir() {
        return Err(Failure::file(&flags.out, "is a file; give --out a folder"));
    }
    if flags.text.data.iter().chain(&flags.valid).any(|path| path.canonicalize().is_ok_and(|path| path == out)) {
        return Err(Failure::file(
            &flags.out,
            "holds the data; give --out a folder of its own, which may lie inside it",
        ));
    }
    Ok(())
}

fn check_init_from(flags: &RunFlags) -> Result<()> {
    let Some(source) = flags.init_from.as_ref().filter(|source| is_pretrained(source)) else { return Ok(()) };
    let problem = if source.exists() { "is a pretrained model" } else { "does not exist here" };
    let advice = format!("to fine-tune a pretrained model, use brood tune --model {}", source.display());
    Err(Failure::file(source, format!("{problem}, and --init-from takes only an EGG model or run; {advice}")))
}

/// Where the text to score on lies in a folder of training text, it is not trained on.
fn corpora(flags: &RunFlags, reader: ReaderVersion, cache_dir: &Path) -> Result<(Corpus, Option<Corpus>)> {
    let sources = |paths: &[PathBuf], others: &[PathBuf]| {
        let leave_out = others.iter().cloned().chain([flags.out.clone(), cache_dir.to_owned()]);
        Sources { reader, ..flags.text.sources(paths, leave_out) }
    };
    let cache = Cache::new(cache_dir);
    let mut data = sources(&flags.text.data, &flags.valid);
    let mut valid = None;
    if !flags.valid.is_empty() {
        // One --text-field serves both, so it is refused only if neither has records.
        let held_out =
            Sources { purpose: Purpose::Evaluation, field_is_used_elsewhere: true, ..sources(&flags.valid, &[]) };
        data.field_is_used_elsewhere = data.text_field.is_some() && held_out.may_hold_records()?;
        valid = Some(cache.build(&held_out)?);
    }
    let corpus = cache.build(&data)?;
    if valid.as_ref().is_some_and(|valid| valid.hash() == corpus.hash()) {
        log::warning("--valid is the same text as --data, so its loss says nothing of other text");
    }
    Ok((corpus, valid))
}

fn check_lengths(flags: &RunFlags, train: u64, held_out: u64, seq_len: u32) -> Result<()> {
    if train <= seq_len.into() {
        let train = counted(train, "byte");
        let window = seq_len + 1;
        let cause = format!("{train} to train on is shorter than a window of {window}; add text, or lower --seq-len");
        return Err(Failure::file(&flags.text.data[0], cause));
    }
    if held_out < 2 {
        return Err(Failure::file(flags.valid.first().unwrap_or(&flags.text.data[0]), "too short to score; add text"));
    }
    Ok(())
}
