//! Forms the group that all-reduces votes, and falls back to the whole fitness when it breaks.

use brood_es::PairRange;
use brood_proto::wire::{Bytes, Empty, JoinGroup, order, work};

use super::round::RoundKind;
use super::shares::{Availability, shares};
use super::worker::{Job, Worker};
use super::{Seconds, StateMachine, WorkerId};
use crate::event::Event;
use crate::options::UpdateMode;

/// The time that ranks get to join a group and to connect, and what each rank adds to it. Eight take a few seconds.
const CONNECT_TIMEOUT: Seconds = 60.0;
const CONNECT_TIMEOUT_PER_RANK: Seconds = 0.1;

/// No step is taken while a group forms, so the user is told if that lasts this long.
const TELL_AFTER: Seconds = 2.0;

/// After ranks have failed to connect in time, the run goes on without one for this many times as long as it waited.
const RUN_TIME_PER_WAIT: f64 = 10.0;

/// For this long a new group's ranks may be later than usual, since NCCL's first calls load and tune its kernels.
const WARM_UP: Seconds = 10.0;

/// The all-reduce group, and what is remembered of earlier ones.
#[derive(Debug, Default)]
pub(super) struct Group {
    /// Of the latest group, counted from 1.
    pub number: u64,
    /// In the order of their ranks, which is that of their ids. Empty while there is no group.
    ranks: Vec<WorkerId>,
    /// The ranks that have yet to join.
    joining: usize,
    began_forming: Seconds,
    told_of_wait: bool,
    formed: Seconds,
    /// Groups lost in a row. Each puts the next try further off.
    losses: i32,
    retry_at: Seconds,
    reported_loss: bool,
}

impl Group {
    pub fn is_forming(&self) -> bool {
        self.joining > 0
    }

    pub fn is_live(&self) -> bool {
        !self.ranks.is_empty() && !self.is_forming()
    }

    fn connect_timeout(&self) -> Seconds {
        CONNECT_TIMEOUT + CONNECT_TIMEOUT_PER_RANK * self.ranks.len() as f64
    }

    /// An estimate for an order that forms it, by which that is not overdue before the timeout.
    fn connect_estimate(&self) -> Seconds {
        self.connect_timeout() / 3.0
    }

    fn contains(&self, id: WorkerId) -> bool {
        self.ranks.binary_search(&id).is_ok()
    }
}

impl StateMachine {
    /// Starts on a new group if a worker outside the present one is ready for it.
    pub(super) fn form_group(&mut self) {
        if self.options.update != UpdateMode::AllReduce || self.now < self.group.retry_at {
            return;
        }
        let fit = |id, worker: &Worker| worker.reaches(self.step()) && (worker.is_idle() || self.group.contains(id));
        let ranks: Vec<WorkerId> = self.workers.iter().filter(|&(&id, it)| fit(id, it)).map(|(&id, _)| id).collect();
        if ranks.is_empty() || ranks == self.group.ranks {
            return;
        }
        self.abort_group();
        let first = ranks[0];
        self.group.number += 1;
        self.group.joining = ranks.len();
        self.group.ranks = ranks;
        self.group.began_forming = self.now;
        self.group.told_of_wait = false;
        let job = Job::CreateGroup(self.group.number);
        self.order(first, Some(work::Job::CreateGroup(Empty {})), job, self.group.connect_estimate());
    }

    pub(super) fn invite_ranks(&mut self, group: u64, id: Bytes) {
        if group != self.group.number {
            return;
        }
        let ranks = self.group.ranks.clone();
        for (rank, &worker) in (0..).zip(&ranks) {
            let join = JoinGroup { group, id: id.clone(), rank, ranks: ranks.len() as u32 };
            self.order(worker, Some(work::Job::JoinGroup(join)), Job::JoinGroup(group), self.group.connect_estimate());
        }
    }

    pub(super) fn on_rank_joined(&mut self, group: u64) {
        if group != self.group.number || !self.group.is_forming() {
            return;
        }
        self.group.joining -= 1;
        if self.group.is_live() {
            self.group.formed = self.now;
            self.group.reported_loss = false;
            self.emit(Event::Notice(format!("updating by all-reduce over {} ranks", self.group.ranks.len())));
        }
    }

