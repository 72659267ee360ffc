//! What the machine knows of one worker.

use std::collections::VecDeque;

use super::Seconds;
use super::round::{Job, Ticket};

/// An order may take three times its estimate, and this much more, before it is overdue.
pub(super) const SLACK: Seconds = 0.1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Stage {
    /// Fetching text or compiling kernels, which may take any time.
    #[default]
    Preparing,
    /// Gets every update.
    Following,
    /// Too far behind to catch up by replay. It waits for the next snapshot.
    Stranded,
    /// Fell behind again after that snapshot. It gets no orders until it is tried anew.
    TooSlow { until: Seconds },
}

/// What an order asks for, besides an update.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Errand {
    #[default]
    Nothing,
    Restore,
    Shard {
        ticket: Ticket,
        job: Job,
        items: usize,
    },
    NameGroup(u64),
    JoinGroup(u64),
}

/// An order that has not been answered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pending {
    /// The state that it leaves the worker in.
    pub step: u64,
    pub updates: bool,
    /// Set if the update is an all-reduce: the worker's part of the votes.
    pub part: Option<Ticket>,
    pub errand: Errand,
    pub estimate: Seconds,
    /// Its answer no longer counts.
    pub void: bool,
}

/// What a worker has reported of the head.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Witness {
    pub digest: u64,
    pub moved: (u64, u64),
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
pub(super) struct Member {
    pub name: String,
    pub device: String,
    pub instance: u64,
    pub stage: Stage,
    pub heard: Seconds,
    pub queue: VecDeque<Pending>,
    /// When it could start on the first order in its queue.
    pub since: Seconds,
    /// The state that its queue will leave it in, or `None` if it needs a snapshot.
    pub cursor: Option<u64>,
    /// Its part of the votes of the next update, if that is an all-reduce.
    pub part: Option<Ticket>,
    pub witness: Option<Witness>,
    /// In a whole granule.
    pub pair_time: Estimate,
    /// The pairs that its device runs at once.
    pub granule: u32,
    /// What a step costs it whatever its share: the update and the wire.
    pub overhead: Estimate,
    /// It has had its pause, and has evaluated nothing since.
    pub rescued: bool,
    pub times_too_slow: u32,
    pub times_wrong: u32,
    /// It owes a sample.
    pub sampling: bool,
    /// The chunks of a snapshot so far.
    pub upload: Vec<u8>,
    pub share: f64,
    pub pairs: u64,
}

impl Member {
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
        self.queue.front().map_or(f64::NEG_INFINITY, |front| now - self.since - 3.0 * front.estimate - SLACK)
    }

    pub fn is_overdue(&self, now: Seconds) -> bool {
        self.lateness(now) > 0.0
    }

    /// The time until its queue should be done.
    pub fn backlog(&self, now: Seconds) -> Seconds {
        let spent = self.queue.front().map_or(0.0, |front| front.estimate.min(now - self.since));
        self.queue.iter().map(|pending| pending.estimate).sum::<Seconds>() - spent
    }

    pub fn enqueue(&mut self, now: Seconds, pending: Pending) {
        if self.is_idle() {
            self.since = now;
        }
        self.cursor = Some(pending.step);
        self.queue.push_back(pending);
    }

    /// Disowns its state and whatever it has yet to answer.
    pub fn void(&mut self) {
        self.queue.iter_mut().for_each(|pending| pending.void = true);
        (self.cursor, self.part, self.witness) = (None, None, None);
    }

    pub fn prepare(&mut self) {
        self.void();
        (self.stage, self.rescued, self.pairs) = (Stage::Preparing, false, 0);
    }

    pub fn forgive(&mut self, gap: Seconds) {
        self.heard += gap;
        self.since += gap;
    }
}
