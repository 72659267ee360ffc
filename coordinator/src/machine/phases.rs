//! The course of a run: what follows what at the head.

use brood_es::{Fitness, JsonObject, Total};

use super::history::{Cost, Entry, History, Snapshot};
use super::round::{Answer, Rollouts, Round, RoundKind, Shard, ShardId};
use super::worker::Estimate;
use super::{Command, Record, Seconds, StateMachine, WorkerId};
use crate::event::Event;
use crate::run::{Measured, SavedState};

/// A budget in minutes leaves this share to steps, and the rest to scoring and snapshots.
const STEPS_SHARE: f64 = 0.97;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    /// Waiting for enough workers to start.
    Waiting,
    /// Waiting for those workers to restore.
    Starting {
        until: Seconds,
    },
    /// A round is under way.
    Working,
    /// Waiting for the workers that were given a snapshot to restore.
    Pausing {
        until: Seconds,
    },
    /// Waiting for the ranks of a new all-reduce group to join it.
    Forming,
    /// Nothing is left to decide: the calibration is over, the summary is being written, or the run has failed.
    Halted,
    Finished,
}

/// A digest, and how many workers gave it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Agreement {
    pub digest: u64,
    pub confirmations: u32,
}

/// A step whose pairs are evaluated, until it is journaled.
#[derive(Debug)]
struct Uncommitted {
    fitness: Fitness,
    /// All but what follows from the fitness and the time.
    entry: Entry,
    shown: Vec<JsonObject>,
}

/// How far the step at the head has come.
#[derive(Debug, Default)]
pub(super) struct Progress {
    pub round: Option<Round>,
    /// The checksums of the all-reduce that led to the head.
    pub votes: Option<Round>,
    /// The head's digest, once its pairs are evaluated.
    pub agreed: Option<Agreement>,
    uncommitted: Option<Uncommitted>,
    /// The head's score on held-out data.
    pub score: Option<Total>,
    /// The rollouts that gave that score.
    pub scored_rollouts: Option<Rollouts>,
    /// Whether workers have restored once already over a disagreement at the head.
    pub retried: bool,
    /// Whether a shard is waiting for a third answer.
    pub disputed: bool,
    /// The workers that a start or a pause waits for.
    awaited: Vec<WorkerId>,
    round_began: Seconds,
    /// When the round's progress was last told.
    pub told: Seconds,
    pub step_began: Seconds,
    /// Whether the step has since waited for a worker to join, or for a group to form.
    pub has_stalled: bool,
    pub step_time: Option<Estimate>,
    /// When a calibration had warmed up, and at which step.
    warmed_up: Option<(Seconds, u64)>,
    /// The objective in the latest reported step, and at the latest scoring.
    pub latest_train: Option<f64>,
    pub latest_valid: Option<f64>,
}

impl Progress {
    pub fn rounds_mut(&mut self) -> impl Iterator<Item = &mut Round> {
        self.round.iter_mut().chain(&mut self.votes)
    }

    /// A rank's part of the votes.
    pub fn vote_shard(&self, shard_id: ShardId) -> Option<&Shard> {
        self.votes.as_ref().filter(|votes| votes.number == shard_id.round).map(|votes| &votes.shards[shard_id.shard])
    }

    /// Forgets all that was known of the head.
    pub fn clear(&mut self) {
        self.round = None;
        self.votes = None;
        self.agreed = None;
        self.uncommitted = None;
        self.score = None;
        self.scored_rollouts = None;
        self.retried = false;
        self.disputed = false;
    }
}

impl StateMachine {
    pub(super) fn advance(&mut self) {
        match self.phase {
            Phase::Waiting => self.try_to_start(),
            Phase::Starting { until } if self.pause_is_over(until) => {
                self.periodic.started = self.now;
                self.progress.step_began = self.now;
                self.begin_head();
            }
            Phase::Working => self.drive_round(),
            Phase::Pausing { until } if self.pause_is_over(until) => self.begin_forming(),
            Phase::Forming if !self.group.is_forming() => self.commit(),
            _ => {}
        }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.dirty = true;
    }

    fn try_to_start(&mut self) {
        let timed_out = self.options.start_timeout.is_some_and(|timeout| self.now >= timeout.as_secs_f64());
        let needed = if self.plan.resumed || timed_out { self.quorum() } else { self.plan.workers() };
        self.report_if_waiting(needed);
        // The budget was worked out for all the workers of the calibration, so the run waits for each of them.
        let awaits_calibrated = self.workers.values().any(|worker| !worker.is_ready() && worker.pair_time.0 > 0.0);
        let ready = self.ready_count();
        if ready < needed || awaits_calibrated {
            return;
        }
        if !self.plan.resumed && ready < self.plan.workers() {
            self.emit(Event::Warning(format!("starting with {ready} of {} workers", self.plan.workers())));
        }
        let tokens_per_second = self.estimated_speed();
        let step_time = self.profile().tokens_per_step() as f64 / tokens_per_second;
        match self.plan.calibration {
            // Too few steps would fit to improve on the estimate.
            Some(length) if length == 0.0 || step_time > length / 2.0 => {
                return self.end_calibration(tokens_per_second);
            }
            Some(_) => self.emit(Event::Calibrating),
            None => self.report_start(tokens_per_second),
        }
        self.progress.awaited = self.ids();
        self.enter(Phase::Starting { until: self.pause_limit() });
    }