    pub(super) fn fail_to_form(&mut self, group: u64, reason: String) {
        if group == self.group.number {
            self.break_group(reason);
        }
    }

    pub(super) fn lose_rank(&mut self, id: WorkerId, reason: impl FnOnce() -> String) {
        if self.group.contains(id) {
            self.break_group(reason());
        }
    }

    /// The watchdog. A rank that hangs blocks all the others, and their heartbeats go on.
    pub(super) fn watch_group(&mut self) {
        if self.group.is_forming() {
            self.watch_forming();
        }
        let new = self.group.is_forming() || self.now - self.group.formed < WARM_UP;
        let grace = self.options.worker_timeout.as_secs_f64() / if new { 1.0 } else { 4.0 };
        let ranks = || self.group.ranks.iter().map(|id| &self.workers[id]);
        // A fast rank waits for the slowest, so it is late only once that one is.
        let in_hand = ranks().filter_map(|rank| rank.queue.front());
        let steps = in_hand.filter(|order| !matches!(order.job, Job::CreateGroup(_) | Job::JoinGroup(_)));
        let slowest = steps.map(|order| order.estimate).fold(0.0, f64::max);
        if ranks().any(|rank| rank.lateness(self.now) > grace + slowest) {
            self.break_group("a rank is overdue".into());
        }
    }

    fn watch_forming(&mut self) {
        let waited = self.now - self.group.began_forming;
        let timeout = self.group.connect_timeout();
        let ranks = self.group.ranks.len();
        if waited > timeout {
            let advice = "NCCL_DEBUG=INFO on the workers shows why";
            self.break_group(format!("{ranks} ranks did not connect in {timeout:.0} s; {advice}"));
        } else if waited > TELL_AFTER && !std::mem::replace(&mut self.group.told_of_wait, true) {
            self.emit(Event::Notice(format!("waiting up to {timeout:.0} s for {ranks} ranks to connect")));
        }
    }

    pub(super) fn break_group(&mut self, reason: String) {
        if self.group.ranks.is_empty() {
            return;
        }
        let lasted = self.group.is_live() && self.now - self.group.formed > 60.0;
        self.group.losses = if lasted { 0 } else { (self.group.losses + 1).min(6) };
        let backoff = 4f64.powi(self.group.losses) / 4.0;
        let waited = self.now - self.group.began_forming;
        let has_timed_out = self.group.is_forming() && waited > self.group.connect_timeout();
        self.group.retry_at = self.now + if has_timed_out { backoff.max(RUN_TIME_PER_WAIT * waited) } else { backoff };
        self.abort_group();
        if !std::mem::replace(&mut self.group.reported_loss, true) {
            self.emit(Event::Warning(format!("no all-reduce ({reason}); every worker sums all the votes for now")));
        }
    }

    /// Frees the ranks from whatever they are waiting on.
    pub(super) fn abort_group(&mut self) {
        self.group.joining = 0;
        self.dirty = true;
        for id in std::mem::take(&mut self.group.ranks) {
            if let Some(worker) = self.workers.get_mut(&id) {
                worker.vote_shard = None;
                self.send(id, order::Kind::AbortGroup(self.group.number));
            }
        }
    }

    /// Gives each rank its part of the votes of the step just journaled, which has `pairs` pairs.
    pub(super) fn partition_votes(&mut self, pairs: u32) {
        if self.group.ranks.iter().any(|id| !self.workers[id].reaches(self.step() - 1)) {
            self.break_group("a rank has fallen behind".into());
        }
        if !self.group.is_live() {
            return;
        }
        let ranks = self.group.ranks.clone();
        let availabilities: Vec<Availability> = ranks
            .iter()
            .map(|id| Availability { delay: 0.0, granule_time: self.workers[id].pair_time.0, granule: 1 })
            .collect();
        let mut round = self.new_round(RoundKind::Checksum);
        // The shares are whole bytes of packed fitness, so that a rank's part is a slice of it.
        for (id, bytes) in ranks.into_iter().zip(shares(pairs.div_ceil(2), &availabilities)) {
            let shard_id =
                self.add_shard(&mut round, PairRange::new(pairs.min(2 * bytes.start), pairs.min(2 * bytes.end)));
            round.shards[shard_id.shard].assignees.push(id);
            self.worker(id).vote_shard = Some(shard_id);
        }
        self.progress.votes = Some(round);
    }
}
