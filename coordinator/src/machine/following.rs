//! Keeps workers at the head: updates, replay, snapshots, and what becomes of those that cannot keep up.

use brood_es::PairRange;
use brood_proto::wire::{Restore, Update, Votes, Work, order, work};

use super::history::Entry;
use super::member::{Errand, Pending, Stage};
use super::{Command, Machine, Seconds, WorkerId};
use crate::event::Event;

/// The most updates that wait in one worker's queue.
pub(super) const WINDOW: usize = 16;

/// A worker that this many updates have not even been sent to is lagging.
const LAG: u64 = 8;

/// A worker that is too slow is tried again after this long, and then after twice as long.
const RETRY_AFTER: Seconds = 60.0;

impl Machine {
    /// Sends a worker what it lacks to reach the head, as far as its queue has room.
    pub(super) fn feed(&mut self, id: WorkerId) {
        let (head, base) = (self.step(), self.history.base().mark.step);
        let member = self.member(id);
        if member.stage != Stage::Following || member.cursor == Some(head) {
            return;
        }
        let cursor = member.cursor.filter(|&cursor| cursor >= base);
        // A worker that new snapshots keep overtaking would restore for ever.
        let overtaken = cursor != member.cursor;
        if (overtaken || (head - cursor.unwrap_or(base) > LAG && self.replays_too_slowly(id))) && self.set_aside(id) {
            return;
        }
        if cursor.is_none() && !self.restore(id) {
            return;
        }
        while let member = self.member(id)
            && member.cursor < Some(head)
            && (member.queue.len() < WINDOW || member.part.is_some())
        {
            self.order(id, None, Errand::Nothing, 0.0);
        }
    }

    pub(super) fn feed_all(&mut self) {
        self.ids().into_iter().for_each(|id| self.feed(id));
    }

    /// Whether replay would take longer than the lag has lasted or, after its one pause, never catch up.
    fn replays_too_slowly(&self, id: WorkerId) -> bool {
        let member = &self.members[&id];
        let bearable = if member.rescued { 1.0 } else { 0.5 };
        self.progress.step_time.is_some_and(|step_time| member.overhead.0 >= bearable * step_time.0)
    }

    /// Stops the updates to a lagging worker, if the run can do without it.
    fn set_aside(&mut self, id: WorkerId) -> bool {
        let now = self.now;
        let leaders = self.members.values().filter(|other| other.reaches(self.step()));
        if leaders.take(self.followers_needed()).count() < self.followers_needed() {
            return false;
        }
        let member = self.member(id);
        (member.stage, member.share) = (Stage::Stranded, 0.0);
        if member.rescued {
            member.stage = Stage::TooSlow { until: now + RETRY_AFTER * f64::from(1 << member.times_too_slow.min(6)) };
            member.times_too_slow += 1;
            let warning = format!("{} is too slow to keep up with the updates, and gets no pairs", member.name);
            self.tell(Event::Warning(warning));
        }
        true
    }

    /// Brings back the workers that were set aside, if the run cannot go on without them.
    pub(super) fn recall(&mut self) {
        let following = self.members.values().filter(|member| member.stage == Stage::Following).count();
        if following == self.members.len() || following >= self.followers_needed() {
            return;
        }
        for member in self.members.values_mut().filter(|member| member.is_ready()) {
            member.stage = Stage::Following;
        }
        self.feed_all();
    }

    /// Gives the snapshot just taken to the workers that were waiting for one, and returns them.
    pub(super) fn rescue(&mut self) -> Vec<WorkerId> {
        let stranded = self.members.iter_mut().filter(|(_, it)| it.stage == Stage::Stranded && it.is_idle());
        let rescued = stranded.map(|(&id, member)| {
            (member.stage, member.rescued, member.cursor) = (Stage::Following, true, None);
            id
        });
        let rescued = rescued.collect();
        self.feed_all();
        rescued
    }

    /// Distrusts a worker's state, so that it starts again from the snapshot.
    pub(super) fn reset(&mut self, id: WorkerId) {
        self.member(id).void();
        self.retract(id);
        self.lose_rank(id, || "a rank had to restore its weights".into());
        self.feed(id);
    }

    /// Sends the snapshot, unless the worker still has an earlier one to read.
    fn restore(&mut self, id: WorkerId) -> bool {
        let (base, now, estimate) = (self.history.base().clone(), self.now, self.plan.transfer_time());
        let member = self.member(id);
        member.void();
        if member.queue.len() > WINDOW || member.queue.iter().any(|pending| pending.errand == Errand::Restore) {
            return false;
        }
        member.enqueue(now, Pending { step: base.mark.step, errand: Errand::Restore, estimate, ..Pending::default() });
        let restore = Restore { state: Some(base.mark.name(self.plan.run.id)), initial: base.state.is_none() };
        self.commands.extend(base.state.map(|(_, bytes)| Command::Stream(id, bytes)));
        self.send(id, order::Kind::Restore(restore));
        true
    }

    /// Sends one order: the worker's next update unless it is at the head, and then `job`.
    pub(super) fn order(&mut self, id: WorkerId, job: Option<work::Job>, errand: Errand, job_time: Seconds) {
        let member = self.member(id);
        let (cursor, part, overhead) = (member.cursor, member.part.take(), member.overhead.0);
        let mark = cursor.and_then(|step| self.history.mark(step)).expect("only workers on the history get orders");
        let update = self.history.entry(mark.step).map(|entry| {
            let mine = part.and_then(|ticket| self.progress.shard(ticket)).map(|shard| shard.items);
            Update {
                votes: Some(self.votes(entry, mine.unwrap_or(PairRange::new(0, entry.pairs)))),
                energy: entry.energy,
                chain: entry.to.chain,
                group: if mine.is_some() { self.groups.number } else { 0 },
            }
        });
        let updates = update.is_some();
        let (step, estimate) = (mark.step + u64::from(updates), job_time + if updates { overhead } else { 0.0 });
        let now = self.now;
        self.member(id).enqueue(now, Pending { step, updates, part, errand, estimate, void: false });
        self.send(id, order::Kind::Work(Work { state: Some(mark.name(self.plan.run.id)), update, job }));
    }

    pub(super) fn votes(&self, entry: &Entry, pairs: PairRange) -> Votes {
        let seed = self.plan.settings.step_seed(entry.from.step).0;
        Votes { seed, first: pairs.start, pairs: pairs.len() as u32, fitness: entry.part(pairs) }
    }
}
