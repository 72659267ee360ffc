//! Resolves what was asked for into a run for the coordinator, or checks it against a stored run.

use brood_coordinator::{Calibration, Manifest, Run, RunFolder, RunOptions, RunSpec, SavedState, Summary};
use brood_corpus::{Corpus, Hash, ReaderVersion, Split, Watch};
use brood_dashboard::RunDescription;
use brood_egg::loss::score_window_count;
use brood_egg::{Context, Origin, Prior, Request, Settings, State, TASK};
use brood_es::JsonObject;
use brood_proto::Error;
use serde::{Deserialize, Serialize};

use super::saved;
use crate::screen::log;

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
}

fn usage(error: impl ToString) -> Error {
    Error::Usage(error.to_string())
}

impl Inputs {
    /// For a run that starts from random weights.
    pub fn new(request: Request, options: RunOptions, corpus: Corpus, valid: Option<Corpus>) -> Self {
        Self { request, options, corpus, data_name: None, valid, init_from: None, first: None }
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
        let spec = self.resolve(None)?;
        let options = self.options;
        let calibration = self.request.minutes.map(|minutes| Calibration {
            minutes: Some(minutes.into()),
            resolve: Box::new(move |measured| self.resolve(Some(measured.tokens_per_second))),
        });
        Run::create(folder, spec, options, calibration)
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

    /// With a budget in minutes and no speed yet, this gives the throwaway run that measures one.
    fn resolve(&self, tokens_per_second: Option<f64>) -> Result<RunSpec, Error> {
        let origin = self.first.as_ref().map(|(origin, _)| *origin);
        let context = Context { workers: self.options.workers, origin, tokens_per_second };
        let mut settings = self.request.resolve(&context).map_err(usage)?;
        if settings.wants_prior() {
            settings.prior = Some(self.prior().map_err(usage)?);
        }
        let stored = StoredRun {
            settings,
            request: self.request.clone(),
            corpus_hash: self.corpus.hash(),
            held_out: self.valid.is_none(),
            data_name: self.data_name.clone(),
            valid_hash: self.valid.as_ref().map(Corpus::hash),
            reader: ReaderVersion::LATEST,
        };
        let calibrates = self.request.minutes.is_some() && tokens_per_second.is_none();
        let identity = (&stored.settings, stored.corpus_hash, stored.held_out, calibrates);
        let hash = blake3::hash(&serde_json::to_vec(&identity).map_err(usage)?);
        let id = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
        self.spec(Manifest::new(id, TASK, self.init_from.clone(), &stored), &stored.settings)
    }

    /// Of the text that is trained on.
    fn prior(&self) -> brood_corpus::Result<Prior> {
        if self.valid.is_some() {
            return Watch::default().with(&self.corpus).read(|| Prior::of(self.corpus.as_ref()));
        }
        let split = self.corpus.split()?;
        Watch::default().with_split(&split).read(|| Prior::of(split.train.as_ref()))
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
            summary_facts: JsonObject::from([("corpus_hash".into(), self.corpus.hash().to_string().into())]),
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
