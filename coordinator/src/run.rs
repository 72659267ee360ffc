//! Opens a run: a new one from what was asked for, or a stored one if that is what was asked for.

use std::num::NonZeroU64;
use std::path::PathBuf;

use brood_corpus::{Corpus, Split};
use brood_egg::{Context, Origin, Prior, Request, Settings};
use brood_proto::Error;
use brood_proto::wire::{self, Bytes, MAX_WORKERS};

use crate::event::Summary;
use crate::folder::{Folder, Manifest, VERSION, Writer};
use crate::machine::{History, Mark, Plan, Snapshot};

/// What [`Run::open`] needs.
pub struct RunOptions {
    /// The run folder.
    pub out: PathBuf,
    /// The settings that the user gave.
    pub request: Request,
    /// The workers that a new run waits for.
    pub workers: u32,
    /// The text to train on.
    pub corpus: Corpus,
    /// The held-out text. Without it, some is split from the corpus.
    pub valid: Option<Corpus>,
    /// The model to start from, if not a random one.
    pub init_from: Option<InitFrom>,
    /// Score all held-out text every so many steps. By default a sample of it is scored some 20 times.
    pub eval_every: Option<NonZeroU64>,
    /// Keep the model of every so many steps, under `kept/`.
    pub keep_every: Option<NonZeroU64>,
}

/// A model to start from.
pub struct InitFrom {
    /// As the user named it.
    pub source: String,
    /// Reads it. A run that resumes under the same `source` does not call this, so the source may be gone by then.
    pub load: Box<dyn FnOnce() -> Result<FirstState, Error>>,
}

/// A run's first state.
pub struct FirstState {
    /// As a worker's snapshot would hold it.
    pub bytes: Vec<u8>,
    /// Its shape and digest.
    pub origin: Origin,
}

/// A locked run folder, and the run in it.
pub struct Run {
    pub(crate) folder: Folder,
    /// Set if the run has started before and is not finished.
    pub(crate) writer: Option<Writer>,
    pub(crate) brief: Brief,
    pub(crate) plan: Plan,
    pub(crate) history: History,
    pub(crate) warnings: Vec<String>,
}

/// All that a new run is resolved from, but the fleet's speed.
#[derive(Clone)]
pub(crate) struct Brief {
    request: Request,
    workers: u32,
    pub corpus: Corpus,
    pub valid: Option<Corpus>,
    init_from: Option<String>,
    first: Option<(Origin, Bytes)>,
    eval_every: Option<NonZeroU64>,
    keep_every: Option<NonZeroU64>,
}

fn usage(error: impl ToString) -> Error {
    Error::Usage(error.to_string())
}

impl Run {
    /// Locks the folder, and reads the run in it or prepares a new one. A new run is stored when it starts.
    pub fn open(options: RunOptions) -> Result<Self, Error> {
        let RunOptions { out, request, workers, corpus, valid, init_from, eval_every, keep_every } = options;
        if !(1..=MAX_WORKERS).contains(&(workers as usize)) {
            return Err(usage(format!("workers is {workers}, but must be from 1 to {MAX_WORKERS}")));
        }
        let source = init_from.as_ref().map(|init| init.source.clone());
        let mut brief =
            Brief { request, workers, corpus, valid, init_from: source, first: None, eval_every, keep_every };
        let folder = Folder::lock(&out)?;
        let manifest = Manifest::read(&out)?;
        let known = |init: &InitFrom| manifest.as_ref().is_some_and(|run| run.init_from.as_ref() == Some(&init.source));
        if let Some(init) = init_from.filter(|init| !known(init)) {
            let first = (init.load)()?;
            brief.first = Some((first.origin, first.bytes.into()));
        }
        if let Some(manifest) = manifest {
            return Self::resume(folder, brief, &manifest);
        }
        folder.check_unused()?;
        let (plan, history) = brief.resolve(None)?;
        Ok(Self { folder, writer: None, brief, plan, history, warnings: Vec::new() })
    }

    fn resume(folder: Folder, brief: Brief, manifest: &Manifest) -> Result<Self, Error> {
        let changes = brief.changes(manifest)?;
        if !changes.is_empty() {
            let (dir, changes) = (folder.dir().display(), changes.join(", "));
            return Err(usage(format!(
                "{dir} holds a different run: {changes}. Choose a new --out, \
                 with --init-from {dir} to go on from this run's weights"
            )));
        }
        let plan = Plan { resumed: true, finished: folder.summary()?, ..brief.plan(manifest.id, &manifest.settings)? };
        let (mut history, mut writer, mut warnings) = (History::default(), None, Vec::new());
        if plan.finished.is_none() {
            let resumed = folder.resume(manifest, &mut warnings)?;
            (history, writer) = (resumed.0, Some(resumed.1));
        }
        Ok(Self { folder, writer, brief, plan, history, warnings })
    }

