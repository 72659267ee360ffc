//! Resolves what was asked for into a run for the coordinator, or checks it against a stored run.

use std::cell::OnceCell;

use brood_coordinator::{
    Calibration, Manifest, Measured, NewRun, Run, RunFolder, RunOptions, RunSpec, SavedState, Summary,
};
use brood_corpus::{Corpus, Hash, ReaderVersion, Split, Watch};
use brood_dashboard::RunDescription;
use brood_egg::loss::score_window_count;
use brood_egg::{Context, Fleet, NgramLosses, Origin, Prior, Request, Settings, State, TASK};
use brood_es::JsonObject;
use brood_proto::Error;
use serde::{Deserialize, Serialize};

use super::banner::{BIGRAM_KEY, TRIGRAM_KEY};
use super::saved;
use crate::screen::log;
use crate::tasks::{id_of, usage};

/// EGG's part of `run.json`.
#[derive(Serialize, Deserialize)]
pub struct StoredRun {
    pub settings: Settings,
    request: Request,
    pub corpus_hash: Hash,
    /// Whether part of the corpus is held out of training.
    pub held_out: bool,
    /// What the user called the corpus. The first release stored neither this nor the next.
    #[serde(default)]
    data_name: Option<String>,
    /// Of the `--valid` text that it was last started with.
    #[serde(default)]
    valid_hash: Option<Hash>,
    /// The rules by which its files became the corpus.
    #[serde(default = "reader_of_the_first_release")]
    pub reader: ReaderVersion,
    /// Of a run that `auto` planned, the flags that repeat it. They are only for people to read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    flags: Option<String>,
}

fn reader_of_the_first_release() -> ReaderVersion {
    ReaderVersion::V1
}

impl StoredRun {
    pub fn read(manifest: &Manifest) -> Result<Self, Error> {
        if manifest.task != TASK {
            let path = manifest.path().display();
            let task = &manifest.task;
            return Err(usage(format!("{path}: this is a run of the task {task:?}, and not of EGG")));
        }
        manifest.details()
    }

    pub fn describe(&self, manifest: &Manifest) -> RunDescription {
        let mut profile = self.settings.profile();
        let hash = format!("{:.8}", self.corpus_hash.to_string());
        let data = self.data_name.as_ref().map_or(hash.clone(), |name| format!("{name} ({hash})"));
        profile.shown_settings.push(("data", data));
        if !self.held_out {
            let valid = self.valid_hash.map_or("unknown".into(), |hash| format!("{:.8}", hash.to_string()));
            profile.shown_settings.push(("valid", valid));
        }
        if let (Some(name), Some(digest)) = (&manifest.init_from, self.settings.origin) {
            profile.shown_settings.push(("init-from", format!("{name} ({:08x})", digest >> 32)));
        }
        let split = self.held_out.then(|| format!("held out of {}", self.corpus_hash));
        RunDescription { profile, scored_on: split.or(self.valid_hash.map(|hash| hash.to_string())) }
    }
}

/// All that a run is resolved from, but the fleet's speed.
pub struct Inputs {
    request: Request,
    options: RunOptions,
    corpus: Corpus,
    /// What the user called it.
    pub data_name: Option<String>,
    /// Without it, held-out text is split from the corpus.
    valid: Option<Corpus>,
    /// The model to start from, as the user named it.
    init_from: Option<String>,
    /// That model's state, if it had to be read.
    first: Option<(Origin, SavedState)>,
    ngrams: OnceCell<Option<NgramLosses>>,
}

/// What a new run is for.
#[derive(Clone, Copy)]
enum Purpose {
    Training = 0,
    Calibration,
    Probe,
}

impl Inputs {
    /// For a run that starts from random weights.
    pub fn new(request: Request, options: RunOptions, corpus: Corpus, valid: Option<Corpus>) -> Self {
        Self { request, options, corpus, data_name: None, valid, init_from: None, first: None, ngrams: OnceCell::new() }
    }

    /// Starts from the model that the user named `source`. A run that has started under that name needs no `state`.
    pub fn start_from(&mut self, source: String, state: Option<State>) {
        self.init_from = Some(source);
        self.first = state.map(|state| {
            let digest = state.digest();
            (Origin { shape: state.shape(), digest }, SavedState { digest, bytes: state.to_bytes().into() })
        });
    }

    /// The bytes to train on, and those held out.
    pub fn lengths(&self) -> (u64, u64) {
        let length = |text: &Corpus| text.as_ref().len() as u64;
        match &self.valid {
            Some(valid) => (length(&self.corpus), length(valid)),
            None => Split::lengths(length(&self.corpus)),
        }
    }

    /// A new run in `folder`.
    pub fn create(self, folder: RunFolder) -> Result<Run, Error> {
        let options = self.options;
        let request = self.request.clone();
        Run::create(folder, if request.is_auto() { self.probe()? } else { self.calibrate(request)? }, options)
    }

    /// A throwaway run that takes no step. The workers' own timings of it are enough for `auto` to plan by.
    fn probe(self) -> Result<NewRun, Error> {
        let settings = self.request.probe().resolve(&self.context(None)).map_err(usage)?;
        let shape = settings.shape;
        let spec = self.new_spec(settings, Purpose::Probe)?;
        let plan = move |measured: Measured| {
            let fleet = Fleet::measured(shape, measured.tokens_per_second, &measured.gpu_granules);
            let planned = self.request.planned(&fleet, self.lengths().0, &self.context(None)).map_err(usage)?;
            self.calibrate(planned)
        };
        Ok(NewRun { spec, calibration: Some(Calibration { minutes: None, resolve: Box::new(plan) }) })
    }

