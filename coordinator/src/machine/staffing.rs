//! Gives shards to workers: at a round's start, and whenever a shard is lost, overdue, audited or disputed.

use brood_es::PairRange;
use brood_es::noise::split_mix;
use brood_proto::wire::{Empty, Evaluate, MAX_QUEUED_ORDERS, MAX_SHARD_PAIRS, Score, work};

use super::following::WINDOW;
use super::member::{Errand, Member, SLACK};
use super::round::{Job, Round, Shard, Ticket};
use super::shares::{Offer, shares};
use super::{Machine, Seconds, WorkerId};

/// A worker with no share is thought this much faster at each step, so that it gets measured again.
const BENEFIT_OF_THE_DOUBT: f64 = 0.98;

impl Machine {
    pub(super) fn new_round(&mut self, job: Job) -> Round {
        self.rounds += 1;
        Round { number: self.rounds, job, shards: Vec::new(), missing: 0 }
    }

    /// Adds a shard to a round, and draws whether it is audited.
    pub(super) fn add_shard(&self, round: &mut Round, items: PairRange) -> Ticket {
        let draw = split_mix(split_mix(self.salt, round.number), round.shards.len() as u64) >> 11;
        let audited = self.audits_all() || (draw as f64) < self.options.audit * (1u64 << 53) as f64;
        round.shards.push(Shard { items, audited, needed: 1 + usize::from(audited), ..Shard::default() });
        round.missing += 1;
        Ticket { round: round.number, shard: round.shards.len() - 1 }
    }

    /// Cuts some of a job's items into one share for each worker that can soon be at the head.
    fn share_out(&self, job: Job, items: PairRange) -> Vec<(WorkerId, PairRange)> {
        let head = self.step();
        let previous = self.history.entries().last().map(|entry| entry.from.step);
        let near = |member: &Member| member.reaches(head) || previous.is_some_and(|step| member.reaches(step));
        let able = |member: &Member| near(member) && member.queue.len() < WINDOW && !member.is_overdue(self.now);
        let offer = |member: &Member| Offer {
            delay: member.backlog(self.now) + if member.reaches(head) { 0.0 } else { member.overhead.0 },
            each: self.plan.job_time(job, 1, member),
            granule: member.granule,
        };
        let able = self.members.iter().filter(|(_, member)| able(member));
        let (ids, offers): (Vec<WorkerId>, Vec<Offer>) = able.map(|(&id, member)| (id, offer(member))).unzip();
        let placed = |share: PairRange| PairRange::new(items.start + share.start, items.start + share.end);
        ids.into_iter().zip(shares(items.len() as u32, &offers).into_iter().map(placed)).collect()
    }

    /// Makes a round's shards, if any worker can take part yet.
    pub(super) fn deal(&mut self, round: &mut Round) {
        let items = match round.job {
            Job::Evaluate => self.plan.settings.pairs(),
            Job::Score { stride } => self.plan.scored_windows(stride),
            Job::Snapshot | Job::Checksum => 1,
        };
        if round.job == Job::Evaluate {
            self.members.values_mut().for_each(|member| member.share = 0.0);
        }
        for (id, share) in self.share_out(round.job, PairRange::new(0, items)) {
            if round.job == Job::Evaluate {
                let member = self.member(id);
                member.share = share.len() as f64 / f64::from(items);
                if share.is_empty() {
                    member.pair_time.0 = (member.pair_time.0 * BENEFIT_OF_THE_DOUBT).max(1e-12);
                }
            }
            for part in share.parts(MAX_SHARD_PAIRS as usize) {
                let ticket = self.add_shard(round, part);
                self.assign(round, ticket.shard, id);
            }
        }
    }

    /// Spreads the pairs of a lost shard over the fleet, so that the step does not take twice as long.
    pub(super) fn redeal(&mut self, round: &mut Round) {
        for index in 0..round.shards.len() {
            let shard = &round.shards[index];
            if round.job != Job::Evaluate || !shard.holders.is_empty() || !shard.answers.is_empty() {
                continue;
            }
            let mut shares = self.share_out(round.job, shard.items).into_iter().filter(|(_, share)| !share.is_empty());
            let Some((id, first)) = shares.next() else { return };
            round.shards[index].items = first;
            self.assign(round, index, id);
            for (id, share) in shares {
                let ticket = self.add_shard(round, share);
                self.assign(round, ticket.shard, id);
            }
        }
    }

