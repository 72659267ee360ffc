//! Keeps workers at the head: updates, replay, snapshots, and what becomes of those that cannot keep up.

use brood_es::PairRange;
use brood_proto::wire::{Restore, Update, Votes, Work, order, work};

use super::history::Entry;
use super::worker::{Job, PendingOrder, Stage};
use super::{Command, Seconds, StateMachine, WorkerId};
use crate::event::Event;

/// The most updates that wait in one worker's queue.
pub(super) const MAX_IN_FLIGHT: usize = 16;

/// A worker that this many updates have not even been sent to is lagging.
const MAX_LAG: u64 = 8;

/// A worker that is too slow is tried again after this long, and then after twice as long.
const RETRY_AFTER: Seconds = 60.0;

impl StateMachine {
    /// Sends a worker what it lacks to reach the head, as far as its queue has room.
    pub(super) fn replicate(&mut self, id: WorkerId) {
        let head = self.step();
        let base = self.history.base().position.step;
        let worker = &self.workers[&id];
        if worker.stage != Stage::Following || worker.cursor == Some(head) {
            return;
        }
        // The journal before the snapshot is gone, so a worker that is further back has to restore.
        let cursor = worker.cursor.filter(|&cursor| cursor >= base);
        // A worker that new snapshots keep overtaking would restore for ever.
        let overtaken = cursor != worker.cursor;
        let lagging = head - cursor.unwrap_or(base) > MAX_LAG && self.replays_too_slowly(id);
        if (overtaken || lagging) && self.suspend(id) {
            return;
        }
        if cursor.is_none() && !self.restore(id) {
            return;
        }
        while let worker = self.worker(id)
            && worker.cursor < Some(head)
            && (worker.queue.len() < MAX_IN_FLIGHT || worker.vote_shard.is_some())
        {
            self.order(id, None, Job::UpdateOnly, 0.0);
        }
    }

    pub(super) fn replicate_to_all(&mut self) {
        for id in self.ids() {
            self.replicate(id);
        }
    }

    /// Whether replay would take longer than the lag has lasted or, after its one pause, never catch up.
    fn replays_too_slowly(&self, id: WorkerId) -> bool {
        let worker = &self.workers[&id];
        let bearable = if worker.had_pause { 1.0 } else { 0.5 };
        self.progress.step_time.is_some_and(|step_time| worker.overhead.0 >= bearable * step_time.0)
    }

    /// Stops the updates to a lagging worker, if the run can do without it. Returns whether it did.
    fn suspend(&mut self, id: WorkerId) -> bool {
        // Without snapshots there is no quicker way to the head than replay.
        if !self.profile().has_snapshots {
            return false;
        }
        let now = self.now;
        let at_head = self.workers.values().filter(|other| other.reaches(self.step()));
        if at_head.take(self.followers_needed()).count() < self.followers_needed() {
            return false;
        }
        let worker = self.worker(id);
        worker.stage = Stage::AwaitingSnapshot;
        worker.share = 0.0;
        if worker.had_pause {
            worker.stage = Stage::TooSlow { until: now + RETRY_AFTER * f64::from(1 << worker.times_too_slow.min(6)) };
            worker.times_too_slow += 1;
            let warning = format!("{} is too slow to keep up with the updates, and gets no pairs", worker.name);
            self.emit(Event::Warning(warning));
        }
        true
    }

    /// Brings back the workers that were suspended, if the run cannot go on without them.
    pub(super) fn resume_suspended(&mut self) {
        let following = self.workers.values().filter(|worker| worker.stage == Stage::Following).count();
        if following == self.workers.len() || following >= self.followers_needed() {
            return;
        }
        for worker in self.workers.values_mut().filter(|worker| worker.is_ready()) {
            worker.stage = Stage::Following;
        }
        self.replicate_to_all();
    }

    /// Gives the snapshot just taken to the workers that were waiting for one, and returns them.
    pub(super) fn hand_out_snapshot(&mut self) -> Vec<WorkerId> {
        let mut served = Vec::new();
        for (&id, worker) in &mut self.workers {
            if worker.stage == Stage::AwaitingSnapshot && worker.is_idle() {
                worker.stage = Stage::Following;
                worker.had_pause = true;
                worker.cursor = None;
                served.push(id);
            }
        }
        self.replicate_to_all();
        served
    }

    /// Distrusts a worker's state, so that it starts again from the snapshot.
    pub(super) fn reset(&mut self, id: WorkerId) {
        self.worker(id).invalidate();
        self.revoke(id);
        self.lose_rank(id, || "a rank had to restore its weights".into());
        self.replicate(id);
    }

    /// Sends the snapshot, unless the worker still has an earlier one to read.
    fn restore(&mut self, id: WorkerId) -> bool {
        let base = self.history.base().clone();
        let now = self.now;
        let estimate = self.plan.transfer_time();
        let worker = self.worker(id);
        worker.invalidate();
        if worker.queue.len() > MAX_IN_FLIGHT || worker.queue.iter().any(|pending| pending.job == Job::Restore) {
            return false;
        }
        worker.enqueue(
            now,
            PendingOrder { step: base.position.step, job: Job::Restore, estimate, ..PendingOrder::default() },
        );
        let restore = Restore { state: Some(base.position.state_id(self.plan.run.id)), initial: base.state.is_none() };
        if let Some(state) = base.state {
            self.commands.push(Command::Stream(id, state.bytes));
        }
        self.send(id, order::Kind::Restore(restore));
        true
    }

    /// Sends one order: the worker's next update unless it is at the head, and then `message`, which asks for `job`.
    pub(super) fn order(&mut self, id: WorkerId, message: Option<work::Job>, job: Job, job_time: Seconds) {
        let vote_shard = self.worker(id).vote_shard.take();
        let worker = &self.workers[&id];
        let from = worker.cursor.and_then(|step| self.history.position(step));
        let from = from.expect("only workers on the history get orders");
        let update = self.history.entry(from.step).map(|entry| {
            let own_pairs = vote_shard.and_then(|shard| self.progress.vote_shard(shard)).map(|shard| shard.items);
            Update {
                votes: Some(self.votes(entry, own_pairs.unwrap_or(PairRange::new(0, entry.pairs)))),
                energy: entry.energy,
                chain: entry.to.chain,
                steps: entry.steps.unwrap_or(self.profile().steps),
                group: if own_pairs.is_some() { self.group.number } else { 0 },
            }
        });
        let updates = update.is_some();
        let step = from.step + u64::from(updates);
        let estimate = job_time + if updates { worker.overhead.0 } else { 0.0 };
        let now = self.now;
        let worker = self.worker(id);
        worker.last_work += 1;
        let number = worker.last_work;
        worker.enqueue(now, PendingOrder { number, step, updates, vote_shard, job, estimate, ..Default::default() });
        let state = Some(from.state_id(self.plan.run.id));
        self.send(id, order::Kind::Work(Work { state, update, job: message, number, steps: self.steps() }));
    }

    pub(super) fn votes(&self, entry: &Entry, pairs: PairRange) -> Votes {
        let seed = self.profile().step_seed(entry.from.step).0;
        Votes { seed, first: pairs.start, pairs: pairs.len() as u32, fitness: entry.fitness_of(pairs) }
    }
}