    /// The run's settings. A new run with a budget in minutes has the preset's steps until its speed is measured.
    pub fn settings(&self) -> &Settings {
        &self.plan.settings
    }

    /// The steps taken so far.
    pub fn step(&self) -> u64 {
        self.summary().map_or(self.history.head().step, |summary| summary.steps)
    }

    /// Set if the run has finished.
    pub fn summary(&self) -> Option<&Summary> {
        self.plan.finished.as_ref()
    }
}

impl Brief {
    /// A new run. With a budget in minutes and no speed yet, it is the trial that measures one.
    pub fn resolve(&self, tokens_per_second: Option<f64>) -> Result<(Plan, History), Error> {
        let origin = self.first.as_ref().map(|first| first.0);
        let context = Context { workers: self.workers, origin, tokens_per_second };
        let mut settings = self.request.resolve(&context).map_err(usage)?;
        if settings.wants_prior() {
            settings.prior = Some(match self.valid {
                Some(_) => Prior::of(self.corpus.as_ref()),
                None => Prior::of(self.corpus.split().map_err(usage)?.train.as_ref()),
            });
        }
        let minutes = self.request.minutes.filter(|_| tokens_per_second.is_none());
        let trial = minutes.map(|minutes| (f64::from(minutes) * 60.0 / 20.0).clamp(0.3, 2.0));
        let identity = (&settings, self.corpus.hash(), self.valid.is_none(), trial.is_some());
        let hash = blake3::hash(&serde_json::to_vec(&identity).map_err(usage)?);
        let id = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
        let state = self.first.clone().map(|(origin, bytes)| (origin.digest, bytes));
        let first = Snapshot { mark: Mark { step: 0, chain: id }, seconds: 0.0, state };
        Ok((Plan { trial, ..self.plan(id, &settings)? }, History::new(first)))
    }

    pub fn manifest(&self, id: u64, settings: Settings) -> Manifest {
        Manifest {
            version: VERSION,
            id,
            settings,
            request: self.request.clone(),
            corpus_hash: self.corpus.hash(),
            held_out: self.valid.is_none(),
            init_from: self.init_from.clone(),
        }
    }

    fn plan(&self, id: u64, settings: &Settings) -> Result<Plan, Error> {
        let length = |text: &Corpus| text.as_ref().len() as u64;
        let name = |text: &Corpus| wire::Text {
            hash: Bytes::copy_from_slice(&text.hash().0),
            length: length(text),
            path: text.path().to_string_lossy().into_owned(),
        };
        let (train_bytes, held_out_bytes) = match &self.valid {
            Some(valid) => (length(&self.corpus), length(valid)),
            None => Split::lengths(length(&self.corpus)),
        };
        if train_bytes <= u64::from(settings.seq_len) || held_out_bytes < 2 {
            return Err(usage(format!(
                "{train_bytes} bytes to train on and {held_out_bytes} held out are too few for a seq-len of {}",
                settings.seq_len
            )));
        }
        let (corpus, valid) = (Some(name(&self.corpus)), self.valid.as_ref().map(name));
        Ok(Plan {
            run: wire::Run {
                id,
                settings: serde_json::to_string(settings).map_err(usage)?,
                corpus,
                valid,
                heartbeat_millis: 0,
            },
            settings: settings.clone(),
            corpus_hash: self.corpus.hash().to_string(),
            held_out_bytes,
            workers: self.workers as usize,
            resumed: false,
            eval_every: self.eval_every,
            keep_every: self.keep_every,
            trial: None,
            finished: None,
        })
    }

    /// All that reaches the weights and differs from a stored run.
    fn changes(&self, run: &Manifest) -> Result<Vec<String>, Error> {
        let settings = self.request.changes(&run.request, &run.settings).map_err(usage)?;
        let mut changes: Vec<String> = settings.iter().map(ToString::to_string).collect();
        if run.corpus_hash != self.corpus.hash() {
            let [was, now] = [run.corpus_hash, self.corpus.hash()].map(|hash| hash.to_string());
            changes.push(format!("the data has changed (its corpus hash was {was:.12} and is now {now:.12})"));
        }
        if run.held_out != self.valid.is_none() {
            let change = if run.held_out { "was not given and now is" } else { "was given and now is not" };
            changes.push(format!("--valid {change}, which changes the text that is trained on"));
        }
        if self.first.as_ref().is_some_and(|first| Some(first.0.digest) != run.settings.origin) {
            let [was, now] = [&run.init_from, &self.init_from].map(|source| source.as_deref().unwrap_or("not set"));
            changes.push(format!("init-from was {was} and is now {now}"));
        }
        Ok(changes)
    }
}
