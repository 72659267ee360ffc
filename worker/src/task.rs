//! What a worker needs of its device, and of the thing that it trains.

use std::ops::Range;

use brood_egg::Evaluation;
use brood_es::{Applied, PairRange, StepSeed};
use brood_kernels::{Group, Result, Votes};
use brood_proto::wire::Sample;

use crate::decode::Opener;
use crate::texts::Texts;

/// A device that can run tasks.
pub trait Backend {
    /// For people to read.
    fn name(&self) -> String;

    /// The pairs that it runs at once, so that fewer take just as long. 1 on a CPU.
    fn granule(&self) -> u32;

    /// A task in its first state, from a run's settings in JSON. This may compile kernels.
    fn task(&self, settings: &str, texts: Texts) -> Result<Box<dyn Task>>;

    /// The id of a new all-reduce group, of which this will be rank 0.
    fn group_id(&self) -> Result<Vec<u8>>;

    /// Waits for all ranks to join, polling `give_up`.
    fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>>;
}

/// A copy of a task's state.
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
    /// The most pairs in a step.
    fn pairs(&self) -> u32;

    /// Takes a snapshot's state, or with `None` the first state, and returns its digest.
    fn restore(&mut self, state: Option<&[u8]>) -> Result<u64>;

    /// Runs both members of each pair.
    fn evaluate(&mut self, seed: StepSeed, pairs: PairRange) -> Result<Evaluation>;

    /// Sets the votes to those of pairs `first..first + fitness.len()`.
    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()>;

    /// The votes as they stand.
    fn votes(&mut self) -> Votes<'_>;

    /// A checksum that is linear in the votes.
    fn votes_checksum(&mut self) -> Result<u64>;

    /// Moves the weights by the votes of `step`, whose whole fitness has this sum of squares.
    fn apply(&mut self, step: u64, energy: u64) -> Result<Applied>;

    /// Copies the state and exports the model.
    fn snapshot(&mut self) -> Result<Snapshot>;

    /// The summed loss on some of the windows that remain when every `stride`th of the held-out text is taken.
    fn score(&mut self, windows: Range<usize>, stride: usize) -> Result<u64>;

    /// Copies the model, to continue the held-out text at a place drawn from `seed`.
    fn sampler(&mut self, seed: u64) -> Result<Sampler>;

    /// Copies the model, to be served.
    fn copy_model(&mut self) -> Result<Opener>;
}
