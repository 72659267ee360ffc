//! A run that is ready to be coordinated: a new one, or a stored one that resumes.

use std::num::NonZeroU64;
use std::sync::Arc;

use brood_corpus::Corpus;
use brood_es::{JsonObject, Profile};
use brood_proto::Error;
use brood_proto::wire::{self, Bytes, MAX_WORKERS};

use crate::folder::{LockedDir, Manifest, RunFolder, Writer};
use crate::machine::{History, Plan, Position, Snapshot};
use crate::summary::Summary;

/// What is trained. The task resolves it, and checks it against a stored run before that resumes.
#[derive(Clone, Debug)]
pub struct RunSpec {
    /// Stored when a new run starts. It holds the run's id.
    pub manifest: Manifest,
    /// The task, as data.
    pub profile: Profile,
    /// What workers need to read, in an order that the task chooses. Those who lack one fetch it.
    pub datasets: Vec<Corpus>,
    /// The size of the held-out data, in the items that it is scored in. At least 1.
    pub held_out_items: u32,
    /// The state that a new run starts from, unless the task makes its own.
    pub first_state: Option<SavedState>,
    /// The task's own keys in `summary.json`, such as the hash of its data.
    pub summary_facts: JsonObject,
    /// What every worker is told of the [`Measured::facts`], as JSON. It may be empty.
    pub facts: String,
}

/// A task's state, which the coordinator stores and sends but never reads.
#[derive(Clone, Debug, PartialEq)]
pub struct SavedState {
    /// What a worker that loads it must report.
    pub digest: u64,
    /// As a worker's snapshot holds it.
    pub bytes: Bytes,
}

impl RunSpec {
    /// Where a new run's history starts.
    pub(crate) fn first_snapshot(&self) -> Snapshot {
        Snapshot {
            position: Position { step: 0, chain: self.manifest.id },
            seconds: 0.0,
            state: self.first_state.clone(),
        }
    }

    pub(crate) fn to_wire(&self) -> wire::Run {
        let name = |dataset: &Corpus| wire::Dataset {
            hash: Bytes::copy_from_slice(&dataset.hash().0),
            length: dataset.as_ref().len() as u64,
            path: dataset.path().to_string_lossy().into_owned(),
        };
        wire::Run {
            id: self.manifest.id,
            task: self.profile.task.into(),
            settings: serde_json::to_string(&self.profile.settings).expect("settings are JSON already"),
            datasets: self.datasets.iter().map(name).collect(),
            heartbeat_millis: 0,
            facts: self.facts.clone(),
        }
    }
}

/// The choices for a run that do not reach its weights, and so may change at a resume.
#[derive(Clone, Copy, Debug)]
pub struct RunOptions {
    /// The workers that a new run waits for.
    pub workers: u32,
    /// Score all held-out data every so many steps. By default a sample of it is scored some 20 times.
    pub eval_every: Option<NonZeroU64>,
    /// Keep the model of every so many steps, under `kept/`.
    pub keep_every: Option<NonZeroU64>,
}

impl RunOptions {
    fn checked(self) -> Result<Self, Error> {
        let workers = self.workers;
        if !(1..=MAX_WORKERS).contains(&(workers as usize)) {
            return Err(Error::Usage(format!("workers is {workers}, but must be from 1 to {MAX_WORKERS}")));
        }
        Ok(self)
    }
}

/// Settles a new run by what its fleet turns out to be: the workers first open a throwaway run, and report on it.
pub struct Calibration {
    /// A budget to turn into steps. If set, the fleet takes throwaway steps, which give its speed.
    pub minutes: Option<f64>,
    /// Makes the next run. Its data sets must stay the same.
    pub resolve: Box<dyn FnOnce(Measured) -> Result<NewRun, Error> + Send>,
}

impl Calibration {
    /// How long its steps go on: for a twentieth of the budget, within reason.
    fn seconds(&self) -> f64 {
        self.minutes.map_or(0.0, |minutes| (minutes * 60.0 / 20.0).clamp(0.3, 2.0))
    }
}

/// A run that has not started.
pub struct NewRun {
    /// With a calibration this is only the throwaway run, and needs an id of its own.
    pub spec: RunSpec,
    /// What remains to be measured.
    pub calibration: Option<Calibration>,
}

impl NewRun {
    pub(crate) fn into_plan(self, options: RunOptions) -> (Plan, Option<Calibration>) {
        let seconds = self.calibration.as_ref().map(Calibration::seconds);
        (Plan { calibration: seconds, ..Plan::new(self.spec, options) }, self.calibration)
    }
}

/// What a [`Calibration`] has found.
#[derive(Clone, Debug)]
pub struct Measured {
    /// Of the whole fleet.
    pub tokens_per_second: f64,
    /// The granule of each worker that has a GPU.
    pub gpu_granules: Vec<u32>,
    /// What each worker's task has learned by opening its model, as JSON, in the order in which they joined.
    pub facts: Vec<String>,
}

/// A locked run folder, and the run in it.
pub struct Run {
    pub(crate) folder: RunFolder,
    /// Set if the run has started before and is not finished.
    pub(crate) writer: Option<Writer>,
    pub(crate) plan: Plan,
    pub(crate) history: History,
    pub(crate) calibration: Option<Calibration>,
    pub(crate) warnings: Vec<String>,
}

impl Run {
    /// A new run, in a folder without a manifest. It is stored when it starts.
    pub fn create(folder: RunFolder, run: NewRun, options: RunOptions) -> Result<Self, Error> {
        folder.check_unused()?;
        let history = History::new(run.spec.first_snapshot());
        let (plan, calibration) = run.into_plan(options.checked()?);
        Ok(Self { folder, writer: None, plan, history, calibration, warnings: Vec::new() })
    }

    /// The run in `folder`, whose manifest `spec` holds. Unless a finished one `has_its_model`, which only its task can
    /// tell, its end is taken again.
    pub fn resume(
        folder: RunFolder,
        spec: RunSpec,
        options: RunOptions,
        has_its_model: impl FnOnce(&Summary) -> bool,
    ) -> Result<Self, Error> {
        let mut warnings = Vec::new();
        let finished = folder.summary(&spec.profile, &mut warnings)?.filter(has_its_model);
        let plan = Plan { resumed: true, finished, ..Plan::new(spec, options.checked()?) };
        let (history, writer) = if plan.finished.is_some() {
            (History::default(), None)
        } else {
            let (history, writer) = folder.resume(&plan.spec, &mut warnings)?;
            (history, Some(writer))
        };
        Ok(Self { folder, writer, plan, history, calibration: None, warnings })
    }

    /// Its folder. Whatever else writes there must check this first.
    pub fn dir(&self) -> &LockedDir {
        self.folder.dir()
    }

    /// Set if the run has finished.
    pub fn summary(&self) -> Option<&Summary> {
        self.plan.finished.as_ref()
    }

    /// Gives a run that resumes a new manifest with the same id. It is stored once workers have accepted the run. The
    /// `change` goes into its events.
    pub fn amend(&mut self, manifest: Manifest, change: Option<String>) {
        self.warnings.extend(change);
        Arc::make_mut(&mut self.plan.spec).manifest = manifest;
    }

    /// The steps taken so far.
    pub fn step(&self) -> u64 {
        self.summary().map_or(self.history.head().step, |summary| summary.steps)
    }
}
