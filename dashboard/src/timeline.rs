//! A run's latest events and a spread of its samples, in bounded memory.

use std::collections::VecDeque;

use brood_coordinator::folder::{EventKind, LoggedEvent, Role};
use serde::Serialize;

use crate::tail::LineSink;

const MAX_EVENTS: usize = 200;
const MAX_SAMPLES: usize = 64;

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Timeline {
    /// Oldest first, and without samples.
    pub events: VecDeque<LoggedEvent>,
    /// By rising step. The first and the newest are always there.
    samples: Vec<LoggedEvent>,
    /// When the first event was. It tells a run from an earlier one with the same settings and folder.
    #[serde(skip)]
    pub began: Option<f64>,
    /// Of training workers, as are the losses.
    #[serde(skip)]
    pub joins: u64,
    #[serde(skip)]
    pub losses: u64,
}

impl LineSink for Timeline {
    fn add(&mut self, line: &[u8], _: u64) -> bool {
        let Ok(logged) = serde_json::from_slice::<LoggedEvent>(line) else { return false };
        self.began.get_or_insert(logged.time);
        self.joins += u64::from(matches!(logged.kind, EventKind::Joined { role: Role::Train, .. }));
        self.losses += u64::from(matches!(logged.kind, EventKind::Left { role: Role::Train, .. }));
        if let EventKind::Sample { .. } = logged.kind {
            self.add_sample(logged);
        } else {
            self.events.push_back(logged);
            self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
        }
        true
    }
}

impl Timeline {
    fn add_sample(&mut self, sample: LoggedEvent) {
        // A resumed run takes its last steps again.
        self.samples.truncate(self.samples.partition_point(|kept| kept.step < sample.step));
        self.samples.push(sample);
        if self.samples.len() > MAX_SAMPLES {
            // Text changes fastest early on, so the gap that a sample would leave counts against the root of the step.
            let root = |at: usize| (self.samples[at].step as f64).sqrt();
            let gap = |at: &usize| root(at + 1) - root(at - 1);
            let least_missed = (1..MAX_SAMPLES).min_by(|one, other| gap(one).total_cmp(&gap(other)));
            self.samples.remove(least_missed.unwrap_or(1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(timeline: &mut Timeline, step: u64, kind: EventKind) {
        assert!(timeline.add(&serde_json::to_vec(&LoggedEvent { time: 0.0, step, kind }).unwrap(), 0));
    }

    #[test]
    fn a_long_timeline_keeps_its_latest_events_and_samples_from_all_along() {
        let mut timeline = Timeline::default();
        for step in (1..=2000).chain(1990..=1995) {
            add(&mut timeline, step, EventKind::Left { worker: "a".into(), reason: "gone".into(), role: Role::Train });
            add(&mut timeline, step, EventKind::Sample { prompt: "a".into(), text: "b".into(), truth: "c".into() });
        }
        assert_eq!(
            (timeline.losses, timeline.events.len(), timeline.events.back().unwrap().step),
            (2006, MAX_EVENTS, 1995)
        );
        let steps: Vec<u64> = timeline.samples.iter().map(|sample| sample.step).collect();
        assert!(steps.len() <= MAX_SAMPLES && steps[0] == 1 && steps.last() == Some(&1995), "{steps:?}");
        assert!(steps.windows(2).all(|pair| (1..150).contains(&(pair[1] - pair[0]))), "{steps:?}");
    }
}
