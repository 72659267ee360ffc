//! From a run's flags to its corpora and its open folder.

use std::path::{Path, PathBuf};

use brood_coordinator::{FirstState, InitFrom, Run, RunOptions};
use brood_corpus::{Cache, Corpus, Split};
use brood_egg::{Context, Origin};
use brood_kernels::Device;

use super::saved;
use crate::failure::{Failure, Result};
use crate::options::RunFlags;
use crate::screen::log;
use crate::screen::units::{counted, grouped};

pub struct Opened {
    pub run: Run,
    /// The sizes of its texts, for the banner.
    pub data: String,
}

/// Checks the settings before it builds the corpus, which may take long, and both before it touches the run folder.
pub fn open(flags: &RunFlags, workers: u32, cache_dir: &Path, device: Option<&Device>) -> Result<Opened> {
    check_out(flags)?;
    let request = flags.request();
    let seq_len = match brood_coordinator::read_settings(&flags.out)? {
        Some(_) => None,
        None => Some(request.resolve(&Context { workers, ..Context::default() })?.seq_len),
    };
    let (corpus, valid) = corpora(flags, cache_dir)?;
    let len = |corpus: &Corpus| corpus.as_ref().len() as u64;
    let lengths = valid.as_ref().map_or_else(|| Split::lengths(len(&corpus)), |valid| (len(&corpus), len(valid)));
    if let Some(seq_len) = seq_len {
        check_lengths(flags, lengths, seq_len)?;
    }
    let run = Run::open(RunOptions {
        out: flags.out.clone(),
        request,
        workers,
        corpus,
        valid,
        init_from: flags.init_from.clone().map(|path| init_from(path, device.cloned())),
        eval_every: flags.eval_every,
        keep_every: flags.keep_every,
    })?;
    Ok(Opened { run, data: format!("{} to train on, {} held out", counted(lengths.0, "byte"), grouped(lengths.1)) })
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

/// Where the text to score on lies in a folder of training text, it is not trained on.
fn corpora(flags: &RunFlags, cache_dir: &Path) -> Result<(Corpus, Option<Corpus>)> {
    let build = |paths: &[PathBuf], others: &[PathBuf]| {
        let leave_out = others.iter().cloned().chain([flags.out.clone(), cache_dir.to_owned()]);
        Cache::new(cache_dir).build(&flags.text.sources(paths, leave_out))
    };
    let valid = (!flags.valid.is_empty()).then(|| build(&flags.valid, &[])).transpose()?;
    let corpus = build(&flags.text.data, &flags.valid)?;
    if valid.as_ref().is_some_and(|valid| valid.hash() == corpus.hash()) {
        log::warning("--valid is the same text as --data, so its loss says nothing of other text");
    }
    Ok((corpus, valid))
}

fn check_lengths(flags: &RunFlags, (train, held_out): (u64, u64), seq_len: u32) -> Result<()> {
    if train <= seq_len.into() {
        let (train, window) = (counted(train, "byte"), seq_len + 1);
        let cause = format!("{train} to train on is shorter than a window of {window}; add text, or lower --seq-len");
        return Err(Failure::file(&flags.text.data[0], cause));
    }
    if held_out < 2 {
        return Err(Failure::file(flags.valid.first().unwrap_or(&flags.text.data[0]), "too short to score; add text"));
    }
    Ok(())
}

fn init_from(path: PathBuf, device: Option<Device>) -> InitFrom {
    let source = path.display().to_string();
    let load = move || {
        let state = saved::state(&path, device.as_ref())?;
        Ok(FirstState { bytes: state.to_bytes(), origin: Origin { shape: state.shape(), digest: state.digest() } })
    };
    InitFrom { source, load: Box::new(load) }
}
