//! When held-out data is scored, a snapshot taken and a sample asked for.

use brood_es::noise::split_mix;
use brood_proto::wire::{SampleRequest, order};

use super::worker::Stage;
use super::{Seconds, StateMachine};

/// Without `--eval-every`, held-out data is scored about this often in a run.
const SCORINGS: u64 = 20;

/// Scoring and snapshots that the user did not ask for may each take about one part in this many of the run.
const BUDGET: u64 = 50;

/// Held-out rollouts are scored about this often, if the steps between two scorings take so many times as long as one.
const ROLLOUT_SCORINGS: u64 = 10;
const STEP_TIME_PER_SCORING: f64 = 10.0;

/// However far apart samples are, one comes this soon, so that a short run has one.
const FIRST_SAMPLE: Seconds = 3.0;

#[derive(Debug, Default)]
pub(super) struct PeriodicWork {
    /// When training started or resumed, plus the time since that went to forming groups.
    pub started: Seconds,
    /// The time spent on scoring since then.
    pub scoring: Seconds,
    /// The step of the latest scoring, and how long that took.
    pub last_scoring: Option<(u64, Seconds)>,
    pub next_snapshot: Seconds,
    pub next_sample: Seconds,
}

impl StateMachine {
    /// If the head is to be scored, the stride of the held-out items to take.
    pub(super) fn scoring_due(&self) -> Option<u32> {
        let step = self.step();
        let profile = self.profile();
        if step == self.steps() || (step == 0 && profile.has_rollouts) {
            return Some(1);
        }
        if step == self.history.base().position.step || self.plan.calibration.is_some() {
            return None;
        }
        if let Some(every) = self.plan.options.eval_every {
            return step.is_multiple_of(every.get()).then_some(1);
        }
        if profile.has_rollouts {
            return self.can_afford_rollouts().then_some(1);
        }
        let within_budget = self.periodic.scoring * BUDGET as f64 <= 1.5 * (self.now - self.periodic.started);
        if !within_budget || !step.is_multiple_of(profile.steps.div_ceil(SCORINGS)) {
            return None;
        }
        let run_tokens = profile.steps * profile.tokens_per_step();
        let affordable_items = run_tokens / (SCORINGS * BUDGET * profile.held_out.tokens_per_item);
        let items = affordable_items.max(profile.held_out.min_sample_items);
        Some(u64::from(self.plan.spec.held_out_items).div_ceil(items) as u32)
    }

    /// Whether enough steps lie between the latest scoring and the head, and between the head and the last scoring.
    fn can_afford_rollouts(&self) -> bool {
        let (scored_step, took) = self.periodic.last_scoring.unwrap_or_else(|| {
            // After a resume it is taken to cost as much as so many rollouts of a step.
            let share = f64::from(self.plan.spec.held_out_items) / f64::from(2 * self.profile().pairs);
            (0, share * self.history.seconds() / self.step() as f64)
        });
        let step_time = self.history.seconds() / self.step() as f64;
        let gap = (self.steps() as f64 / ROLLOUT_SCORINGS as f64).max(STEP_TIME_PER_SCORING * took / step_time);
        self.step().saturating_sub(scored_step) as f64 >= gap && (self.steps() - self.step()) as f64 >= gap / 2.0
    }

    /// Whether the head's model is one of those that the user wants kept.
    pub(super) fn keeps_head(&self) -> bool {
        self.step() > 0 && self.plan.options.keep_every.is_some_and(|every| self.step().is_multiple_of(every.get()))
    }

    pub(super) fn snapshot_due(&self) -> bool {
        let timed = self.plan.calibration.is_none() && (self.now >= self.periodic.next_snapshot || self.keeps_head());
        let awaited = self.workers.values().any(|worker| worker.stage == Stage::AwaitingSnapshot && worker.is_idle());
        self.profile().has_snapshots && (timed || awaited || self.history.is_full())
    }

    /// Sets the time of the next snapshot, after one that `took` so long.
    pub(super) fn schedule_snapshot(&mut self, took: Seconds) {
        // A snapshot that waited for a lost worker says nothing about the next.
        let cost = took.min(self.plan.transfer_time());
        self.periodic.next_snapshot = self.now + self.options.snapshot_every.as_secs_f64().max(cost * BUDGET as f64);
    }

    /// Asks for a sample behind a worker's shard. The worker only copies its weights before it goes on, or adds one
    /// rollout to its next shard.
    pub(super) fn ask_for_sample(&mut self) {
        let Some(every) = self.options.sample_every.filter(|_| self.plan.calibration.is_none()) else { return };
        if self.now < self.periodic.next_sample.max(self.periodic.started + every.as_secs_f64().min(FIRST_SAMPLE)) {
            return;
        }
        let step = self.step();
        let copy_time = if self.profile().has_rollouts { 0.0 } else { self.plan.transfer_time() };
        let Some((&id, worker)) = self.workers.iter_mut().find(|(_, worker)| worker.reaches(step)) else { return };
        worker.sampling = true;
        // Copying the weights takes a small part of the time of a transfer, so this keeps a large model's samples
        // cheap.
        self.periodic.next_sample = self.now + every.as_secs_f64().max(5.0 * copy_time);
        self.send(id, order::Kind::Sample(SampleRequest { seed: split_mix(self.plan.run.id, step) }));
    }
}
