//! A simulated worker: it follows the protocol on the toy task, in simulated time.

use std::collections::{BTreeSet, VecDeque};

use brood_proto::wire::{
    Bytes, Chunk, Done, EvaluateResult, Ready, ScoreResult, Shorten, SnapshotResult, StateId, Votes, Work, done, order,
    report, work,
};

use super::rollouts::{self, RolloutJob};
use super::scenario::Corruption;
use super::{SimEvent, Simulation};
use crate::machine::{Seconds, WorkerId};
use crate::toy;

/// Names one collective call: the coordinator's incarnation, the group, and the step or `None` for joining.
pub(super) type CallId = (u64, u64, Option<u64>);

#[derive(Default)]
pub(super) struct Collective {
    arrived: Vec<usize>,
    sum: u64,
}

/// An order that waits for the other ranks.
pub(super) struct Blocked {
    call: CallId,
    work: Work,
    done: Done,
    since: Seconds,
}

#[derive(Default)]
pub(super) struct SimWorker {
    pub instance: u64,
    pub session: Option<WorkerId>,
    pub step_time: Seconds,
    pub granule: u32,
    pub frozen_until: Seconds,
    pub misbehaved: bool,
    pub finished: bool,
    pub busy: bool,
    pub inbox: VecDeque<order::Kind>,
    pub aborted_group: u64,
    /// Its group's number and size.
    pub group: Option<(u64, u32)>,
    pub blocked: Option<Blocked>,
    pub chunks: Vec<u8>,
    pub name: Option<StateId>,
    pub state: u64,
    pub job: Option<RolloutJob>,
    /// By the numbers of their orders.
    pub cancelled: BTreeSet<u64>,
    pub shorten: Option<Shorten>,
}

fn skipped() -> Done {
    Done { result: Some(done::Result::Skipped("no group".into())), ..Done::default() }
}

impl Simulation {
    /// Starts on the next order, if the worker is free.
    pub(super) fn work_on(&mut self, index: usize) {
        let worker = &mut self.workers[index];
        if worker.blocked.take_if(|blocked| blocked.call.1 <= worker.aborted_group).is_some() {
            worker.group = None;
            return self.answer(index, 0.0, skipped());
        }
        while let worker = &mut self.workers[index]
            && !worker.busy
            && let Some(order) = worker.inbox.pop_front()
        {
            match order {
                order::Kind::Chunk(chunk) => worker.chunks.extend(chunk.bytes),
                order::Kind::Run(run) => {
                    let granule = worker.granule;
                    let state = worker.name;
                    let digest = worker.state;
                    let compile = if state.is_some() { 0.0 } else { self.rng.pick(&[0.01, 0.01, 0.01, 0.05, 1.2]) };
                    let seconds_per_pair = self.pair_time(index);
                    let mut ready = Ready { run: run.id, state, seconds_per_pair, granule, digest, ..Ready::default() };
                    if self.scenario.plan.spec.profile.has_rollouts {
                        (ready.seconds_per_pair, ready.overhead_pairs) = self.scenario.rollout_costs.speed();
                        ready.seconds_per_pair *= self.workers[index].step_time;
                        ready.granule = 1;
                    }
                    self.reply(index, compile, vec![report::Kind::Ready(ready)]);
                }
                order::Kind::Restore(restore) => {
                    let bytes = std::mem::take(&mut worker.chunks);
                    worker.state =
                        if restore.initial { toy::FIRST_STATE } else { u64::from_le_bytes(bytes.try_into().unwrap()) };
                    worker.name = restore.state;
                    let digest = worker.state;
                    self.answer(index, self.scenario.restore_time, Done { digest, ..Done::default() });
                }
                order::Kind::Work(work) if work.state == worker.name => self.update(index, work),
                order::Kind::Work(_) => self.answer(index, 0.0, skipped()),
                _ => {}
            }
        }
    }

    fn pairs(&self) -> f64 {
        self.scenario.plan.spec.profile.pairs.into()
    }

    fn pair_time(&self, index: usize) -> Seconds {
        self.workers[index].step_time / self.pairs()
    }