    fn pause_limit(&self) -> Seconds {
        self.now + 0.5 + 4.0 * self.plan.transfer_time()
    }

    fn pause_is_over(&self, until: Seconds) -> bool {
        let mut awaited = self.progress.awaited.iter().filter_map(|id| self.workers.get(id));
        self.now >= until || awaited.all(|worker| worker.is_idle())
    }

    pub(super) fn begin_head(&mut self) {
        match self.scoring_due() {
            Some(stride) => self.begin_round(RoundKind::Score { stride }),
            None => self.after_any_scoring(),
        }
    }

    fn after_any_scoring(&mut self) {
        // A step of rollouts may take minutes, so its metrics do not wait for the next one to tell what it moved.
        if self.profile().has_rollouts {
            self.report_step();
        }
        self.begin_round(if self.step() < self.steps() { RoundKind::Evaluate } else { RoundKind::Snapshot });
    }

    fn begin_round(&mut self, kind: RoundKind) {
        self.progress.round = Some(self.new_round(kind));
        self.progress.round_began = self.now;
        self.enter(Phase::Working);
    }

    /// Sees that every shard of the round is on its way, and goes on if all are answered and agreed.
    fn drive_round(&mut self) {
        self.report_if_waiting(self.quorum());
        let Some(mut round) = self.progress.round.take() else { return };
        if round.shards.is_empty() {
            self.partition(&mut round);
            self.replicate_to_all();
        }
        self.repartition(&mut round);
        self.shorten_long_shards(&round);
        self.fill_assignments(&mut round);
        self.progress.round = Some(round);
        if self.has_unchecked_votes()
            && let Some(mut votes) = self.progress.votes.take()
        {
            self.fill_assignments(&mut votes);
            self.progress.votes = Some(votes);
        }
        let disputed = self.progress.rounds_mut().any(|round| round.shards.iter().any(|shard| shard.needed > 2));
        self.progress.disputed = disputed;
        self.resume_suspended();
        if self.progress.round.as_ref().is_some_and(Round::is_answered)
            && let Some(digest) = self.audit_head()
            && let Some(round) = self.progress.round.take()
        {
            match round.kind {
                RoundKind::Score { .. } => self.after_scoring(&round, digest),
                RoundKind::Snapshot => self.after_snapshot(&round, digest),
                RoundKind::Evaluate | RoundKind::Checksum => self.after_evaluation(&round, digest),
            }
        }
    }

    fn after_scoring(&mut self, round: &Round, digest: u64) {
        let totals = round.answers().filter_map(|answer| match answer {
            Answer::Score { total, .. } => Some(*total),
            _ => None,
        });
        self.progress.score = Some(totals.sum());
        self.progress.scored_rollouts = round.rollouts();
        let took = self.now - self.progress.round_began;
        self.periodic.scoring += took;
        self.periodic.last_scoring = Some((self.step(), took));
        if self.step() == 0 {
            self.report_base_score();
        }
        if self.step() == self.steps() {
            self.agree(digest);
        }
        self.after_any_scoring();
    }

    /// Settles the head's digest, and returns the number of workers that confirmed it.
    fn agree(&mut self, digest: u64) -> u32 {
        let confirmations = self.workers.values().filter(|worker| worker.head_report.is_some()).count() as u32;
        self.progress.agreed = Some(Agreement { digest, confirmations });
        self.progress.votes = None;
        if !self.profile().has_rollouts {
            self.report_step();
        }
        confirmations
    }

