//! What every back end can do with a training state.

use std::sync::Arc;

use brood_egg::{Evaluation, Shard, State, Update};
use brood_es::{Applied, StepSeed};

use crate::error::Result;
use crate::runtime::Votes;

/// Training text, usually a memory map. A device may keep a copy of it for as long as it is given the same `Arc`.
pub type Text = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// An EGG model in training on one device. Every back end gives the same bits.
pub trait Trainer: Send {
    /// Replaces the state by another of the same shape.
    fn restore(&mut self, state: &State) -> Result<()>;

    /// A copy of the state.
    fn state(&mut self) -> Result<State>;

    /// Runs both members of each of the shard's antithetic pairs, in micro-batches if they do not fit at once. `text`
    /// must be longer than the shard's `seq_len`.
    fn evaluate(&mut self, shard: &Shard, text: &Text) -> Result<Evaluation>;

    /// Sets the votes to those of pairs `first..first + fitness.len()`. Each fitness is within ±4.
    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()>;

    /// The votes as they stand.
    fn votes(&mut self) -> Votes<'_>;

    /// The [`brood_es::votes_checksum`] of the votes as they stand.
    fn votes_checksum(&mut self) -> Result<u64>;

    /// Moves the weights by the votes.
    fn apply(&mut self, update: Update) -> Result<Applied>;

    /// The model's summed loss on every byte of `text` but its first, as [`brood_egg::member::score`] defines it.
    fn score(&mut self, text: &[u8]) -> Result<u64>;
}
