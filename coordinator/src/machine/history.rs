//! The newest snapshot and the steps since: all that a worker needs to reach the head.

use brood_es::{Fitness, PairRange};
use brood_proto::wire::{Bytes, StateId};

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
    pub fn after(self, fitness: &[u8]) -> Self {
        let hash = blake3::Hasher::new().update(&self.chain.to_le_bytes()).update(fitness).finalize();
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
}

impl Entry {
    /// The step that applies `fitness` to a state, with nothing else known of it.
    pub fn new(from: Position, fitness: &Fitness) -> Self {
        Self {
            from,
            to: from.after(fitness.packed()),
            pairs: fitness.len() as u32,
            fitness: Bytes::copy_from_slice(fitness.packed()),
            energy: fitness.energy(),
            non_zero: fitness.non_zero(),
            ..Self::default()
        }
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

    /// Adds the step that starts at the head.
    pub fn push(&mut self, entry: Entry) {
        debug_assert_eq!(entry.from, self.head());
        self.bytes += size_of::<Entry>() + entry.fitness.len();
        self.entries.push(entry);
    }

    /// Makes `step` the head if it is earlier, but goes no further back than the snapshot.
    pub fn rewind(&mut self, step: u64) {
        self.entries.truncate(step.saturating_sub(self.base.position.step) as usize);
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