    /// The run of a `request` that leaves nothing to `auto`. A budget in minutes takes throwaway steps first.
    fn calibrate(self, request: Request) -> Result<NewRun, Error> {
        let settings = request.resolve(&self.context(None)).map_err(usage)?;
        let Some(minutes) = request.minutes else {
            return Ok(NewRun { spec: self.new_spec(settings, Purpose::Training)?, calibration: None });
        };
        let spec = self.new_spec(settings, Purpose::Calibration)?;
        let settle = move |measured: Measured| {
            let settings = request.resolve(&self.context(Some(measured.tokens_per_second))).map_err(usage)?;
            Ok(NewRun { spec: self.new_spec(settings, Purpose::Training)?, calibration: None })
        };
        Ok(NewRun { spec, calibration: Some(Calibration { minutes: Some(minutes.into()), resolve: Box::new(settle) }) })
    }

    /// The run in `folder`, if it is the one that was asked for.
    pub fn resume(self, folder: RunFolder, manifest: Manifest) -> Result<Run, Error> {
        let mut stored = StoredRun::read(&manifest)?;
        let changes = self.changes(&manifest, &stored)?;
        if !changes.is_empty() {
            let dir = folder.dir().display();
            let changes = changes.join(", ");
            return Err(usage(format!(
                "{dir} holds a different run: {changes}. Choose a new --out, \
                 with --init-from {dir} to go on from this run's weights"
            )));
        }
        let dir = folder.dir().clone();
        let has_its_model = |summary: &Summary| {
            let model = saved::final_model(&dir, summary);
            model.inspect_err(|fault| log::warning(&format!("{fault}; rebuilding it from the run's snapshot"))).is_ok()
        };
        let mut run = Run::resume(folder, self.spec(manifest.clone(), &stored.settings)?, self.options, has_its_model)?;
        let valid_hash = self.valid.as_ref().map(Corpus::hash);
        if stored.valid_hash != valid_hash {
            stored.valid_hash = valid_hash;
            run.amend(Manifest::new(manifest.id, TASK, manifest.init_from, &stored), None);
        }
        Ok(run)
    }

    fn context(&self, tokens_per_second: Option<f64>) -> Context {
        let origin = self.first.as_ref().map(|(origin, _)| *origin);
        Context { workers: self.options.workers, origin, tokens_per_second }
    }

    fn new_spec(&self, mut settings: Settings, purpose: Purpose) -> Result<RunSpec, Error> {
        if settings.wants_prior() {
            settings.prior = Some(self.read_texts(|train, _| Prior::of(train))?);
        }
        let stored = StoredRun {
            flags: self.request.is_auto().then(|| settings.flags()),
            settings,
            request: self.request.clone(),
            corpus_hash: self.corpus.hash(),
            held_out: self.valid.is_none(),
            data_name: self.data_name.clone(),
            valid_hash: self.valid.as_ref().map(Corpus::hash),
            reader: ReaderVersion::LATEST,
        };
        // A throwaway run may have the very settings of the next.
        let id = id_of(&(&stored.settings, stored.corpus_hash, stored.held_out))? ^ purpose as u64;
        self.spec(Manifest::new(id, TASK, self.init_from.clone(), &stored), &stored.settings)
    }

    /// `read` gets the text that is trained on, and the text that is held out.
    fn read_texts<T>(&self, read: impl Fn(&[u8], &[u8]) -> T) -> Result<T, Error> {
        if let Some(valid) = &self.valid {
            let mut watch = Watch::default().with(&self.corpus).with(valid);
            return watch.read(|| read(self.corpus.as_ref(), valid.as_ref())).map_err(usage);
        }
        let split = self.corpus.split().map_err(usage)?;
        Watch::default().with_split(&split).read(|| read(split.train.as_ref(), split.held_out.as_ref())).map_err(usage)
    }

    fn summary_facts(&self) -> Result<JsonObject, Error> {
        let ngrams = match self.ngrams.get() {
            Some(&known) => known,
            None => self.read_texts(NgramLosses::of).map(|found| *self.ngrams.get_or_init(|| found))?,
        };
        let mut facts = JsonObject::from([("corpus_hash".into(), self.corpus.hash().to_string().into())]);
        if let Some(NgramLosses { bigram, trigram }) = ngrams {
            facts.extend([(BIGRAM_KEY.into(), bigram.into()), (TRIGRAM_KEY.into(), trigram.into())]);
        }
        Ok(facts)
    }

    fn spec(&self, manifest: Manifest, settings: &Settings) -> Result<RunSpec, Error> {
        let (train_bytes, held_out_bytes) = self.lengths();
        if train_bytes <= u64::from(settings.seq_len) || held_out_bytes < 2 {
            return Err(usage(format!(
                "{train_bytes} bytes to train on and {held_out_bytes} held out are too few for a seq-len of {}",
                settings.seq_len
            )));
        }
        Ok(RunSpec {
            manifest,
            profile: settings.profile(),
            datasets: [self.corpus.clone()].into_iter().chain(self.valid.clone()).collect(),
            held_out_items: score_window_count(held_out_bytes) as u32,
            first_state: self.first.as_ref().map(|(_, state)| state.clone()),
            summary_facts: self.summary_facts()?,
            facts: String::new(),
        })
    }

    /// All that reaches the weights and differs from a stored run.
    fn changes(&self, manifest: &Manifest, run: &StoredRun) -> Result<Vec<String>, Error> {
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
        if self.first.as_ref().is_some_and(|(origin, _)| Some(origin.digest) != run.settings.origin) {
            let [was, now] = [&manifest.init_from, &self.init_from].map(|name| name.as_deref().unwrap_or("not set"));
            changes.push(format!("init-from was {was} and is now {now}"));
        }
        Ok(changes)
    }
}
