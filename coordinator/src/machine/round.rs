//! One job at the head, cut into shards, and the answers so far.

use brood_es::PairRange;
use brood_proto::wire::Bytes;

use super::WorkerId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Job {
    /// Over the step's pairs.
    Evaluate,
    /// Over every `stride`th window of the held-out text.
    Score { stride: u32 },
    /// Over one item.
    Snapshot,
    /// Over the previous step's pairs: the checksums of the votes that an all-reduce added.
    Checksum,
}

/// Names a shard of a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Ticket {
    pub round: u64,
    pub shard: usize,
}

/// A shard's result. It is a pure function of the shard, so honest workers give equal ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Answer {
    pub values: Bytes,
    pub sum: u64,
    pub weights_hash: String,
    /// Of advantages, the sum of their absolute values.
    pub magnitude: u64,
}

/// The advantages that an evaluation's values hold.
pub(super) fn advantages(values: &[u8]) -> impl ExactSizeIterator<Item = i32> {
    values.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes))
}

#[derive(Debug, Default)]
pub(super) struct Shard {
    pub items: PairRange,
    pub audited: bool,
    /// The answers that settle it: one, two if it is audited, three if those two differ.
    pub needed: usize,
    /// The workers that owe an answer.
    pub holders: Vec<WorkerId>,
    pub answers: Vec<(WorkerId, Answer)>,
}

impl Shard {
    pub fn involves(&self, id: WorkerId) -> bool {
        self.holders.contains(&id) || self.answers.iter().any(|answer| answer.0 == id)
    }

    pub fn is_disputed(&self) -> bool {
        self.answers.windows(2).any(|two| two[0].1 != two[1].1)
    }

    /// The first answer. All are the same once the round is settled.
    pub fn answer(&self) -> &Answer {
        &self.answers[0].1
    }
}

#[derive(Debug)]
pub(super) struct Round {
    pub number: u64,
    pub job: Job,
    /// Empty until some worker can take part.
    pub shards: Vec<Shard>,
    /// The shards with fewer answers than they need.
    pub missing: usize,
}

impl Round {
    pub fn is_answered(&self) -> bool {
        self.missing == 0 && !self.shards.is_empty()
    }

    /// Counts a holder's answer, once.
    pub fn accept(&mut self, shard: usize, id: WorkerId, answer: Answer) {
        let shard = &mut self.shards[shard];
        let Some(place) = shard.holders.iter().position(|&holder| holder == id) else { return };
        shard.holders.swap_remove(place);
        shard.answers.push((id, answer));
        self.missing -= usize::from(shard.answers.len() == shard.needed);
    }

    /// Forgets what a worker owes and what it has said.
    pub fn retract(&mut self, id: WorkerId) {
        for shard in &mut self.shards {
            shard.holders.retain(|&holder| holder != id);
            shard.answers.retain(|answer| answer.0 != id);
        }
        self.recount();
    }

    pub fn recount(&mut self) {
        self.missing = self.shards.iter().filter(|shard| shard.answers.len() < shard.needed).count();
    }

    pub fn sum(&self) -> u64 {
        self.shards.iter().fold(0, |sum, shard| sum.wrapping_add(shard.answer().sum))
    }
}
