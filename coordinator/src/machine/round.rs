//! One kind of work at the head, cut into shards, and the answers so far.

use brood_es::{CheckedAdvantages, JsonObject, PairRange, Total};
use brood_proto::wire::{Bytes, RolloutStats};

use super::WorkerId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum RoundKind {
    /// Over the step's pairs.
    Evaluate,
    /// Over every `stride`th item of the held-out data.
    Score { stride: u32 },
    /// Over one item.
    Snapshot,
    /// Over the previous step's pairs: the checksums of the votes that an all-reduce added.
    Checksum,
}

/// Names a shard of a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ShardId {
    pub round: u64,
    pub shard: usize,
}

/// A shard's result. Without rollouts it is a pure function of the shard, so honest workers give equal ones.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Answer {
    Evaluation {
        advantages: CheckedAdvantages<Bytes>,
        objective_sum: f64,
        rollouts: Unaudited<Option<Box<Rollouts>>>,
    },
    Score {
        total: Total,
        rollouts: Unaudited<Option<Box<Rollouts>>>,
    },
    /// Of a task without snapshots, both `state` and `model` are empty.
    Snapshot {
        state: Bytes,
        model: Bytes,
        weights_hash: String,
    },
    VotesChecksum(u64),
}

impl Answer {
    pub fn rollouts(&self) -> Option<&Rollouts> {
        match self {
            Self::Evaluation { rollouts, .. } | Self::Score { rollouts, .. } => rollouts.0.as_deref(),
            Self::Snapshot { .. } | Self::VotesChecksum(_) => None,
        }
    }
}

/// What a worker tells of a shard's rollouts, besides what reaches the weights.
#[derive(Clone, Debug, Default)]
pub(super) struct Rollouts {
    pub stats: RolloutStats,
    /// Lines for `rollouts.jsonl`.
    pub shown: Vec<JsonObject>,
    pub kl_from_base: Option<f64>,
}

/// A part of an answer that is only reported, and may differ between any two workers. A reward may log its own time.
#[derive(Clone, Debug)]
pub(super) struct Unaudited<T>(pub T);

impl<T> PartialEq for Unaudited<T> {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Debug, Default)]
pub(super) struct Shard {
    pub items: PairRange,
    pub audited: bool,
    /// Honest workers may differ on it, so its first answer counts.
    pub may_differ: bool,
    /// The answers that settle it: one, two if it is audited, three if those two differ.
    pub needed: usize,
    /// The workers that owe an answer.
    pub assignees: Vec<WorkerId>,
    pub answers: Vec<(WorkerId, Answer)>,
}

impl Shard {
    pub fn involves(&self, id: WorkerId) -> bool {
        self.assignees.contains(&id) || self.answers.iter().any(|answer| answer.0 == id)
    }

    pub fn is_disputed(&self) -> bool {
        !self.may_differ && self.answers.windows(2).any(|two| two[0].1 != two[1].1)
    }
}

#[derive(Debug)]
pub(super) struct Round {
    pub number: u64,
    pub kind: RoundKind,
    /// Empty until some worker can take part.
    pub shards: Vec<Shard>,
    /// The shards with fewer answers than they need.
    pub missing: usize,
}

impl Round {
    pub fn is_answered(&self) -> bool {
        self.missing == 0 && !self.shards.is_empty()
    }

    /// Counts an assignee's answer, once.
    pub fn accept(&mut self, shard: usize, id: WorkerId, answer: Answer) {
        let shard = &mut self.shards[shard];
        let Some(index) = shard.assignees.iter().position(|&assignee| assignee == id) else { return };
        shard.assignees.swap_remove(index);
        shard.answers.push((id, answer));
        self.missing -= usize::from(shard.answers.len() == shard.needed);
    }

    /// Forgets what a worker owes and what it has said.
    pub fn revoke(&mut self, id: WorkerId) {
        for shard in &mut self.shards {
            shard.assignees.retain(|&assignee| assignee != id);
            shard.answers.retain(|answer| answer.0 != id);
        }
        self.recount();
    }

    pub fn recount(&mut self) {
        self.missing = self.shards.iter().filter(|shard| shard.answers.len() < shard.needed).count();
    }

    /// One answer for each shard of a settled round, in the order of their items. All are of the round's kind.
    pub fn answers(&self) -> impl Iterator<Item = &Answer> {
        let mut shards: Vec<&Shard> = self.shards.iter().collect();
        shards.sort_by_key(|shard| shard.items);
        shards.into_iter().map(|shard| &shard.answers[0].1)
    }

    /// Those of all shards of a settled round together, if its task has any.
    pub fn rollouts(&self) -> Option<Rollouts> {
        let mut all: Option<Rollouts> = None;
        for rollouts in self.answers().filter_map(Answer::rollouts) {
            let all = all.get_or_insert_default();
            all.stats.merge(&rollouts.stats);
            all.shown.extend_from_slice(&rollouts.shown);
            all.kl_from_base = all.kl_from_base.or(rollouts.kl_from_base);
        }
        all
    }
}
