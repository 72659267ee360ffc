//! When held-out text is scored, a snapshot taken and a sample asked for.

use brood_egg::loss::SCORE_WINDOW;
use brood_es::noise::split_mix;
use brood_proto::wire::{SampleRequest, order};

use super::member::Stage;
use super::{Machine, Seconds};

/// Without `--eval-every`, held-out text is scored about this often in a run.
const SCORINGS: u64 = 20;

/// Scoring and snapshots that the user did not ask for may each take about one part in this many of the run.
const BUDGET: u64 = 50;

/// A smaller sample of the held-out text would say little about the whole.
const LEAST_WINDOWS: u64 = 48;

/// However far apart samples are, one comes this soon, so that a short run has one.
const FIRST_SAMPLE: Seconds = 3.0;

#[derive(Debug, Default)]
pub(super) struct Chores {
    /// When training started or resumed.
    pub started: Seconds,
    /// The time spent on scoring since then.
    pub scoring: Seconds,
    pub next_snapshot: Seconds,
    pub next_sample: Seconds,
}

impl Machine {
    /// If the head is to be scored, the stride of the held-out windows to take.
    pub(super) fn scoring_due(&self) -> Option<u32> {
        let (step, settings) = (self.step(), &self.plan.settings);
        if step == settings.steps {
            return Some(1);
        }
        if step == self.history.base().mark.step || self.plan.trial.is_some() {
            return None;
        }
        if let Some(every) = self.plan.eval_every {
            return step.is_multiple_of(every.get()).then_some(1);
        }
        let affordable = self.chores.scoring * BUDGET as f64 <= 1.5 * (self.now - self.chores.started);
        let windows = (settings.steps * settings.tokens_per_step() / (SCORINGS * BUDGET * SCORE_WINDOW as u64))
            .max(LEAST_WINDOWS);
        let stride = u64::from(self.plan.scored_windows(1)).div_ceil(windows) as u32;
        (affordable && step.is_multiple_of(settings.steps.div_ceil(SCORINGS))).then_some(stride)
    }

    pub(super) fn keeps_head(&self) -> bool {
        self.step() > 0 && self.plan.keep_every.is_some_and(|every| self.step().is_multiple_of(every.get()))
    }

    pub(super) fn snapshot_due(&self) -> bool {
        let timed = self.plan.trial.is_none() && (self.now >= self.chores.next_snapshot || self.keeps_head());
        let awaited = self.members.values().any(|member| member.stage == Stage::Stranded && member.is_idle());
        timed || awaited || self.history.is_full()
    }

    /// Sets the time of the next snapshot, after one that `took` so long.
    pub(super) fn schedule_snapshot(&mut self, took: Seconds) {
        // A snapshot that waited for a lost worker says nothing about the next.
        let cost = took.min(self.plan.transfer_time());
        self.chores.next_snapshot = self.now + self.options.snapshot_every.as_secs_f64().max(cost * BUDGET as f64);
    }

    /// Asks for a sample behind a worker's shard. The worker only copies its weights before it goes on.
    pub(super) fn ask_for_sample(&mut self) {
        let Some(every) = self.options.sample_every.filter(|_| self.plan.trial.is_none()) else { return };
        if self.now < self.chores.next_sample.max(self.chores.started + every.as_secs_f64().min(FIRST_SAMPLE)) {
            return;
        }
        let step = self.step();
        let Some((&id, member)) = self.members.iter_mut().find(|(_, member)| member.reaches(step)) else { return };
        member.sampling = true;
        // Copying the weights takes a small part of the time of a transfer, so this keeps a large model's samples cheap.
        self.chores.next_sample = self.now + every.as_secs_f64().max(5.0 * self.plan.transfer_time());
        self.send(id, order::Kind::Sample(SampleRequest { seed: split_mix(self.plan.run.id, step) }));
    }
}
