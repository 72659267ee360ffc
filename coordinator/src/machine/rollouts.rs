//! What only jobs of rollouts need, since they are long and of unknown length: progress, cancelling and shortening.

use brood_es::PairRange;
use brood_proto::wire::{JobProgress, MAX_SHOWN_PAIRS, RoundStatus, Shorten, order};

use super::replies::Malformed;
use super::round::{Round, RoundKind};
use super::worker::{Job, PendingOrder, Worker};
use super::{Command, Seconds, StateMachine, WorkerId};
use crate::event::Event;

/// Rollouts are kept from about this many steps of a run, and from no more than twice as many.
const SHOWN_STEPS: u64 = 200;

const TELL_EVERY: Seconds = 0.5;

/// A shard is shortened only if it then ends this much sooner.
const MIN_GAIN: Seconds = 0.1;

/// A shard whose last pairs another worker could finish sooner.
struct LongShard {
    worker: WorkerId,
    /// Until it is done, if it is left alone.
    time_left: Seconds,
    /// The pairs that its worker should keep.
    kept: usize,
}

impl StateMachine {
    /// Of a run with rollouts, only the time in which some worker is at a step's pairs counts. Scoring, replay and an
    /// empty fleet take nothing from a time budget.
    pub(super) fn is_off_the_clock(&self) -> bool {
        let is_stepping = |round: &Round| {
            round.kind == RoundKind::Evaluate && round.shards.iter().any(|shard| !shard.assignees.is_empty())
        };
        self.profile().has_rollouts && !self.progress.round.as_ref().is_some_and(is_stepping)
    }

    /// The first pairs of the head's step whose rollouts go into the run folder.
    pub(super) fn shown_pairs(&self) -> u32 {
        // A run under a time budget may take many more steps than it first expected.
        let stride = self.profile().steps.max(self.step()).div_ceil(SHOWN_STEPS).next_power_of_two();
        if self.profile().has_rollouts && self.step().is_multiple_of(stride) { MAX_SHOWN_PAIRS } else { 0 }
    }

    pub(super) fn on_progress(&mut self, id: WorkerId, progress: JobProgress) -> Result<(), Malformed> {
        let now = self.now;
        let worker = self.worker(id);
        worker.last_progress = now;
        let order = worker.queue.front_mut().filter(|order| order.number == progress.work);
        let order = order.ok_or("progress on another order than the one in hand")?;
        let Job::Shard { shard_id, items, .. } = &mut order.job else { return Err("progress without a shard") };
        let shard_id = *shard_id;
        let kept = progress.kept.map(|kept| kept as usize);
        if kept.is_some_and(|kept| !order.shortening || !(1..=*items).contains(&kept)) {
            return Err("a shard cut short out of turn");
        }
        *items = kept.unwrap_or(*items);
        order.shortening &= kept.is_none();
        order.started = (progress.started as usize).min(*items);
        order.finished = (progress.finished as usize).min(order.started);
        order.tokens = progress.tokens;
        if let Some(kept) = kept
            && let Some(mut round) = self.progress.round.take_if(|round| round.number == shard_id.round)
        {
            self.split_shard(&mut round, shard_id.shard, id, kept);
            self.progress.round = Some(round);
            self.dirty = true;
        }
        if now - self.progress.told >= TELL_EVERY
            && let Some(round) = self.round_status()
        {
            self.progress.told = now;
            self.emit(Event::Progress { step: self.step(), round });
        }
        Ok(())
    }

    /// How far the rollouts at the head have come.
    pub(super) fn round_status(&self) -> Option<RoundStatus> {
        let round = self.progress.round.as_ref().filter(|_| self.profile().has_rollouts)?;
        let (scoring, rollouts_per_item) = match round.kind {
            RoundKind::Evaluate => (false, 2),
            RoundKind::Score { .. } => (true, 1),
            RoundKind::Snapshot | RoundKind::Checksum => return None,
        };
        let mut status = RoundStatus { scoring, ..RoundStatus::default() };
        for (index, shard) in round.shards.iter().enumerate() {
            let in_hand = shard.assignees.iter().filter_map(|id| order_in_hand(&self.workers[id], round, index));
            let (finished, tokens) = match shard.answers.first() {
                Some((_, answer)) => (shard.items.len(), answer.rollouts().map_or(0, |it| it.stats.tokens)),
                None => in_hand.map(|order| (order.finished, order.tokens)).max().unwrap_or_default(),
            };
            status.tokens = status.tokens.saturating_add(tokens);
            status.finished += rollouts_per_item * finished as u64;
            status.rollouts += rollouts_per_item * shard.items.len() as u64;
        }
        Some(status).filter(|status| status.rollouts > 0)
    }

