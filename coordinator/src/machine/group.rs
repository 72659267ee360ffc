//! Forms the group that all-reduces votes, and falls back to the whole fitness when it breaks.

use brood_es::PairRange;
use brood_proto::wire::{Bytes, Empty, JoinGroup, order, work};

use super::member::{Errand, Member};
use super::round::Job;
use super::shares::{Offer, shares};
use super::{Machine, Seconds, WorkerId};
use crate::event::Event;
use crate::options::UpdateMode;

/// NCCL may take seconds to connect its ranks, both on joining and in the first all-reduce.
const CONNECT_TIME: Seconds = 10.0;

#[derive(Debug, Default)]
pub(super) struct Groups {
    /// Of the latest group, counted from 1.
    pub number: u64,
    /// In the order of their ranks, which is that of their ids. Empty while there is no group.
    ranks: Vec<WorkerId>,
    /// The ranks that have yet to join.
    joining: usize,
    formed: Seconds,
    /// Groups lost in a row. Each puts the next try further off.
    losses: i32,
    retry_at: Seconds,
    told_of_loss: bool,
}

impl Groups {
    pub fn is_forming(&self) -> bool {
        self.joining > 0
    }

    pub fn is_live(&self) -> bool {
        !self.ranks.is_empty() && !self.is_forming()
    }

    fn holds(&self, id: WorkerId) -> bool {
        self.ranks.binary_search(&id).is_ok()
    }
}

impl Machine {
    /// Starts on a new group if a worker outside the present one is ready for it.
    pub(super) fn form_group(&mut self) {
        if self.options.update != UpdateMode::AllReduce || self.now < self.groups.retry_at {
            return;
        }
        let fit = |id, member: &Member| member.reaches(self.step()) && (member.is_idle() || self.groups.holds(id));
        let ranks: Vec<WorkerId> = self.members.iter().filter(|&(&id, it)| fit(id, it)).map(|(&id, _)| id).collect();
        if ranks.is_empty() || ranks == self.groups.ranks {
            return;
        }
        self.disband();
        let (first, group) = (ranks[0], self.groups.number + 1);
        (self.groups.number, self.groups.joining, self.groups.ranks) = (group, ranks.len(), ranks);
        self.order(first, Some(work::Job::NameGroup(Empty {})), Errand::NameGroup(group), CONNECT_TIME);
    }

    pub(super) fn invite_ranks(&mut self, group: u64, id: Bytes) {
        if group != self.groups.number {
            return;
        }
        let ranks = self.groups.ranks.clone();
        for (rank, &worker) in (0..).zip(&ranks) {
            let join = JoinGroup { group, id: id.clone(), rank, ranks: ranks.len() as u32 };
            self.order(worker, Some(work::Job::JoinGroup(join)), Errand::JoinGroup(group), CONNECT_TIME);
        }
    }

    pub(super) fn count_rank(&mut self, group: u64) {
        if group != self.groups.number || !self.groups.is_forming() {
            return;
        }
        self.groups.joining -= 1;
        if self.groups.is_live() {
            (self.groups.formed, self.groups.told_of_loss) = (self.now, false);
            self.tell(Event::Notice(format!("updating by all-reduce over {} ranks", self.groups.ranks.len())));
        }
    }

    pub(super) fn fail_to_form(&mut self, group: u64, reason: String) {
        if group == self.groups.number {
            self.break_group(reason);
        }
    }

    pub(super) fn lose_rank(&mut self, id: WorkerId, reason: impl FnOnce() -> String) {
        if self.groups.holds(id) {
            self.break_group(reason());
        }
    }

    /// The watchdog. A rank that hangs blocks all the others, and their heartbeats go on.
    pub(super) fn watch_group(&mut self) {
        let new = self.now - self.groups.formed < CONNECT_TIME;
        let grace = self.options.worker_timeout.as_secs_f64() / if new { 1.0 } else { 4.0 };
        let ranks = || self.groups.ranks.iter().map(|id| &self.members[id]);
        // A fast rank waits for the slowest, so it is late only once that one is.
        let slowest = ranks().filter_map(|rank| rank.queue.front()).map(|front| front.estimate).fold(0.0, f64::max);
        if ranks().any(|rank| rank.lateness(self.now) > grace + slowest) {
            self.break_group("a rank is overdue".into());
        }
    }

    pub(super) fn break_group(&mut self, reason: String) {
        if self.groups.ranks.is_empty() {
            return;
        }
        let lasted = self.groups.is_live() && self.now - self.groups.formed > 60.0;
        self.groups.losses = if lasted { 0 } else { (self.groups.losses + 1).min(6) };
        self.groups.retry_at = self.now + 4f64.powi(self.groups.losses) / 4.0;
        self.disband();
        if !std::mem::replace(&mut self.groups.told_of_loss, true) {
            self.tell(Event::Warning(format!("no all-reduce ({reason}); every worker sums all the votes for now")));
        }
    }

    /// Frees the ranks from whatever they are waiting on.
    pub(super) fn disband(&mut self) {
        self.groups.joining = 0;
        self.dirty = true;
        for id in std::mem::take(&mut self.groups.ranks) {
            if let Some(member) = self.members.get_mut(&id) {
                member.part = None;
                self.send(id, order::Kind::AbortGroup(self.groups.number));
            }
        }
    }

    /// Gives each rank its part of the votes of the step just journaled, which has `pairs` pairs.
    pub(super) fn deal_votes(&mut self, pairs: u32) {
        if self.groups.ranks.iter().any(|id| !self.members[id].reaches(self.step() - 1)) {
            self.break_group("a rank has fallen behind".into());
        }
        if !self.groups.is_live() {
            return;
        }
        let ranks = self.groups.ranks.clone();
        let offers: Vec<Offer> =
            ranks.iter().map(|id| Offer { delay: 0.0, each: self.members[id].pair_time.0, granule: 1 }).collect();
        let mut round = self.new_round(Job::Checksum);
        // Whole bytes of packed fitness are dealt, so a part is a slice of it.
        for (id, bytes) in ranks.into_iter().zip(shares(pairs.div_ceil(2), &offers)) {
            let ticket =
                self.add_shard(&mut round, PairRange::new(pairs.min(2 * bytes.start), pairs.min(2 * bytes.end)));
            round.shards[ticket.shard].holders.push(id);
            self.member(id).part = Some(ticket);
        }
        self.progress.votes = Some(round);
    }
}
