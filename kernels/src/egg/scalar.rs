//! The scalar model of `brood-egg` as a back end, for the others to be checked against.

use brood_egg::{Evaluation, Shard, State, Update, member};
use brood_es::{Applied, StepSeed};

use crate::egg::{Text, Trainer};
use crate::error::Result;
use crate::runtime::Votes;

/// Trains on one thread with the code that defines the right answer.
pub struct ScalarTrainer {
    state: State,
    votes: Vec<i64>,
}

impl ScalarTrainer {
    /// Starts from `state`.
    pub fn new(state: &State) -> Self {
        Self { state: state.clone(), votes: vec![0; state.shape().parameters()] }
    }
}

impl Trainer for ScalarTrainer {
    fn restore(&mut self, state: &State) -> Result<()> {
        self.state.clone_from(state);
        Ok(())
    }

    fn state(&mut self) -> Result<State> {
        Ok(self.state.clone())
    }

    fn evaluate(&mut self, shard: &Shard, text: &Text) -> Result<Evaluation> {
        Ok(member::evaluate(&self.state.model(), shard, (**text).as_ref()))
    }

    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()> {
        self.votes.fill(0);
        brood_egg::add_votes(self.state.shape(), seed, first, fitness, &mut self.votes);
        Ok(())
    }

    fn votes(&mut self) -> Votes<'_> {
        Votes::Host(&mut self.votes)
    }

    fn votes_checksum(&mut self) -> Result<u64> {
        Ok(brood_es::votes_checksum(&self.votes))
    }

    fn apply(&mut self, update: Update) -> Result<Applied> {
        Ok(self.state.apply(update, &self.votes))
    }

    fn score(&mut self, text: &[u8]) -> Result<u64> {
        Ok(member::score(&self.state.model(), text))
    }
}
