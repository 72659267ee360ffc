//! The course of a run: what follows what at the head.

use brood_es::Shaper;

use super::history::{Cost, Entry, History, Snapshot};
use super::member::Estimate;
use super::round::{Job, Round, Shard, Ticket, advantages};
use super::{Command, Machine, Record, Seconds, WorkerId};
use crate::event::{Event, Metrics};

/// A budget in minutes leaves this share to steps, and the rest to scoring and snapshots.
const STEPS_SHARE: f64 = 0.97;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    /// For enough workers to start.
    Waiting,
    /// For those workers to restore.
    Starting {
        until: Seconds,
    },
    /// A round is under way.
    Working,
    /// For the workers that were given a snapshot to restore.
    Pausing {
        until: Seconds,
    },
    Forming,
    /// Nothing is left to decide: the trial is over, the summary is being written, or the run has failed.
    Halted,
    Finished,
}

/// A digest, and how many workers gave it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Agreement {
    pub digest: u64,
    pub witnesses: u32,
}

/// How far the step at the head has come.
#[derive(Debug, Default)]
pub(super) struct Progress {
    pub round: Option<Round>,
    /// The checksums of the all-reduce that led to the head.
    pub votes: Option<Round>,
    /// The head's digest, once its pairs are evaluated.
    pub agreed: Option<Agreement>,
    /// The step, from then until it is journaled.
    shaped: Option<Entry>,
    /// The head's held-out loss, and the bytes scored.
    pub score: Option<(u64, u64)>,
    /// Whether workers have restored once already over a disagreement at the head.
    pub retried: bool,
    /// Whether a shard is waiting for a third answer.
    pub disputed: bool,
    awaited: Vec<WorkerId>,
    round_began: Seconds,
    pub step_began: Seconds,
    pub step_time: Option<Estimate>,
    /// When a trial had warmed up, and at which step.
    warm: Option<(Seconds, u64)>,
    pub latest: Option<Metrics>,
    pub latest_score: Option<f64>,
}

impl Progress {
    pub fn rounds_mut(&mut self) -> impl Iterator<Item = &mut Round> {
        self.round.iter_mut().chain(&mut self.votes)
    }

    /// A rank's part of the votes.
    pub fn shard(&self, ticket: Ticket) -> Option<&Shard> {
        self.votes.as_ref().filter(|votes| votes.number == ticket.round).map(|votes| &votes.shards[ticket.shard])
    }

    /// Forgets all that was known of the head.
    pub fn clear(&mut self) {
        (self.round, self.votes, self.agreed, self.shaped, self.score) = (None, None, None, None, None);
        (self.retried, self.disputed) = (false, false);
    }
}