    fn corrupts(&mut self, index: usize, corruption: Corruption) -> bool {
        let wrong = index == 0
            && self.scenario.corruption == Some(corruption)
            && self.now < self.scenario.faults_end
            && self.rng.chance(0.15);
        self.workers[index].misbehaved |= wrong;
        wrong
    }

    fn update(&mut self, index: usize, work: Work) {
        let Some(update) = &work.update else { return self.job(index, work, Done::default(), 0.0) };
        let votes = update.votes.as_ref().unwrap();
        let time = self.pair_time(index) * f64::from(votes.pairs) * self.scenario.update_share;
        let mut own_votes = self.sum_of(votes);
        if update.group == 0 {
            return self.apply(index, work, Done::default(), own_votes, time);
        }
        let Some((group, ranks)) = self.workers[index].group.filter(|group| group.0 == update.group) else {
            return self.answer(index, 0.0, skipped());
        };
        own_votes ^= u64::from(self.corrupts(index, Corruption::Votes));
        let sent = own_votes ^ u64::from(self.corrupts(index, Corruption::HiddenVotes));
        let call = (self.incarnation, group, work.state.map(|state| state.step));
        self.enter_collective(index, call, ranks, sent, work, Done { own_votes, ..Done::default() });
    }

    /// A large fleet would sum the same votes a thousand times over.
    fn sum_of(&mut self, votes: &Votes) -> u64 {
        self.latest_votes.take_if(|(known, _)| known != votes);
        self.latest_votes.get_or_insert_with(|| (votes.clone(), toy::votes(votes))).1
    }

    fn enter_collective(&mut self, index: usize, call: CallId, ranks: u32, value: u64, work: Work, done: Done) {
        let worker = &mut self.workers[index];
        worker.busy = true;
        worker.blocked = Some(Blocked { call, work, done, since: self.now });
        if call.1 <= worker.aborted_group {
            return self.work_on(index);
        }
        let collective = self.collectives.entry(call).or_default();
        collective.arrived.push(index);
        collective.sum = collective.sum.wrapping_add(value);
        if collective.arrived.len() < ranks as usize {
            return;
        }
        let Collective { arrived, sum } = self.collectives.remove(&call).unwrap();
        for index in arrived {
            if self.scenario.connect_time.is_infinite() {
                continue;
            }
            // NCCL may finish on some ranks and hang on the others.
            if self.now < self.scenario.faults_end && self.scenario.faults > 0 && self.rng.chance(0.005) {
                continue;
            }
            let Some(Blocked { work, done, since, .. }) = self.workers[index].blocked.take_if(|it| it.call == call)
            else {
                continue;
            };
            if call.2.is_none() {
                self.workers[index].group = Some((call.1, ranks));
                self.answer(index, self.scenario.connect_time, done);
            } else {
                let update_nanos = ((self.now - since) * 1e9) as u64;
                let time = self.workers[index].step_time * self.scenario.update_share / f64::from(ranks);
                self.apply(index, work, Done { total_votes: sum, update_nanos, ..done }, sum, time);
            }
        }
    }

    fn apply(&mut self, index: usize, work: Work, mut done: Done, votes: u64, time: Seconds) {
        let update = work.update.as_ref().unwrap();
        let from = work.state.unwrap();
        let flip = if self.corrupts(index, Corruption::Weights) { self.rng.next_u64() } else { 0 };
        let worker = &mut self.workers[index];
        worker.state = toy::apply(worker.state, votes, update.energy, update.steps) ^ flip;
        worker.name = Some(StateId { step: from.step + 1, chain: update.chain, ..from });
        done.update_nanos += (time * 1e9) as u64;
        self.job(index, work, done, time);
    }

