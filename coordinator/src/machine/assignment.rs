//! Gives shards to workers: at a round's start, and whenever a shard is lost, overdue, audited or disputed.

use brood_es::PairRange;
use brood_es::noise::split_mix;
use brood_proto::wire::{Empty, Evaluate, MAX_QUEUED_ORDERS, MAX_SHARD_PAIRS, Score, work};

use super::replication::MAX_IN_FLIGHT;
use super::round::{Round, RoundKind, Shard, ShardId};
use super::shares::{Availability, shares};
use super::worker::{DEADLINE_SLACK, Job, Worker};
use super::{Seconds, StateMachine, WorkerId};

/// A worker with no share is assumed to take this share of its time at each step, so that it gets measured again.
const IDLE_DISCOUNT: f64 = 0.98;

impl StateMachine {
    pub(super) fn new_round(&mut self, kind: RoundKind) -> Round {
        self.last_round += 1;
        Round { number: self.last_round, kind, shards: Vec::new(), missing: 0 }
    }

    /// Adds a shard to a round, and draws whether it is audited.
    pub(super) fn add_shard(&self, round: &mut Round, items: PairRange) -> ShardId {
        let draw = split_mix(split_mix(self.audit_seed, round.number), round.shards.len() as u64) >> 11;
        let audited = self.audits_all() || (draw as f64) < self.options.audit * (1u64 << 53) as f64;
        let may_differ = self.answers_may_differ() && round.kind != RoundKind::Snapshot;
        round.shards.push(Shard { items, audited, may_differ, needed: 1 + usize::from(audited), ..Shard::default() });
        round.missing += 1;
        ShardId { round: round.number, shard: round.shards.len() - 1 }
    }

    /// Cuts some of a round's items into one share for each worker that can soon be at the head.
    fn split_among_workers(&self, kind: RoundKind, items: PairRange) -> Vec<(WorkerId, PairRange)> {
        let head = self.step();
        let previous = self.history.entries().last().map(|entry| entry.from.step);
        let near = |worker: &Worker| worker.reaches(head) || previous.is_some_and(|step| worker.reaches(step));
        let eligible =
            |worker: &Worker| near(worker) && worker.queue.len() < MAX_IN_FLIGHT && !worker.is_overdue(self.now);
        let availability = |worker: &Worker| {
            let update_time = if worker.reaches(head) { 0.0 } else { worker.overhead.0 };
            let fixed_time = if kind == RoundKind::Snapshot { 0.0 } else { self.plan.job_time(kind, 0, worker) };
            Availability {
                delay: worker.backlog(self.now) + update_time + fixed_time,
                granule_time: self.plan.job_time(kind, 1, worker) - fixed_time,
                granule: worker.granule,
            }
        };
        let eligible = self.workers.iter().filter(|(_, worker)| eligible(worker));
        let (ids, availabilities): (Vec<WorkerId>, Vec<Availability>) =
            eligible.map(|(&id, worker)| (id, availability(worker))).unzip();
        let placed = |share: PairRange| PairRange::new(items.start + share.start, items.start + share.end);
        ids.into_iter().zip(shares(items.len() as u32, &availabilities).into_iter().map(placed)).collect()
    }

    /// Makes a round's shards, if any worker can take part yet.
    pub(super) fn partition(&mut self, round: &mut Round) {
        let items = match round.kind {
            RoundKind::Evaluate => self.profile().pairs,
            RoundKind::Score { stride } => self.plan.spec.held_out_items.div_ceil(stride),
            RoundKind::Snapshot | RoundKind::Checksum => 1,
        };
        if round.kind == RoundKind::Evaluate {
            self.workers.values_mut().for_each(|worker| worker.share = 0.0);
        }
        for (id, share) in self.split_among_workers(round.kind, PairRange::new(0, items)) {
            if round.kind == RoundKind::Evaluate {
                let worker = self.worker(id);
                worker.share = share.len() as f64 / f64::from(items);
                if share.is_empty() {
                    worker.pair_time.0 = (worker.pair_time.0 * IDLE_DISCOUNT).max(1e-12);
                }
            }
            for part in share.parts(MAX_SHARD_PAIRS as usize) {
                let shard_id = self.add_shard(round, part);
                self.assign(round, shard_id.shard, id);
            }
        }
    }

    /// Spreads the pairs of a lost shard over the fleet, so that the step does not take twice as long.
    pub(super) fn repartition(&mut self, round: &mut Round) {
        for index in 0..round.shards.len() {
            let shard = &round.shards[index];
            if round.kind != RoundKind::Evaluate || !shard.assignees.is_empty() || !shard.answers.is_empty() {
                continue;
            }
            let mut shares =
                self.split_among_workers(round.kind, shard.items).into_iter().filter(|(_, share)| !share.is_empty());
            let Some((id, first)) = shares.next() else { return };
            round.shards[index].items = first;
            self.assign(round, index, id);
            for (id, share) in shares {
                let shard_id = self.add_shard(round, share);
                self.assign(round, shard_id.shard, id);
            }
        }
    }