impl Machine {
    pub(super) fn advance(&mut self) {
        match self.phase {
            Phase::Waiting => self.try_to_start(),
            Phase::Starting { until } if self.pause_is_over(until) => {
                (self.chores.started, self.progress.step_began) = (self.now, self.now);
                self.begin_head();
            }
            Phase::Working => self.review(),
            Phase::Pausing { until } if self.pause_is_over(until) => self.begin_forming(),
            Phase::Forming if !self.groups.is_forming() => self.commit(),
            _ => {}
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.dirty = true;
    }

    fn try_to_start(&mut self) {
        let late = self.options.start_timeout.is_some_and(|timeout| self.now >= timeout.as_secs_f64());
        let needed = if self.plan.resumed || late { self.quorum() } else { self.plan.workers };
        let preparing = self.members.values().any(|member| !member.is_ready() && member.pair_time.0 > 0.0);
        self.tell_if_waiting(needed);
        // The workers of a trial were all measured, so the run waits for them all.
        if self.ready_count() < needed || preparing {
            return;
        }
        let (ready, settings) = (self.ready_count(), self.plan.settings.clone());
        if !self.plan.resumed && ready < self.plan.workers {
            self.tell(Event::Warning(format!("starting with {ready} of {} workers", self.plan.workers)));
        }
        let tokens_per_second = self.estimated_speed();
        match self.plan.trial {
            Some(trial) if settings.tokens_per_step() as f64 / tokens_per_second > trial / 2.0 => {
                return self.end_trial(tokens_per_second);
            }
            Some(_) => self.tell(Event::Measuring),
            None => {
                let devices = self.members.values().filter(|it| it.is_ready()).map(|it| it.device.clone()).collect();
                self.record(Record::Start(settings.clone(), self.history.base().clone()));
                let granule = self.members.values().map(|it| it.granule).filter(|&pairs| pairs > 1).max().unwrap_or(0);
                self.tell(Event::Started { settings, step: self.step(), devices, tokens_per_second, granule });
            }
        }
        self.progress.awaited = self.ids();
        self.enter(Phase::Starting { until: self.pause_limit() });
    }

    fn pause_limit(&self) -> Seconds {
        self.now + 0.5 + 4.0 * self.plan.transfer_time()
    }

    fn pause_is_over(&self, until: Seconds) -> bool {
        let mut awaited = self.progress.awaited.iter().filter_map(|id| self.members.get(id));
        self.now >= until || awaited.all(|member| member.is_idle())
    }

    pub(super) fn begin_head(&mut self) {
        let job = self.scoring_due().map_or(Job::Evaluate, |stride| Job::Score { stride });
        self.begin_round(job);
    }

    fn begin_round(&mut self, job: Job) {
        self.progress.round = Some(self.new_round(job));
        self.progress.round_began = self.now;
        self.enter(Phase::Working);
    }

    fn review(&mut self) {
        self.tell_if_waiting(self.quorum());
        let Some(mut round) = self.progress.round.take() else { return };
        if round.shards.is_empty() {
            self.deal(&mut round);
            self.feed_all();
        }
        self.redeal(&mut round);
        self.staff(&mut round);
        self.progress.round = Some(round);
        if self.votes_matter()
            && let Some(mut votes) = self.progress.votes.take()
        {
            self.staff(&mut votes);
            self.progress.votes = Some(votes);
        }
        let disputed = self.progress.rounds_mut().any(|round| round.shards.iter().any(|shard| shard.needed > 2));
        self.progress.disputed = disputed;
        self.recall();
        if self.progress.round.as_ref().is_some_and(Round::is_answered)
            && let Some(digest) = self.verdict()
            && let Some(round) = self.progress.round.take()
        {
            match round.job {
                Job::Score { stride } => self.after_scoring(&round, stride, digest),
                Job::Snapshot => self.after_snapshot(&round, digest),
                Job::Evaluate | Job::Checksum => self.after_evaluation(&round, digest),
            }
        }
    }

    fn after_scoring(&mut self, round: &Round, stride: u32, digest: u64) {
        self.progress.score = Some((round.sum(), self.plan.scored_bytes(stride)));
        self.chores.scoring += self.now - self.progress.round_began;
        if self.step() < self.plan.settings.steps {
            return self.begin_round(Job::Evaluate);
        }
        self.agree(digest);
        self.begin_round(Job::Snapshot);
    }

    /// Settles the head's digest, and returns the number of its witnesses.
    fn agree(&mut self, digest: u64) -> u32 {
        let witnesses = self.members.values().filter(|member| member.witness.is_some()).count() as u32;
        (self.progress.agreed, self.progress.votes) = (Some(Agreement { digest, witnesses }), None);
        self.report_step();
        witnesses
    }

    fn after_evaluation(&mut self, round: &Round, digest: u64) {
        let witnesses = self.agree(digest);
        let mut shards: Vec<&Shard> = round.shards.iter().collect();
        shards.sort_by_key(|shard| shard.items);
        let (settings, total) = (&self.plan.settings, shards.iter().map(|shard| shard.answer().magnitude).sum());
        let mut shaper = Shaper::new(settings.rule.shaping(), settings.pairs() as usize, total);
        shards.into_iter().for_each(|shard| shaper.extend(advantages(&shard.answer().values)));
        let reports = || self.members.values().filter_map(|member| member.witness);
        let busiest = reports().max_by(|a, b| (a.forward + a.update).total_cmp(&(b.forward + b.update)));
        let busiest = busiest.unwrap_or_default();
        let workers = reports().filter(|witness| witness.pairs > 0).count() as u32;
        self.progress.shaped = Some(Entry {
            digest,
            witnesses,
            loss: round.sum(),
            cost: Cost { forward: busiest.forward, update: busiest.update, workers, ..Cost::default() },
            ..Entry::new(self.history.head(), &shaper.finish())
        });
        if self.snapshot_due() { self.begin_round(Job::Snapshot) } else { self.begin_forming() }
    }

    fn after_snapshot(&mut self, round: &Round, digest: u64) {
        let answer = round.shards[0].answer();
        let (state, model) = (answer.values.slice(..answer.sum as usize), answer.values.slice(answer.sum as usize..));
        let snapshot =
            Snapshot { mark: self.history.head(), seconds: self.history.seconds(), state: Some((digest, state)) };
        self.history = History::new(snapshot.clone());
        self.record(Record::Snapshot { snapshot, model, keep: self.keeps_head() });
        if self.step() == self.plan.settings.steps {
            self.report_summary(answer.weights_hash.clone());
            return self.enter(Phase::Halted);
        }
        self.schedule_snapshot(self.now - self.progress.round_began);
        self.progress.awaited = self.rescue();
        self.enter(Phase::Pausing { until: self.pause_limit() });
    }

    fn begin_forming(&mut self) {
        self.form_group();
        self.enter(Phase::Forming);
    }

    /// Journals the step, and moves the head.
    fn commit(&mut self) {
        let Some(mut entry) = self.progress.shaped.take() else { return };
        self.ask_for_sample();
        let took = self.now - std::mem::replace(&mut self.progress.step_began, self.now);
        (entry.cost.step, entry.cost.total) = (took, self.history.seconds() + took);
        self.progress.step_time.get_or_insert(Estimate(took)).observe(took);
        self.progress.clear();
        self.members.values_mut().for_each(|member| member.witness = None);
        let pairs = entry.pairs;
        self.record(Record::Entry(entry.clone()));
        self.history.push(entry);
        if let Some(speed) = self.trial_result() {
            return self.end_trial(speed);
        }
        self.deal_votes(pairs);
        self.begin_head();
    }

    /// The speed of a trial that has gone on for long enough. Its first quarter is left out, as a warm-up.
    fn trial_result(&mut self) -> Option<f64> {
        let (trial, elapsed, step) = (self.plan.trial?, self.now - self.chores.started, self.step());
        if elapsed < trial && step < self.plan.settings.steps {
            self.progress.warm = self.progress.warm.or((elapsed >= trial / 4.0).then_some((elapsed, step)));
            return None;
        }
        let (warm, warm_steps) = self.progress.warm.unwrap_or_default();
        Some(((step - warm_steps) * self.plan.settings.tokens_per_step()) as f64 / (elapsed - warm).max(1e-9))
    }

    fn end_trial(&mut self, tokens_per_second: f64) {
        self.phase = Phase::Halted;
        self.commands.push(Command::Measured(tokens_per_second * STEPS_SHARE));
    }
}
