//! The machine's knowledge in its user's terms: metrics, the summary and the status.

use brood_es::{Direction, JsonObject};
use brood_proto::wire::ObjectiveStatus;
use brood_proto::{Status, WorkerStatus};

use super::phases::Phase;
use super::round::RoundKind;
use super::worker::{Stage, Worker};
use super::{Record, StateMachine};
use crate::event::{Event, Start};
use crate::metrics::Metrics;
use crate::options::UpdateMode;
use crate::summary::Summary;

impl StateMachine {
    pub(super) fn report_start(&mut self, tokens_per_second: f64) {
        let ready = self.workers.values().filter(|worker| worker.is_ready());
        let gpu_granules = self.workers.values().map(|worker| worker.granule).filter(|&pairs| pairs > 1);
        let start = Start {
            profile: self.profile().clone(),
            step: self.step(),
            steps: self.steps(),
            seconds: self.history.seconds(),
            base_score: self.base_score(),
            held_out_items: self.plan.spec.held_out_items,
            devices: ready.map(|worker| worker.device.clone()).collect(),
            tokens_per_second,
            granule: gpu_granules.max().unwrap_or(0),
        };
        self.record(Record::Start(self.plan.spec.clone(), self.history.base().clone()));
        self.emit(Event::Started(Box::new(start)));
    }

    /// The head's score on held-out data, if it was taken.
    pub(super) fn head_score(&self) -> Option<f64> {
        self.progress.score.map(|total| self.profile().objective.mean(total))
    }

    fn base_score(&self) -> Option<f64> {
        if self.step() == 0 { self.head_score() } else { self.history.entry(0)?.base_score }
    }

    fn tokens_so_far(&self) -> u64 {
        let profile = self.profile();
        if profile.has_rollouts { self.history.rollout_tokens() } else { self.step() * profile.tokens_per_step() }
    }

    /// As the latest step counted them, or else as the profile has them.
    fn tokens_per_step(&self) -> u64 {
        let counted = self.history.entries().last().and_then(|entry| entry.rollouts.as_ref());
        counted.map_or(self.profile().tokens_per_step(), |stats| stats.tokens)
    }

    pub(super) fn report_base_score(&mut self) {
        if let (Some(score), Some(rollouts)) = (self.head_score(), &self.progress.scored_rollouts) {
            self.progress.latest_valid = Some(score);
            self.emit(Event::BaseScored { score, rollouts: rollouts.stats.clone() });
        }
    }

    /// Records the step that led to the head. Only now are its moves and its held-out score known.
    pub(super) fn report_step(&mut self) {
        // After a resume right at a snapshot there is no entry, and the line is on disk already.
        let Some(entry) = self.history.entries().last() else { return };
        let head = self.workers.values().find_map(|worker| worker.head_report).unwrap_or_default();
        let scored_rollouts = self.progress.scored_rollouts.as_ref();
        let metrics = Metrics {
            valid: self.head_score(),
            valid_terms: self.progress.score.map(|total| total.count),
            moved_up: Some(head.moved_up),
            moved_down: Some(head.moved_down),
            valid_rollouts: scored_rollouts.map(|it| it.stats.clone()),
            kl_from_base: scored_rollouts.and_then(|it| it.kl_from_base),
            ..Metrics::of_entry(self.profile(), entry, self.history.rollout_tokens())
        };
        self.progress.latest_train = Some(metrics.train);
        self.progress.latest_valid = metrics.valid.or(self.progress.latest_valid);
        self.record(Record::Metrics(metrics.into()));
    }

    pub(super) fn report_summary(&mut self, weights_hash: String) {
        let profile = self.profile();
        let tokens = self.tokens_so_far();
        let seconds = self.history.seconds() + self.now - self.progress.step_began;
        let mut facts = self.rollout_facts();
        facts.extend(self.plan.spec.summary_facts.clone());
        let summary = Summary {
            steps: self.step(),
            tokens,
            seconds,
            tokens_per_second: tokens as f64 / seconds.max(1e-9),
            objective: profile.objective.clone(),
            valid: profile.objective.mean(self.progress.score.unwrap_or_default()),
            weights_hash,
            facts,
            settings: profile.settings.clone(),
            workers: self.worker_statuses(),
        };
        self.plan.finished = Some(summary.clone());
        self.record(Record::Summary(summary.into()));
    }