    /// Finds workers for the shards that will not get enough answers in good time from those that hold them.
    pub(super) fn staff(&mut self, round: &mut Round) {
        // Found once, so that a fleet in which all are late costs no search for each shard.
        let able = self.members.iter().filter(|(_, it)| it.reaches(self.step()) && !it.is_overdue(self.now));
        let able: Vec<WorkerId> = able.map(|(&id, _)| id).collect();
        let mut idle: Vec<WorkerId> = able.iter().copied().filter(|id| self.members[id].is_idle()).collect();
        let pair_time = |id: &WorkerId| self.members[id].pair_time.0;
        // A rank's checksum comes with its shard's answer, so having it sooner from another gains nothing.
        let fastest = idle
            .iter()
            .copied()
            .min_by(|a, b| pair_time(a).total_cmp(&pair_time(b)))
            .filter(|_| round.job != Job::Checksum);
        let (ready, insists) = (self.ready_count(), self.insists_on_audits());
        for index in 0..round.shards.len() {
            let shard = &round.shards[index];
            let wanted = if shard.is_disputed() { ready.clamp(2, 3) } else { 1 + usize::from(shard.audited) };
            let redo = fastest.map(|id| self.plan.job_time(round.job, shard.items.len(), &self.members[&id]));
            let dependable = shard.holders.iter().filter(|id| self.is_dependable(&self.members[id], redo));
            let mut coming = shard.answers.len() + dependable.count();
            // Only an idle worker stands in for a late holder.
            while coming < wanted
                && let shard = &round.shards[index]
                && let candidates = if shard.answers.len() + shard.holders.len() >= wanted { &idle } else { &able }
                && let Some(id) = self.best_for(round.job, shard, candidates)
            {
                self.assign(round, index, id);
                idle.retain(|&other| other != id);
                coming += 1;
            }
            let shard = &mut round.shards[index];
            // A sampled audit is not worth waiting for a worker that is behind.
            shard.needed = if insists || shard.is_disputed() { wanted } else { coming.clamp(1, wanted) };
        }
        round.recount();
    }

    /// Whether to count on a holder, when an idle worker could `redo` its shard in so long.
    fn is_dependable(&self, holder: &Member, redo: Option<Seconds>) -> bool {
        !holder.is_overdue(self.now)
            && redo.is_none_or(|redo| holder.backlog(self.now) < 4.0 * redo + holder.overhead.0 + SLACK)
    }

    /// The candidate that would finish a shard first.
    fn best_for(&self, job: Job, shard: &Shard, candidates: &[WorkerId]) -> Option<WorkerId> {
        let others = candidates.iter().filter(|&&id| !shard.involves(id)).map(|id| (*id, &self.members[id]));
        let with_room = others.filter(|(_, member)| member.queue.len() < MAX_QUEUED_ORDERS / 2);
        let finish = |member: &Member| member.backlog(self.now) + self.plan.job_time(job, shard.items.len(), member);
        with_room.map(|(id, member)| (finish(member), id)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, id)| id)
    }

    fn assign(&mut self, round: &mut Round, shard: usize, id: WorkerId) {
        let items = round.shards[shard].items;
        let (first, count) = (items.start, items.len() as u32);
        let job = match round.job {
            Job::Evaluate => {
                work::Job::Evaluate(Evaluate { seed: self.plan.settings.step_seed(self.step()).0, first, pairs: count })
            }
            Job::Score { stride } => work::Job::Score(Score { first, windows: count, stride }),
            Job::Snapshot => work::Job::Snapshot(Empty {}),
            Job::Checksum => {
                let entry = self.history.entries().last().expect("votes are checked before the next snapshot");
                work::Job::Checksum(self.votes(entry, items))
            }
        };
        round.shards[shard].holders.push(id);
        let errand =
            Errand::Shard { ticket: Ticket { round: round.number, shard }, job: round.job, items: items.len() };
        let job_time = self.plan.job_time(round.job, items.len(), &self.members[&id]);
        self.order(id, Some(job), errand, job_time);
    }
}