    /// Finds workers for the shards that will not get enough answers in good time from their assignees.
    pub(super) fn fill_assignments(&mut self, round: &mut Round) {
        // Found once, so that a fleet in which all are late costs no search for each shard.
        let eligible = self.workers.iter().filter(|(_, it)| it.reaches(self.step()) && !it.is_overdue(self.now));
        let eligible: Vec<WorkerId> = eligible.map(|(&id, _)| id).collect();
        let mut idle: Vec<WorkerId> = eligible.iter().copied().filter(|id| self.workers[id].is_idle()).collect();
        let pair_time = |id: &WorkerId| self.workers[id].pair_time.0;
        // A rank's checksum comes with its shard's answer, so having it sooner from another gains nothing.
        let fastest_idle = idle
            .iter()
            .copied()
            .min_by(|a, b| pair_time(a).total_cmp(&pair_time(b)))
            .filter(|_| round.kind != RoundKind::Checksum);
        let ready = self.ready_count();
        let required = self.audits_are_required();
        for index in 0..round.shards.len() {
            let shard = &round.shards[index];
            let wanted = if shard.is_disputed() { ready.clamp(2, 3) } else { 1 + usize::from(shard.audited) };
            let redo = fastest_idle.map(|id| self.plan.job_time(round.kind, shard.items.len(), &self.workers[&id]));
            let dependable = shard.assignees.iter().filter(|id| self.is_dependable(&self.workers[id], redo));
            let mut coming = shard.answers.len() + dependable.count();
            // A backup for a late assignee is speculative, so only an idle worker takes it.
            while coming < wanted
                && let shard = &round.shards[index]
                && let candidates =
                    if shard.answers.len() + shard.assignees.len() >= wanted { &idle } else { &eligible }
                && let Some(id) = self.best_for(round.kind, shard, candidates)
            {
                self.assign(round, index, id);
                idle.retain(|&other| other != id);
                coming += 1;
            }
            let shard = &mut round.shards[index];
            // A sampled audit is not worth waiting for a worker that is behind.
            shard.needed = if required || shard.is_disputed() { wanted } else { coming.clamp(1, wanted) };
        }
        round.recount();
    }

    /// Whether to count on an assignee, when an idle worker could `redo` its shard in so long.
    fn is_dependable(&self, assignee: &Worker, redo: Option<Seconds>) -> bool {
        !assignee.is_overdue(self.now)
            && redo.is_none_or(|redo| assignee.backlog(self.now) < 4.0 * redo + assignee.overhead.0 + DEADLINE_SLACK)
    }

    /// The candidate that would finish a shard first.
    fn best_for(&self, kind: RoundKind, shard: &Shard, candidates: &[WorkerId]) -> Option<WorkerId> {
        let others = candidates.iter().filter(|&&id| !shard.involves(id)).map(|id| (*id, &self.workers[id]));
        let with_room = others.filter(|(_, worker)| worker.queue.len() < MAX_QUEUED_ORDERS / 2);
        let finish = |worker: &Worker| worker.backlog(self.now) + self.plan.job_time(kind, shard.items.len(), worker);
        with_room.map(|(id, worker)| (finish(worker), id)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, id)| id)
    }

    pub(super) fn assign(&mut self, round: &mut Round, shard: usize, id: WorkerId) {
        let items = round.shards[shard].items;
        let first = items.start;
        let count = items.len() as u32;
        let message = match round.kind {
            RoundKind::Evaluate => {
                let seed = self.profile().step_seed(self.step()).0;
                work::Job::Evaluate(Evaluate { seed, first, pairs: count, shown_pairs: self.shown_pairs() })
            }
            RoundKind::Score { stride } => {
                // The first held-out answer makes a sample at no cost.
                self.worker(id).sampling |= first == 0 && self.profile().has_rollouts;
                work::Job::Score(Score { first, items: count, stride })
            }
            RoundKind::Snapshot => work::Job::Snapshot(Empty {}),
            RoundKind::Checksum => {
                let entry = self.history.entries().last().expect("votes are checked before the next snapshot");
                work::Job::Checksum(self.votes(entry, items))
            }
        };
        round.shards[shard].assignees.push(id);
        let job = Job::Shard { shard_id: ShardId { round: round.number, shard }, kind: round.kind, items: items.len() };
        let job_time = self.plan.job_time(round.kind, items.len(), &self.workers[&id]);
        self.order(id, Some(message), job, job_time);
    }
}
