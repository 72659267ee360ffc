//! The machine's knowledge in its user's terms: metrics, the summary and the status.

use brood_egg::Rule;
use brood_egg::loss::bits_per_byte;
use brood_proto::{Status, WorkerStatus};

use super::member::{Member, Stage};
use super::round::Job;
use super::steps::Phase;
use super::{Machine, Record};
use crate::event::{Metrics, Summary};
use crate::options::UpdateMode;

impl Machine {
    /// Records the step that led to the head. Only now are its moves and its held-out loss known.
    pub(super) fn report_step(&mut self) {
        // After a resume right at a snapshot there is no entry, and the line is on disk already.
        let Some(entry) = self.history.entries().last() else { return };
        let settings = &self.plan.settings;
        let (cost, tokens, schedule) =
            (entry.cost, settings.tokens_per_step(), settings.schedule().at(entry.from.step, settings.steps));
        let (moved_up, moved_down) = self.members.values().find_map(|member| member.witness).unwrap_or_default().moved;
        let metrics = Metrics {
            step: entry.to.step,
            tokens: entry.to.step * tokens,
            seconds: cost.total,
            train_bits_per_byte: bits_per_byte(entry.loss, tokens),
            valid_bits_per_byte: self.progress.score.map(|(loss, bytes)| bits_per_byte(loss, bytes)),
            valid_bytes: self.progress.score.map(|(_, bytes)| bytes),
            tokens_per_second: tokens as f64 / cost.step.max(1e-9),
            workers: cost.workers as usize,
            moved_up,
            moved_down,
            non_zero_fitness: entry.non_zero as f64 / f64::from(entry.pairs),
            rate: (settings.rule == Rule::Accumulate).then(|| schedule.into()),
            threshold: (settings.rule == Rule::Threshold).then(|| schedule.into()),
            forward_seconds: cost.forward,
            wait_seconds: (cost.step - cost.forward - cost.update).max(0.0),
            update_seconds: cost.update,
        };
        self.progress.latest_score = metrics.valid_bits_per_byte.or(self.progress.latest_score);
        self.progress.latest = Some(metrics.clone());
        self.record(Record::Metrics(metrics));
    }

    pub(super) fn report_summary(&mut self, weights_hash: String) {
        let settings = self.plan.settings.clone();
        let tokens = settings.steps * settings.tokens_per_step();
        let seconds = self.history.seconds() + self.now - self.progress.step_began;
        let (loss, bytes) = self.progress.score.unwrap_or_default();
        let summary = Summary {
            steps: settings.steps,
            tokens,
            seconds,
            tokens_per_second: tokens as f64 / seconds.max(1e-9),
            valid_bits_per_byte: bits_per_byte(loss, bytes),
            weights_hash,
            corpus_hash: self.plan.corpus_hash.clone(),
            settings,
            workers: self.workers(),
        };
        self.plan.finished = Some(summary.clone());
        self.record(Record::Summary(summary));
    }

    /// Tokens a second, from the speeds that the workers measured for themselves.
    pub(super) fn estimated_speed(&self) -> f64 {
        let ready = || self.members.values().filter(|member| member.is_ready());
        let pairs_per_second: f64 = ready().map(|member| 1.0 / member.pair_time.0).sum();
        let overhead = ready().map(|member| member.overhead.0).fold(f64::INFINITY, f64::min);
        let copies = if ready().count() > 1 { 1.0 + self.options.audit } else { 1.0 };
        let granule_time =
            ready().map(|member| self.plan.job_time(Job::Evaluate, 1, member)).fold(f64::INFINITY, f64::min);
        let step_time =
            overhead + copies * (f64::from(self.plan.settings.pairs()) / pairs_per_second).max(granule_time);
        self.plan.settings.tokens_per_step() as f64 / step_time
    }

    pub fn status(&self) -> Status {
        let phase = match self.phase {
            Phase::Finished => "finished",
            _ if self.phase == Phase::Waiting || self.told_waiting.is_some() => "waiting",
            _ if self.plan.trial.is_some() => "measuring",
            _ => "training",
        };
        let step_time = self.progress.step_time.filter(|_| phase == "training");
        let finished = self.plan.finished.as_ref();
        Status {
            phase: phase.into(),
            step: finished.map_or(if self.plan.trial.is_some() { 0 } else { self.step() }, |summary| summary.steps),
            steps: self.plan.settings.steps,
            tokens_per_second: step_time.map_or(0.0, |time| self.plan.settings.tokens_per_step() as f64 / time.0),
            train_bits_per_byte: self.progress.latest.as_ref().map(|metrics| metrics.train_bits_per_byte),
            valid_bits_per_byte: finished.map(|summary| summary.valid_bits_per_byte).or(self.progress.latest_score),
            update: if self.groups.is_live() { UpdateMode::AllReduce } else { UpdateMode::Broadcast }.to_string(),
            workers: self.workers(),
            models: Vec::new(),
        }
    }

    fn workers(&self) -> Vec<WorkerStatus> {
        let tokens_per_pair = f64::from(2 * self.plan.settings.seq_len);
        let describe = |member: &Member| WorkerStatus {
            name: member.name.clone(),
            device: member.device.clone(),
            health: self.health(member).into(),
            tokens_per_second: if member.is_ready() { tokens_per_pair / member.pair_time.0 } else { 0.0 },
            share: member.share,
            pairs: member.pairs,
            ..WorkerStatus::default()
        };
        self.members.values().map(describe).collect()
    }

    fn health(&self, member: &Member) -> &'static str {
        let behind =
            member.cursor != Some(self.step()) || member.queue.front().is_some_and(|it| it.step + 1 < self.step());
        match member.stage {
            _ if self.now - member.heard > self.options.worker_timeout.as_secs_f64() / 2.0 => "silent",
            Stage::Preparing => "preparing",
            Stage::TooSlow { .. } => "too slow",
            _ if member.is_overdue(self.now) => "overdue",
            _ if behind => "behind",
            _ => "healthy",
        }
    }
}
