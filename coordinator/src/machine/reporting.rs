//! The machine's knowledge in its user's terms: metrics, the summary and the status.

use brood_es::Direction;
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
            devices: ready.map(|worker| worker.device.clone()).collect(),
            tokens_per_second,
            granule: gpu_granules.max().unwrap_or(0),
        };
        self.record(Record::Start(self.plan.spec.clone(), self.history.base().clone()));
        self.emit(Event::Started(Box::new(start)));
    }

    /// Records the step that led to the head. Only now are its moves and its held-out score known.
    pub(super) fn report_step(&mut self) {
        // After a resume right at a snapshot there is no entry, and the line is on disk already.
        let Some(entry) = self.history.entries().last() else { return };
        let profile = self.profile();
        let objective = &profile.objective;
        let cost = entry.cost;
        let head = self.workers.values().find_map(|worker| worker.head_report).unwrap_or_default();
        let metrics = Metrics {
            step: entry.to.step,
            tokens: entry.to.step * profile.tokens_per_step(),
            seconds: cost.total,
            train: objective.mean(objective.total_of_pairs(entry.objective_sum, entry.pairs.into())),
            valid: self.progress.score.map(|total| objective.mean(total)),
            valid_terms: self.progress.score.map(|total| total.count),
            tokens_per_second: profile.tokens_per_step() as f64 / cost.step.max(1e-9),
            workers: cost.workers.into(),
            moved_up: head.moved_up,
            moved_down: head.moved_down,
            non_zero_fitness: entry.non_zero as f64 / f64::from(entry.pairs),
            schedule: profile.schedule.at(entry.from.step, profile.steps).into(),
            forward_seconds: cost.forward,
            wait_seconds: (cost.step - cost.forward - cost.update).max(0.0),
            update_seconds: cost.update,
        };
        self.progress.latest_train = Some(metrics.train);
        self.progress.latest_valid = metrics.valid.or(self.progress.latest_valid);
        self.record(Record::Metrics(metrics));
    }

    pub(super) fn report_summary(&mut self, weights_hash: String) {
        let profile = self.profile();
        let tokens = profile.steps * profile.tokens_per_step();
        let seconds = self.history.seconds() + self.now - self.progress.step_began;
        let summary = Summary {
            steps: profile.steps,
            tokens,
            seconds,
            tokens_per_second: tokens as f64 / seconds.max(1e-9),
            objective: profile.objective.clone(),
            valid: profile.objective.mean(self.progress.score.unwrap_or_default()),
            weights_hash,
            facts: self.plan.spec.summary_facts.clone(),
            settings: profile.settings.clone(),
            workers: self.worker_statuses(),
        };
        self.plan.finished = Some(summary.clone());
        self.record(Record::Summary(summary));
    }

    /// Tokens a second, from the speeds that the workers measured for themselves.
    pub(super) fn estimated_speed(&self) -> f64 {
        let ready = || self.workers.values().filter(|worker| worker.is_ready());
        let pairs_per_second: f64 = ready().map(|worker| 1.0 / worker.pair_time.0).sum();
        let overhead = ready().map(|worker| worker.overhead.0).fold(f64::INFINITY, f64::min);
        let copies = if ready().count() > 1 { 1.0 + self.options.audit } else { 1.0 };
        let granule_time =
            ready().map(|worker| self.plan.job_time(RoundKind::Evaluate, 1, worker)).fold(f64::INFINITY, f64::min);
        let step_time = overhead + copies * (f64::from(self.profile().pairs) / pairs_per_second).max(granule_time);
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
            Some(step_time) if phase == "training" => profile.tokens_per_step() as f64 / step_time.0,
            _ => 0.0,
        };
        let update = if self.group.is_live() { UpdateMode::AllReduce } else { UpdateMode::Broadcast };
        let mut status = Status {
            phase: phase.into(),
            step,
            steps: profile.steps,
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
        let tokens_per_pair = self.profile().costs.tokens_per_pair as f64;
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
