//! The newest snapshot and the steps since: all that a worker needs to reach the head.

use brood_es::{Fitness, PairRange};
use brood_proto::wire::{Bytes, RolloutStats, StateId};

use super::Seconds;
use crate::run::SavedState;

/// Names a state by its position in the run's journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// The updates applied.
    pub step: u64,
    /// A hash chained over the run's id and all fitness so far.
    pub chain: u64,
}

impl Position {
    fn after(self, fitness: &[u8], steps: Option<u64>) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.chain.to_le_bytes()).update(fitness);
        if let Some(steps) = steps {
            hasher.update(&steps.to_le_bytes());
        }
        let hash = hasher.finalize();
        Self { step: self.step + 1, chain: u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]) }
    }

    pub(super) fn state_id(self, run: u64) -> StateId {
        StateId { run, step: self.step, chain: self.chain }
    }
}

/// Where a step's time went.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Cost {
    /// The run's time at the step's end.
    pub total: Seconds,
    pub step: Seconds,
    pub forward: Seconds,
    pub update: Seconds,
    pub workers: u32,
}

/// One step, as the journal holds it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    /// The state that was evaluated.
    pub from: Position,
    pub to: Position,
    /// Of the state that was evaluated.
    pub digest: u64,
    /// The workers that agreed on the digest.
    pub confirmations: u32,
    /// Over all members, at the scale of the task's profile.
    pub objective_sum: f64,
    pub pairs: u32,
    /// Packed, and shared by every message that carries it.
    pub fitness: Bytes,
    pub energy: u64,
    pub non_zero: u64,
    pub cost: Cost,
    /// Under a time budget: the steps of the whole run, as they were reckoned at this one. Its update goes by them.
    pub steps: Option<u64>,
    /// Of a task with rollouts.
    pub rollouts: Option<RolloutStats>,
    /// In the first entry of a task with rollouts: the first state's score on held-out data.
    pub base_score: Option<f64>,
}

impl Entry {
    /// Makes it the step that applies `fitness` to the state `from`.
    pub fn set_update(&mut self, from: Position, fitness: &Fitness, steps: Option<u64>) {
        self.from = from;
        self.to = from.after(fitness.packed(), steps);
        self.steps = steps;
        self.pairs = fitness.len() as u32;
        self.fitness = Bytes::copy_from_slice(fitness.packed());
        self.energy = fitness.energy();
        self.non_zero = fitness.non_zero();
    }

    pub fn rollout_tokens(&self) -> u64 {
        self.rollouts.as_ref().map_or(0, |stats| stats.tokens)
    }

    /// The packed fitness of some pairs. Each end of the range must be even, or the end of the step.
    pub(super) fn fitness_of(&self, pairs: PairRange) -> Bytes {
        self.fitness.slice(pairs.start.div_ceil(2) as usize..pairs.end.div_ceil(2) as usize)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Snapshot {
    pub position: Position,
    /// The run's time when it was taken.
    pub seconds: Seconds,
    /// `None` stands for the first state that the task makes by itself.
    pub state: Option<SavedState>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History {
    base: Snapshot,
    entries: Vec<Entry>,
    bytes: usize,
    /// Of all rollouts in the entries.
    tokens: u64,
}

impl History {
    /// Past this size a snapshot is due whatever the time, which bounds both memory and the journal.
    const MAX_BYTES: usize = 128 << 20;

    pub fn new(base: Snapshot) -> Self {
        Self { base, ..Self::default() }
    }

    pub fn base(&self) -> &Snapshot {
        &self.base
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn head(&self) -> Position {
        self.entries.last().map_or(self.base.position, |entry| entry.to)
    }

    pub fn seconds(&self) -> Seconds {
        self.entries.last().map_or(self.base.seconds, |entry| entry.cost.total)
    }

    /// Under a time budget, the latest estimate of the run's steps.
    pub fn steps(&self) -> Option<u64> {
        self.entries.last()?.steps
    }

    pub fn rollout_tokens(&self) -> u64 {
        self.tokens
    }

    /// Adds the step that starts at the head.
    pub fn push(&mut self, entry: Entry) {
        debug_assert_eq!(entry.from, self.head());
        self.bytes += size_of::<Entry>() + entry.fitness.len();
        self.tokens += entry.rollout_tokens();
        self.entries.push(entry);
    }

    /// Makes `step` the head if it is earlier, but goes no further back than the snapshot.
    pub fn rewind(&mut self, step: u64) {
        self.entries.truncate(step.saturating_sub(self.base.position.step) as usize);
        self.tokens = self.entries.iter().map(Entry::rollout_tokens).sum();
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes >= Self::MAX_BYTES
    }

    /// The step that starts at state `step`.
    pub(super) fn entry(&self, step: u64) -> Option<&Entry> {
        self.entries.get(step.checked_sub(self.base.position.step)? as usize)
    }

    pub(super) fn position(&self, step: u64) -> Option<Position> {
        if step == self.head().step { Some(self.head()) } else { self.entry(step).map(|entry| entry.from) }
    }

    /// The digest that was agreed for a state.
    pub(super) fn digest(&self, step: u64) -> Option<u64> {
        match &self.base.state {
            Some(state) if self.base.position.step == step => Some(state.digest),
            _ => self.entry(step).map(|entry| entry.digest),
        }
    }
}