    fn after_evaluation(&mut self, round: &Round, digest: u64) {
        let confirmations = self.agree(digest);
        let mut shards = Vec::with_capacity(round.shards.len());
        let mut sum = 0.0;
        for answer in round.answers() {
            if let Answer::Evaluation { advantages, objective_sum, .. } = answer {
                shards.push(advantages);
                sum += objective_sum;
            }
        }
        let fitness = self.profile().advantages.shape(&shards);
        let reports = || self.workers.values().filter_map(|worker| worker.head_report);
        let busiest = reports().max_by(|a, b| (a.forward + a.update).total_cmp(&(b.forward + b.update)));
        let busiest = busiest.unwrap_or_default();
        let workers = reports().filter(|report| report.pairs > 0).count() as u32;
        let (rollouts, shown) = round.rollouts().map(|it| (it.stats, it.shown)).unzip();
        let entry = Entry {
            digest,
            confirmations,
            objective_sum: sum,
            cost: Cost { forward: busiest.forward, update: busiest.update, workers, ..Cost::default() },
            rollouts,
            base_score: self.head_score().filter(|_| self.step() == 0),
            ..Entry::default()
        };
        self.progress.uncommitted = Some(Uncommitted { fitness, entry, shown: shown.unwrap_or_default() });
        if self.snapshot_due() { self.begin_round(RoundKind::Snapshot) } else { self.begin_forming() }
    }

    fn after_snapshot(&mut self, round: &Round, digest: u64) {
        let Some(Answer::Snapshot { state, model, weights_hash }) = round.answers().next().cloned() else {
            unreachable!("an answered round has a shard, and only takes answers of its kind")
        };
        if self.profile().has_snapshots {
            let state = Some(SavedState { digest, bytes: state });
            let snapshot = Snapshot { position: self.history.head(), seconds: self.history.seconds(), state };
            self.history = History::new(snapshot.clone());
            self.record(Record::Snapshot { snapshot, model, keep: self.keeps_head() });
        }
        if self.step() == self.steps() {
            self.report_summary(weights_hash);
            return self.enter(Phase::Halted);
        }
        self.schedule_snapshot(self.now - self.progress.round_began);
        self.progress.awaited = self.hand_out_snapshot();
        self.enter(Phase::Pausing { until: self.pause_limit() });
    }

    fn begin_forming(&mut self) {
        self.form_group();
        self.enter(Phase::Forming);
    }

    /// Journals the step, and moves the head.
    fn commit(&mut self) {
        let Some(Uncommitted { fitness, mut entry, shown }) = self.progress.uncommitted.take() else { return };
        self.ask_for_sample();
        let took = self.now - std::mem::replace(&mut self.progress.step_began, self.now);
        // A stall, with the replay that follows it, says nothing of later steps. So then only the work itself counts.
        let has_stalled = std::mem::take(&mut self.progress.has_stalled);
        let worked = if has_stalled { took.min(entry.cost.forward + entry.cost.update).max(1e-9) } else { took };
        entry.cost.step = worked;
        entry.cost.total = self.history.seconds() + took;
        self.progress.step_time.get_or_insert(Estimate(worked)).observe(worked);
        entry.set_update(self.history.head(), &fitness, self.steps_that_fit(entry.cost.total));
        self.progress.clear();
        self.workers.values_mut().for_each(|worker| worker.head_report = None);
        let pairs = entry.pairs;
        if !shown.is_empty() {
            self.record(Record::Rollouts(shown));
        }
        self.record(Record::Entry(entry.clone()));
        self.history.push(entry);
        if let Some(speed) = self.calibration_result() {
            return self.end_calibration(speed);
        }
        self.partition_votes(pairs);
        self.begin_head();
    }

    /// Under a time budget, the run's steps if the one in hand ends after so many `seconds`.
    fn steps_that_fit(&self, seconds: Seconds) -> Option<u64> {
        let left = (self.profile().time_budget? - seconds).max(0.0);
        Some(self.step() + 1 + (left / self.progress.step_time?.0.max(1e-6)).round() as u64)
    }

    /// The speed of a calibration that has gone on for long enough. Its first quarter is left out, as a warm-up.
    fn calibration_result(&mut self) -> Option<f64> {
        let length = self.plan.calibration?;
        let elapsed = self.now - self.periodic.started;
        let step = self.step();
        if elapsed < length && step < self.profile().steps {
            if self.progress.warmed_up.is_none() && elapsed >= length / 4.0 {
                self.progress.warmed_up = Some((elapsed, step));
            }
            return None;
        }
        let (warm_up_time, warm_up_steps) = self.progress.warmed_up.unwrap_or_default();
        Some(((step - warm_up_steps) * self.profile().tokens_per_step()) as f64 / (elapsed - warm_up_time).max(1e-9))
    }

    fn end_calibration(&mut self, tokens_per_second: f64) {
        self.phase = Phase::Halted;
        let tokens_per_second = tokens_per_second * STEPS_SHARE;
        let mut measured = Measured { tokens_per_second, gpu_granules: Vec::new(), facts: Vec::new() };
        for worker in self.workers.values_mut().filter(|worker| worker.is_ready()) {
            measured.facts.push(std::mem::take(&mut worker.facts));
            if worker.granule > 1 {
                measured.gpu_granules.push(worker.granule);
            }
        }
        self.commands.push(Command::Calibrated(measured));
    }
}