    /// Tells workers to drop the jobs whose results nobody needs any more.
    pub(super) fn cancel_superseded(&mut self) {
        if !self.profile().has_rollouts {
            return;
        }
        for (&id, worker) in &mut self.workers {
            for order in worker.queue.iter_mut().filter(|order| !order.cancelled) {
                let Job::Shard { shard_id, .. } = order.job else { continue };
                let round = self.progress.round.as_mut().filter(|round| round.number == shard_id.round);
                if let Some(shard) = round.map(|round| &mut round.shards[shard_id.shard]).filter(|_| !order.stale) {
                    let is_settled = shard.answers.len() >= shard.needed && !shard.is_disputed();
                    if !is_settled && shard.assignees.contains(&id) {
                        continue;
                    }
                    shard.assignees.retain(|&assignee| assignee != id);
                }
                order.cancelled = true;
                self.commands.push(Command::Send(id, order::Kind::Cancel(order.number)));
            }
        }
    }

    /// A job that was given up after `took` would have taken longer. Without this, a worker whose shards are always
    /// overtaken would keep its share.
    pub(super) fn learn_from_cancelled(&mut self, id: WorkerId, order: PendingOrder, took: Seconds) {
        let Job::Shard { kind: RoundKind::Evaluate, items, .. } = order.job else { return };
        let worker = self.worker(id);
        let at_least = took / worker.cost_in_pairs(items);
        // Too large a share holds the whole fleet up, and too small a one does not. So this is believed at once.
        worker.pair_time.0 = worker.pair_time.0.max(at_least).min(1e6);
    }

    /// For each idle worker, asks the worker of one long shard to give up the pairs that it would start last.
    pub(super) fn shorten_long_shards(&mut self, round: &Round) {
        if !self.profile().has_rollouts || round.kind != RoundKind::Evaluate {
            return;
        }
        let Some(helper) = self.fastest_idle().map(|id| &self.workers[&id]) else { return };
        let idle = self.workers.values().filter(|worker| worker.is_idle() && worker.reaches(self.step())).count();
        let is_asked = |worker: &&Worker| worker.queue.front().is_some_and(|it| it.shortening && !it.cancelled);
        let asked = self.workers.values().filter(is_asked).count();
        let mut long: Vec<_> = (0..round.shards.len()).filter_map(|it| self.long_shard(round, it, helper)).collect();
        long.sort_by(|a, b| b.time_left.total_cmp(&a.time_left));
        for LongShard { worker, kept, .. } in long.into_iter().take(idle.saturating_sub(asked)) {
            let order = &mut self.worker(worker).queue[0];
            order.shortening = true;
            let shorten = Shorten { work: order.number, pairs: kept as u32 };
            self.send(worker, order::Kind::Shorten(shorten));
        }
    }

    fn fastest_idle(&self) -> Option<WorkerId> {
        let idle = self.workers.iter().filter(|(_, worker)| worker.is_idle() && worker.reaches(self.step()));
        idle.min_by(|a, b| a.1.pair_time.0.total_cmp(&b.1.pair_time.0)).map(|(&id, _)| id)
    }

    fn long_shard(&self, round: &Round, index: usize, helper: &Worker) -> Option<LongShard> {
        let shard = &round.shards[index];
        let &[id] = &shard.assignees[..] else { return None };
        let worker = &self.workers[&id];
        let order = order_in_hand(worker, round, index)?;
        if shard.audited || !shard.answers.is_empty() || order.shortening || order.started == 0 {
            return None;
        }
        // The pairs that are under way count as half done.
        let done = (order.started + order.finished) as f64 / 2.0;
        let pair_time = (worker.last_progress - worker.busy_since).max(0.0) / done;
        let pairs = shard.items.len();
        let time_left = (pairs as f64 - done) * pair_time - (self.now - worker.last_progress);
        // Both end together if the helper takes this many.
        let even = (time_left - helper.overhead_pairs * helper.pair_time.0) / (pair_time + helper.pair_time.0);
        let given = (even as usize).min(pairs - order.started);
        (given as f64 * pair_time > MIN_GAIN).then(|| LongShard { worker: id, time_left, kept: pairs - given })
    }

    /// Leaves a worker the first pairs of its shard, and makes a shard of the rest.
    fn split_shard(&mut self, round: &mut Round, index: usize, id: WorkerId, kept: usize) {
        let shard = &mut round.shards[index];
        if kept == shard.items.len() {
            return;
        }
        // Another worker has taken on the whole shard meanwhile, so the part is of no use.
        if shard.assignees != [id] || !shard.answers.is_empty() {
            return shard.assignees.retain(|&assignee| assignee != id);
        }
        let rest = PairRange::new(shard.items.start + kept as u32, shard.items.end);
        shard.items.end = rest.start;
        let rest = self.add_shard(round, rest);
        if let Some(helper) = self.fastest_idle() {
            self.assign(round, rest.shard, helper);
        }
    }
}

/// The order for a shard, if the worker has begun on it.
fn order_in_hand<'a>(worker: &'a Worker, round: &Round, index: usize) -> Option<&'a PendingOrder> {
    let is_for_shard = |order: &&PendingOrder| match order.job {
        Job::Shard { shard_id, .. } => shard_id.round == round.number && shard_id.shard == index && !order.cancelled,
        _ => false,
    };
    worker.queue.front().filter(is_for_shard)
}
