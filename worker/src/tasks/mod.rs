//! What the worker's loop needs of its device and of the thing that it trains, and a module for each such task.

pub mod egg;

use std::ops::Range;

use brood_corpus::Corpus;
use brood_es::{Applied, PairRange, StepSeed, Total};
use brood_kernels::{Device, Error, Group, Result, Votes};
use brood_proto::wire::Sample;

use self::egg::EggTask;
use crate::decode::ModelLoader;

/// What a coordinator asks a worker to train.
pub struct TaskSpec<'a> {
    /// The name in the task's [`Profile`](brood_es::Profile).
    pub task: &'a str,
    /// The task's resolved settings, as JSON.
    pub settings: &'a str,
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
    fn task(&self, spec: TaskSpec<'_>) -> Result<Box<dyn Task>>;

    /// The id of a new all-reduce group, of which this will be rank 0.
    fn group_id(&self) -> Result<Vec<u8>>;

    /// Waits for all ranks to join, polling `give_up`.
    fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>>;
}

impl Backend for Device {
    fn name(&self) -> String {
        self.name()
    }

    fn is_gpu(&self) -> bool {
        self.is_gpu()
    }

    fn task(&self, spec: TaskSpec<'_>) -> Result<Box<dyn Task>> {
        match spec.task {
            brood_egg::TASK => Ok(Box::new(EggTask::on(self, spec)?)),
            other => Err(Error::Usage(format!("the run's task is {other:?}, which needs a newer brood"))),
        }
    }

    fn group_id(&self) -> Result<Vec<u8>> {
        self.group_id()
    }

    fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>> {
        self.join_group(id, rank, ranks, give_up)
    }
}

/// How fast a task evaluates pairs on its device.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// In a whole granule.
    pub seconds_per_pair: f64,
    /// The pairs that the device runs at once, so that fewer take just as long. 1 on a CPU.
    pub granule: u32,
}

/// The result of some pairs.
pub struct Evaluation {
    /// For each pair, how much better its + member did than its − member.
    pub advantages: Vec<i32>,
    /// Of the objective's terms over all members, at the scale of the task's profile.
    pub objective_sum: f64,
}

/// A copy of a task's state. A task without snapshots leaves `state` and `model` empty.
pub struct Snapshot {
    /// What [`Task::restore`] takes.
    pub state: Vec<u8>,
    /// Of this copy.
    pub digest: u64,
    /// The file that users load.
    pub model: Vec<u8>,
    /// Of that model.
    pub weights_hash: String,
}

/// Generates text from a copy of the model, on any thread.
pub type Sampler = Box<dyn FnOnce() -> Option<Sample> + Send>;

/// Something that evolution strategies train. Each result must be a pure function of the state and the arguments.
pub trait Task {
    /// The pairs in a step.
    fn pairs(&self) -> u32;

    /// Called once, before any other work. The coordinator corrects it from real shards.
    fn measure_speed(&mut self) -> Result<Speed>;

    /// Takes a snapshot's state, or with `None` the first state, and returns its digest.
    fn restore(&mut self, state: Option<&[u8]>) -> Result<u64>;

    /// Runs both members of each antithetic pair.
    fn evaluate(&mut self, seed: StepSeed, pairs: PairRange) -> Result<Evaluation>;

    /// Moves the weights by the votes of all pairs of `step`. `energy` is the sum of the squares of their `fitness`.
    fn update(&mut self, step: u64, seed: StepSeed, fitness: &[i8], energy: u64) -> Result<Applied>;

    /// The update in stages, if the task's profile has an all-reduce.
    fn split_update(&mut self) -> Option<&mut dyn SplitUpdate>;

    /// Copies the state and exports the model.
    fn snapshot(&mut self) -> Result<Snapshot>;

    /// The objective on some of the `items` that remain when every `stride`th of the held-out data is taken.
    fn score(&mut self, items: Range<usize>, stride: usize) -> Result<Total>;

    /// Prepares an answer to a held-out prompt that `seed` picks, for people to read.
    fn sampler(&mut self, seed: u64) -> Result<Sampler>;

    /// Copies the model, to be served.
    fn copy_model(&mut self) -> Result<ModelLoader>;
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
