//! What the machine knows of one worker.

use std::collections::VecDeque;

use super::Seconds;
use super::round::{RoundKind, ShardId};

/// An order may take three times its estimate, and this much more, before it is overdue.
pub(super) const DEADLINE_SLACK: Seconds = 0.1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Stage {
    /// Fetching data or compiling kernels, which may take any time.
    #[default]
    Preparing,
    /// Gets every update.
    Following,
    /// Too far behind to catch up by replay. It waits for the next snapshot.
    AwaitingSnapshot,
    /// Fell behind again after that snapshot. It gets no orders until it is tried anew.
    TooSlow { until: Seconds },
}

/// What an order asks for, besides an update.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Job {
    #[default]
    UpdateOnly,
    Restore,
    Shard {
        shard_id: ShardId,
        kind: RoundKind,
        items: usize,
    },
    CreateGroup(u64),
    JoinGroup(u64),
}

/// An order that has not been answered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PendingOrder {
    /// That of its `Work`, counted from 1.
    pub number: u64,
    /// The state that it leaves the worker in.
    pub step: u64,
    /// Whether it carries an update.
    pub updates: bool,
    /// Set if the update is an all-reduce: the worker's part of the votes.
    pub vote_shard: Option<ShardId>,
    pub job: Job,
    pub estimate: Seconds,
    /// Its answer no longer counts.
    pub stale: bool,
    /// The worker has been told that the job is not wanted.
    pub cancelled: bool,
    /// The worker has been asked to shorten the job, and has yet to say by how much.
    pub shortening: bool,
    /// The items that the worker has said are started, and finished.
    pub started: usize,
    pub finished: usize,
    /// The new tokens that it has told of.
    pub tokens: u64,
}

/// What a worker has reported of the head.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct HeadReport {
    pub digest: u64,
    pub moved_up: u64,
    pub moved_down: u64,
    /// The checksum of the all-reduced votes that brought it there.
    pub total_votes: Option<u64>,
    pub forward: Seconds,
    pub update: Seconds,
    pub pairs: usize,
}

/// A running estimate of a time. One sample moves it by a bounded factor, so a hiccup is soon forgotten.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Estimate(pub Seconds);

impl Estimate {
    pub fn observe(&mut self, sample: Seconds) {
        self.0 = (0.7 * self.0 + 0.3 * sample.min(4.0 * self.0)).clamp(1e-12, 1e6);
    }
}

#[derive(Debug, Default)]
pub(super) struct Worker {
    pub name: String,
    pub device: String,
    pub instance: u64,
    pub stage: Stage,
    pub last_heard: Seconds,
    /// When its device last told how far a job was.
    pub last_progress: Seconds,
    /// The number of its latest `Work`.
    pub last_work: u64,
    pub queue: VecDeque<PendingOrder>,
    /// When it could start on the first order in its queue.
    pub busy_since: Seconds,
    /// The state that its queue will leave it in, or `None` if it needs a snapshot.
    pub cursor: Option<u64>,
    /// Its part of the votes of the next update, if that is an all-reduce.
    pub vote_shard: Option<ShardId>,
    pub head_report: Option<HeadReport>,
    /// The time of one pair, in a whole granule.
    pub pair_time: Estimate,
    /// The pairs that its device runs at once.
    pub granule: u32,
    /// What every shard costs it besides its pairs, as a number of them.
    pub overhead_pairs: f64,
    /// What it has learned by opening the model of a calibration.
    pub facts: String,
    /// What a step costs it whatever its share: the update and the wire.
    pub overhead: Estimate,
    /// The run has paused once for it to restore a snapshot, and it has evaluated nothing since.
    pub had_pause: bool,
    pub times_too_slow: u32,
    pub times_wrong: u32,
    /// It owes a sample.
    pub sampling: bool,
    /// The chunks of a snapshot so far.
    pub upload: Vec<u8>,
    /// Of the latest step's pairs, from 0 to 1.
    pub share: f64,
    /// Evaluated since it joined.
    pub pairs: u64,
}

impl Worker {
    pub fn is_ready(&self) -> bool {
        self.stage != Stage::Preparing
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether its queue will leave it at `step`.
    pub fn reaches(&self, step: u64) -> bool {
        self.stage == Stage::Following && self.cursor == Some(step)
    }

    /// How far past its due time the order in hand is. Negative while it is not overdue.
    pub fn lateness(&self, now: Seconds) -> Seconds {
        self.queue
            .front()
            .map_or(f64::NEG_INFINITY, |front| now - self.busy_since - 3.0 * front.estimate - DEADLINE_SLACK)
    }

    pub fn is_overdue(&self, now: Seconds) -> bool {
        self.lateness(now) > 0.0
    }

    /// What a shard of so many `pairs` costs it, in units of `pair_time`.
    pub fn cost_in_pairs(&self, pairs: usize) -> f64 {
        pairs.next_multiple_of(self.granule as usize) as f64 + self.overhead_pairs
    }

    /// The time until its queue should be done.
    pub fn backlog(&self, now: Seconds) -> Seconds {
        let spent = self.queue.front().map_or(0.0, |front| front.estimate.min(now - self.busy_since));
        self.queue.iter().map(|pending| pending.estimate).sum::<Seconds>() - spent
    }

    pub fn enqueue(&mut self, now: Seconds, pending: PendingOrder) {
        if self.is_idle() {
            self.busy_since = now;
        }
        self.cursor = Some(pending.step);
        self.queue.push_back(pending);
    }

    /// Distrusts its state, and ignores whatever it has yet to answer.
    pub fn invalidate(&mut self) {
        self.queue.iter_mut().for_each(|pending| pending.stale = true);
        self.cursor = None;
        self.vote_shard = None;
        self.head_report = None;
    }

    pub fn prepare(&mut self) {
        self.invalidate();
        self.stage = Stage::Preparing;
        self.had_pause = false;
        self.pairs = 0;
    }

    pub fn extend_deadlines(&mut self, gap: Seconds) {
        self.last_heard += gap;
        self.busy_since += gap;
        self.last_progress += gap;
    }
}
