//! A run folder in memory, which checks all that is written to it.

use brood_es::Profile;
use brood_proto::wire::Votes;

use super::scenario::Rng;
use crate::machine::{Entry, History, Record, Snapshot};
use crate::run::SavedState;
use crate::summary::Summary;
use crate::toy;

#[derive(Default)]
pub(super) struct Disk {
    /// The states of the undisturbed run.
    pub truth: Vec<u64>,
    /// Whether there is no such run, as answers are random or the steps go by the clock. The journal then decides them.
    pub follows_journal: bool,
    /// Whether a corrupt worker may be the only one to confirm a step, in which case nothing is promised.
    pub may_be_misled: bool,
    pub entries: Vec<Entry>,
    pub snapshots: Vec<Snapshot>,
    pub last_metrics: u64,
    pub scored_steps: Vec<u64>,
    pub summary: Option<Summary>,
    pub rewinds: usize,
}

impl Disk {
    fn is_true(&self, entry: &Entry) -> bool {
        entry.digest == self.truth[entry.from.step as usize]
    }

    pub fn was_misled(&self) -> bool {
        let wrong = |saved: &Snapshot| {
            saved.state.as_ref().is_some_and(|it| it.digest != self.truth[saved.position.step as usize])
        };
        !self.entries.iter().all(|entry| self.is_true(entry)) || self.snapshots.iter().any(wrong)
    }

    pub fn write(&mut self, record: Record, profile: &Profile) {
        let head = self.entries.len() as u64;
        match record {
            Record::Start(_, first) if self.snapshots.is_empty() => self.snapshots.push(first),
            Record::Start(..) => {}
            Record::Metrics(metrics) => {
                assert!(metrics.step == head && head <= self.last_metrics + 1, "a gap in the metrics");
                let evaluated = self.entries[head as usize - 1].digest;
                let train = toy::term(profile, evaluated) / profile.objective.scale;
                assert_eq!(metrics.train, train, "the mean of step {head}");
                self.last_metrics = head;
                self.scored_steps.extend(metrics.valid.map(|_| head));
            }
            Record::Entry(entry) => {
                assert_eq!((entry.from.step, self.last_metrics), (head, head), "a step out of order");
                let excused = self.may_be_misled && (entry.confirmations == 1 || self.was_misled());
                assert!(self.is_true(&entry) || excused, "step {head} was journaled from wrong weights");
                if self.follows_journal {
                    let fitness = entry.fitness.clone();
                    let votes = Votes { seed: profile.step_seed(head).0, first: 0, pairs: entry.pairs, fitness };
                    let steps = entry.steps.unwrap_or(profile.steps);
                    self.truth.truncate(head as usize + 1);
                    self.truth.push(toy::apply(self.truth[head as usize], toy::votes(&votes), entry.energy, steps));
                }
                self.entries.push(entry);
            }
            Record::Rollouts(_) => {}
            Record::Snapshot { snapshot, .. } => {
                assert!(profile.has_snapshots);
                let SavedState { digest, bytes } = snapshot.state.as_ref().unwrap();
                assert_eq!((snapshot.position.step, &bytes[..]), (head, &digest.to_le_bytes()[..]), "a false snapshot");
                self.snapshots.retain(|earlier| earlier.position.step < head);
                self.snapshots.push(snapshot);
                assert!(self.may_be_misled || !self.was_misled(), "the snapshot of step {head} is wrong");
            }
            Record::Rewind(step) => {
                assert!(step > self.snapshots.last().unwrap().position.step, "a rewind past the snapshot");
                self.entries.truncate(step as usize);
                self.last_metrics = step - 1;
                self.rewinds += 1;
            }
            Record::Summary(summary) => self.summary = Some(*summary),
        }
    }

    /// What a coordinator finds after a crash that may have taken the journal's tail and the newest snapshot.
    pub fn recover(&mut self, rng: &mut Rng) -> Option<History> {
        let synced = self.snapshots.last()?.position.step as usize;
        self.entries.truncate(synced + rng.below(2 * (self.entries.len() - synced) + 1));
        self.last_metrics = self.last_metrics.min(self.entries.len() as u64);
        if self.snapshots.len() > 1 && rng.chance(0.2) {
            self.snapshots.pop();
        }
        let mut history = History::new(self.snapshots.last()?.clone());
        self.entries[history.head().step as usize..].iter().for_each(|entry| history.push(entry.clone()));
        Some(history)
    }
}