    /// What an order's shard gives in the worker's state. Any rollouts have so many `tokens`.
    pub(super) fn shard_result(&mut self, index: usize, work: &Work, tokens: u64) -> done::Result {
        let state = self.workers[index].state;
        let spec = self.scenario.plan.spec.clone();
        let term = toy::term(&spec.profile, state);
        let stats = |rollouts| spec.profile.has_rollouts.then(|| rollouts::stats(rollouts, tokens));
        match &work.job {
            Some(work::Job::Evaluate(shard)) => {
                let lie = u64::from(self.corrupts(index, Corruption::Advantages));
                let luck = if self.scenario.answers_differ { self.rng.next_u64() } else { 0 };
                let advantages = toy::advantages(state ^ lie ^ luck, shard.seed, shard.first, shard.pairs);
                done::Result::Evaluation(EvaluateResult {
                    advantages: toy::encode(&spec.profile, advantages).into(),
                    objective_sum: term * f64::from(2 * shard.pairs),
                    stats: stats(2 * shard.pairs),
                    shown: Vec::new(),
                })
            }
            Some(work::Job::Score(score)) => {
                // This makes totals differ, and leaves their mean as it is.
                let terms = score.items + u32::from(self.scenario.answers_differ && self.rng.chance(0.5));
                let objective_sum = term * f64::from(terms);
                let stats = stats(score.items);
                done::Result::Score(ScoreResult { objective_sum, terms: terms.into(), stats, kl_from_base: None })
            }
            _ => unreachable!("no other job has a shard of pairs or items"),
        }
    }

    fn job(&mut self, index: usize, work: Work, mut done: Done, update_time: Seconds) {
        let SimWorker { state, granule, .. } = self.workers[index];
        let spec = self.scenario.plan.spec.clone();
        let mut pairs = 0;
        let mut reports = Vec::new();
        done.digest = state;
        match work.job.clone() {
            None => {}
            Some(work::Job::Evaluate(_) | work::Job::Score(_)) if spec.profile.has_rollouts => {
                return self.begin_rollouts(index, work, done, update_time);
            }
            Some(work::Job::Evaluate(shard)) => {
                done.result = Some(self.shard_result(index, &work, 0));
                pairs = shard.pairs.next_multiple_of(granule);
            }
            Some(work::Job::Score(_)) => {
                done.result = Some(self.shard_result(index, &work, 0));
                pairs = 1;
            }
            Some(work::Job::Snapshot(_)) => {
                let mut result = SnapshotResult { state_bytes: 0, weights_hash: format!("{state:064x}") };
                if spec.profile.has_snapshots {
                    result.state_bytes = 8;
                    let parts = [Bytes::copy_from_slice(&state.to_le_bytes()), Bytes::from_static(b"model")];
                    reports.extend(parts.map(|bytes| report::Kind::Chunk(Chunk { bytes })));
                }
                done.result = Some(done::Result::Snapshot(result));
            }
            Some(work::Job::Checksum(votes)) => {
                done.result = Some(done::Result::VotesChecksum(toy::votes(&votes)));
                self.checksums += 1;
            }
            Some(work::Job::CreateGroup(_)) if self.scenario.nccl_missing => done = skipped(),
            Some(work::Job::CreateGroup(_)) => done.result = Some(done::Result::GroupId(Bytes::new())),
            Some(work::Job::JoinGroup(join)) => {
                return self.enter_collective(index, (self.incarnation, join.group, None), join.ranks, 0, work, done);
            }
        }
        let time = f64::from(pairs) * self.pair_time(index) * self.rng.between(0.97, 1.03);
        done.job_nanos = (time * 1e9) as u64;
        reports.push(report::Kind::Done(done));
        self.reply(index, update_time + time, reports);
    }

    pub(super) fn answer(&mut self, index: usize, time: Seconds, done: Done) {
        self.reply(index, time, vec![report::Kind::Done(done)]);
    }

    fn reply(&mut self, index: usize, mut time: Seconds, reports: Vec<report::Kind>) {
        // A device may stall while its heartbeats go on.
        if self.now < self.scenario.faults_end && self.scenario.faults > 0 && self.rng.chance(0.002) {
            time += self.rng.between(0.2, 2.0);
        }
        self.workers[index].busy = true;
        self.after(time, SimEvent::Computed(self.workers[index].session.unwrap(), reports));
    }
}
