//! What the worker's loop needs of its device and of the thing that it trains, and a module for each such task.

pub mod egg;
pub mod tune;

use std::ops::Range;

use brood_corpus::Corpus;
use brood_es::{Applied, Fitness, PairRange, StepSeed};
use brood_kernels::{Device, Error, Group, Result, Votes};
use brood_models::tune::Tuner;
use brood_proto::wire::{EvaluateResult, Sample, ScoreResult};

use self::egg::EggTask;
use crate::decode::ModelLoader;
use crate::monitor::Monitor;
use crate::orders::from_device;

/// Why a task gave no result.
#[derive(Clone, Debug, PartialEq)]
pub enum TaskError {
    /// This worker cannot go on, though others may.
    Worker(brood_proto::Error),
    /// No worker could go on with this input, so the run stops.
    BadInput(String),
    /// The job is no longer wanted.
    Cancelled,
}

/// The result of a [`Task`]'s work.
pub type TaskResult<T> = std::result::Result<T, TaskError>;

impl From<Error> for TaskError {
    fn from(error: Error) -> Self {
        Self::Worker(from_device(error))
    }
}

/// What a coordinator asks a worker to train.
pub struct TaskSpec<'a> {
    /// The name in the task's [`Profile`](brood_es::Profile).
    pub task: &'a str,
    /// The task's resolved settings, as JSON.
    pub settings: &'a str,
    /// What the run has kept of its first workers' [`Task::facts`]. Empty if nothing.
    pub facts: &'a str,
    /// In the order that the task gave them to the coordinator.
    pub datasets: Vec<Corpus>,
}

/// A device that can run tasks.
pub trait Backend {
    /// For people to read.
    fn name(&self) -> String;

    /// A GPU's steps may be so short that its thread should poll for orders, and must not share its core.
    fn is_gpu(&self) -> bool;

    /// A task in its first state. This may compile kernels.
    fn task(&self, spec: &TaskSpec<'_>) -> TaskResult<Box<dyn Task>>;

    /// The id of a new all-reduce group, of which this will be rank 0.
    fn group_id(&self) -> Result<Vec<u8>>;

    /// Waits for all ranks to join, polling `give_up`.
    fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>>;

    /// Fails if leaving a group has hung, after which any call on the device may block for ever.
    fn check_not_stuck(&self) -> Result<()> {
        Ok(())
    }
}

impl Backend for Device {
    fn name(&self) -> String {
        self.name()
    }

    fn is_gpu(&self) -> bool {
        self.is_gpu()
    }

    fn task(&self, spec: &TaskSpec<'_>) -> TaskResult<Box<dyn Task>> {
        match spec.task {
            brood_egg::TASK => Ok(Box::new(EggTask::on(self, spec)?)),
            tune::TASK => {
                let refusal = "the run tunes a model on a reward; give this worker the coordinator's --reward";
                Err(Error::Usage(refusal.into()).into())
            }
            other => Err(Error::Usage(format!("the run's task is {other:?}, which needs a newer brood")).into()),
        }
    }

    fn group_id(&self) -> Result<Vec<u8>> {
        self.group_id()
    }

    fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>> {
        self.join_group(id, rank, ranks, give_up)
    }

    fn check_not_stuck(&self) -> Result<()> {
        self.check_not_stuck()
    }
}

/// How fast a task evaluates pairs on its device.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// In a whole granule.
    pub seconds_per_pair: f64,
    /// The pairs that the device runs at once, so that fewer take just as long. 1 on a CPU.
    pub granule: u32,
    /// What every shard costs besides its pairs, as a number of them.
    pub overhead_pairs: f64,
}

/// Where a run stands.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// The updates applied so far.
    pub step: u64,
    /// The steps of the whole run, as they are now reckoned.
    pub steps: u64,
}

/// Some pairs of a step.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    /// The step's.
    pub seed: StepSeed,
    /// Which.
    pub pairs: PairRange,
    /// The rollouts of the step's pairs below this one are wanted for people to read.
    pub shown_pairs: u32,
}

/// A copy of a task's state. A task without snapshots leaves `state` and `model` empty.
pub struct Snapshot {
    /// What [`Task::restore`] takes.
    pub state: Vec<u8>,
    /// Of this copy, if it is one.
    pub digest: Option<u64>,
    /// The file that users load.
    pub model: Vec<u8>,
    /// Of that model.
    pub weights_hash: String,
}

/// Generates text from a copy of the model, on any thread.
pub type Sampler = Box<dyn FnOnce() -> Option<Sample> + Send>;

/// Something that evolution strategies train. An update must be a pure function of the state and the arguments, and so
/// must every other result unless the task's profile has rollouts.
pub trait Task {
    /// The pairs in a step.
    fn pairs(&self) -> u32;

    /// Called before any other work on a run. The coordinator corrects it from real shards.
    fn measure_speed(&mut self) -> TaskResult<Speed>;

    /// What it has learned by opening its model, as JSON, for a run whose settings depend on that.
    fn facts(&self) -> String {
        String::new()
    }

    /// Goes over to another run without opening its model again, and returns whether it could.
    fn adopt(&mut self, _spec: &TaskSpec<'_>) -> TaskResult<bool> {
        Ok(false)
    }

    /// Takes a snapshot's state, or with `None` the first state, and returns its digest.
    fn restore(&mut self, state: Option<&[u8]>) -> TaskResult<u64>;

    /// Runs both members of each antithetic pair.
    fn evaluate(&mut self, at: Position, shard: Shard, monitor: &mut Monitor<'_>) -> TaskResult<EvaluateResult>;

    /// Moves the weights by the votes of all pairs of a step.
    fn update(&mut self, at: Position, seed: StepSeed, fitness: &Fitness) -> TaskResult<Applied>;

    /// The update in stages, if the task's profile has an all-reduce.
    fn split_update(&mut self) -> Option<&mut dyn SplitUpdate>;

    /// Copies the state and exports the model.
    fn snapshot(&mut self) -> TaskResult<Snapshot>;

    /// The objective on some of the `items` that remain when every `stride`th of the held-out data is taken.
    fn score(
        &mut self,
        at: Position,
        items: Range<usize>,
        stride: usize,
        monitor: &mut Monitor<'_>,
    ) -> TaskResult<ScoreResult>;

    /// Prepares an answer to a held-out prompt that `seed` picks, for people to read. Without a sampler, the task makes
    /// it along with its next shard.
    fn sampler(&mut self, seed: u64) -> TaskResult<Option<Sampler>>;

    /// The sample that the latest job has made, if it has.
    fn take_sample(&mut self) -> Option<Sample> {
        None
    }

    /// Copies the model, to be served, if it is small enough for that.
    fn copy_model(&mut self) -> TaskResult<Option<ModelLoader>> {
        Ok(None)
    }

    /// A model that is served as it is instead, between the forward passes of its jobs.
    fn tuner(&mut self) -> Option<&mut Tuner> {
        None
    }
}

/// An update whose votes can be summed in parts, and all-reduced before they are applied.
pub trait SplitUpdate {
    /// Sets the votes to those of pairs `first..first + fitness.len()`.
    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()>;

    /// The votes as they stand.
    fn votes(&mut self) -> Votes<'_>;

    /// A checksum that is linear in the votes.
    fn votes_checksum(&mut self) -> Result<u64>;

    /// Moves the weights by the votes of `step`, whose whole fitness has this sum of squares.
    fn apply(&mut self, step: u64, energy: u64) -> Result<Applied>;
}