    /// The keys that only the summary of a run with rollouts has.
    fn rollout_facts(&self) -> JsonObject {
        let Some(scored) = &self.progress.scored_rollouts else { return JsonObject::new() };
        let steps = || self.history.entries().iter().filter_map(|entry| entry.rollouts.as_ref());
        JsonObject::from([
            (self.profile().objective.base_key(), self.base_score().into()),
            ("kl_from_base".into(), scored.kl_from_base.into()),
            ("rollouts".into(), steps().map(|stats| stats.rollouts).sum::<u64>().into()),
            ("skipped".into(), steps().map(|stats| stats.skipped).sum::<u64>().into()),
        ])
    }

    /// Tokens a second, from the speeds that the workers measured for themselves.
    pub(super) fn estimated_speed(&self) -> f64 {
        let ready = || self.workers.values().filter(|worker| worker.is_ready());
        let pairs_per_second: f64 = ready().map(|worker| 1.0 / worker.pair_time.0).sum();
        let overhead = ready().map(|worker| worker.overhead.0).fold(f64::INFINITY, f64::min);
        let copies = if ready().count() > 1 { 1.0 + self.options.audit } else { 1.0 };
        let granule_time =
            ready().map(|worker| self.plan.job_time(RoundKind::Evaluate, 1, worker)).fold(f64::INFINITY, f64::min);
        let pairs = f64::from(self.profile().pairs) + ready().map(|worker| worker.overhead_pairs).sum::<f64>();
        let step_time = overhead + copies * (pairs / pairs_per_second).max(granule_time);
        self.profile().tokens_per_step() as f64 / step_time
    }

    pub fn status(&self) -> Status {
        let profile = self.profile();
        let finished = self.plan.finished.as_ref();
        let phase = match self.phase {
            Phase::Finished => "finished",
            _ if self.phase == Phase::Waiting || self.reported_waiting.is_some() => "waiting",
            _ if self.plan.calibration.is_some() => "measuring",
            _ => "training",
        };
        let step = match finished {
            Some(summary) => summary.steps,
            None if self.plan.calibration.is_some() => 0,
            None => self.step(),
        };
        let tokens_per_second = match self.progress.step_time {
            Some(step_time) if phase == "training" => self.tokens_per_step() as f64 / step_time.0,
            _ => 0.0,
        };
        let update = if self.group.is_live() { UpdateMode::AllReduce } else { UpdateMode::Broadcast };
        let mut status = Status {
            phase: phase.into(),
            step,
            steps: finished.map_or(self.steps(), |summary| summary.steps),
            round: self.round_status(),
            tokens_per_second,
            update: update.to_string(),
            workers: self.worker_statuses(),
            ..Status::default()
        };
        status.set_objective(ObjectiveStatus {
            name: profile.objective.name.into(),
            unit: profile.objective.unit.into(),
            maximize: profile.objective.direction == Direction::Maximize,
            train: self.progress.latest_train,
            valid: finished.map(|summary| summary.valid).or(self.progress.latest_valid),
        });
        status
    }

    fn worker_statuses(&self) -> Vec<WorkerStatus> {
        let tokens_per_pair = self.tokens_per_step() as f64 / f64::from(self.profile().pairs);
        let describe = |worker: &Worker| WorkerStatus {
            name: worker.name.clone(),
            device: worker.device.clone(),
            health: self.health(worker).into(),
            tokens_per_second: if worker.is_ready() { tokens_per_pair / worker.pair_time.0 } else { 0.0 },
            share: worker.share,
            pairs: worker.pairs,
            ..WorkerStatus::default()
        };
        self.workers.values().map(describe).collect()
    }

    fn health(&self, worker: &Worker) -> &'static str {
        let replaying = worker.queue.front().is_some_and(|order| order.step + 1 < self.step());
        match worker.stage {
            _ if self.now - worker.last_heard > self.options.worker_timeout.as_secs_f64() / 2.0 => "silent",
            Stage::Preparing => "preparing",
            Stage::TooSlow { .. } => "too slow",
            _ if worker.is_overdue(self.now) => "overdue",
            _ if replaying || worker.cursor != Some(self.step()) => "behind",
            _ => "healthy",
        }
    }
}
