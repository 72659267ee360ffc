//! Compares digests and answers, and decides by majority whom to believe when they differ.

use brood_es::Objective;

use super::phases::Phase;
use super::round::{Answer, Round, RoundKind};
use super::worker::{Stage, Worker};
use super::{Record, StateMachine, WorkerId};
use crate::event::Event;

/// The value that at least two share, and more than share any other.
fn majority<T: PartialEq>(claims: &[(WorkerId, T)]) -> Option<&T> {
    let mut tally: Vec<(usize, &T)> = Vec::new();
    for (_, claim) in claims {
        match tally.iter_mut().find(|(_, value)| *value == claim) {
            Some((count, _)) => *count += 1,
            None => tally.push((1, claim)),
        }
    }
    let &(most, value) = tally.iter().max_by_key(|(count, _)| *count)?;
    (most >= 2 && tally.iter().filter(|(count, _)| *count == most).count() == 1).then_some(value)
}

/// Those who did not claim `truth`.
fn dissenters<T: PartialEq>(claims: &[(WorkerId, T)], truth: Option<&T>) -> Vec<WorkerId> {
    claims.iter().filter(|(_, claim)| Some(claim) != truth).map(|&(id, _)| id).collect()
}

/// The outcome of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Agreed,
    /// Answers are missing or differ, and whatever that calls for is under way.
    Unsettled,
}

/// A shard whose answers differ.
struct Dispute {
    subject: String,
    has_majority: bool,
    /// Those who are outvoted, or without a majority all who answered.
    parties: Vec<WorkerId>,
}

fn first_dispute(round: &Round, objective: &Objective) -> Option<Dispute> {
    let shard = round.shards.iter().find(|shard| shard.is_disputed())?;
    let subject = match round.kind {
        RoundKind::Evaluate => format!("the advantages of pairs {}", shard.items),
        RoundKind::Checksum => format!("the votes of pairs {}", shard.items),
        RoundKind::Score { .. } => format!("the held-out {}", objective.name),
        RoundKind::Snapshot => "the snapshot".to_owned(),
    };
    let truth = majority(&shard.answers);
    Some(Dispute { subject, has_majority: truth.is_some(), parties: dissenters(&shard.answers, truth) })
}

impl StateMachine {
    pub(super) fn audits_all(&self) -> bool {
        self.options.audit >= 1.0 || self.step() < self.audit_all_until || self.progress.retried
    }

    /// Rollouts differ between kinds of device, and a reward may be random. Who asks for audits claims neither is so.
    pub(super) fn answers_may_differ(&self) -> bool {
        self.profile().has_rollouts && self.options.audit == 0.0
    }

    /// The workers without which no step is taken. A fleet that audits everything never trusts one alone.
    pub(super) fn quorum(&self) -> usize {
        if self.options.audit >= 1.0 && self.plan.workers() > 1 { 2 } else { 1 }
    }

    pub(super) fn audits_are_required(&self) -> bool {
        self.audits_all() && (self.quorum() > 1 || self.ready_count() > 1)
    }

    /// How many workers must get updates, however slow they are.
    pub(super) fn followers_needed(&self) -> usize {
        if self.progress.disputed { 3 } else { 1 + usize::from(self.audits_are_required()) }
    }

    /// Compares a worker's digest of state `step` with the agreed one, if there is one yet. Returns whether the rest
    /// of its report counts.
    pub(super) fn check_digest(&mut self, id: WorkerId, step: u64, digest: u64) -> bool {
        let at_head = step == self.step();
        let own = self.workers[&id].head_report.map(|head_report| head_report.digest).filter(|_| at_head);
        let agreed = self.progress.agreed.filter(|_| at_head);
        let expected = own.or(self.history.digest(step)).or(agreed.map(|agreed| agreed.digest));
        if expected.is_none_or(|expected| expected == digest) {
            return true;
        }
        let confirmations =
            self.history.entry(step).map(|entry| entry.confirmations).or(agreed.map(|agreed| agreed.confirmations));
        let doubtful = own.is_none() && confirmations == Some(1);
        if doubtful && step > self.history.base().position.step && self.phase != Phase::Halted {
            self.rewind(id, step);
        } else {
            self.blame_weights(id, step);
        }
        false
    }

    /// One worker's word against another's: takes the steps from `step` again, with every shard audited.
    fn rewind(&mut self, id: WorkerId, step: u64) {
        let name = self.worker(id).name.clone();
        self.emit(Event::Warning(format!(
            "{name} contradicts the weights of step {step}, which only one worker vouched for; \
             the run goes back there and audits every shard for a while"
        )));
        self.audit_all_until = self.audit_all_until.max(self.step() + 1);
        self.abort_group();
        self.progress.clear();
        self.history.rewind(step);
        self.record(Record::Rewind(step));
        self.workers.values_mut().for_each(|worker| worker.invalidate());
        self.replicate_to_all();
        if self.phase != Phase::Waiting {
            self.begin_head();
        }
    }

    /// Has a worker with wrong weights restore them, since a bit can flip anywhere. The second time it is dismissed.
    fn blame_weights(&mut self, id: WorkerId, step: u64) {
        let worker = self.worker(id);
        worker.times_wrong += 1;
        if worker.times_wrong > 1 {
            return self.dismiss(id, format!("its weights were wrong again at step {step}"));
        }
        let warning = format!("{} has wrong weights at step {step}, and restores them", worker.name);
        self.emit(Event::Warning(warning));
        self.reset(id);
    }

    /// With every shard answered, returns the head's digest if all reports agree. Otherwise it acts on the first
    /// difference. Wrong votes make wrong weights, and those make wrong answers, so that is the order.
    pub(super) fn audit_head(&mut self) -> Option<u64> {
        if self.has_unchecked_votes() && self.audit_votes() == Verdict::Unsettled {
            return None;
        }
        let digest = self.audit_digests()?;
        if let Some(dispute) = first_dispute(self.progress.round.as_ref()?, &self.profile().objective) {
            self.settle(dispute);
            return None;
        }
        Some(digest)
    }

    /// Whether any weights at the head came from an all-reduce that has yet to be checked.
    pub(super) fn has_unchecked_votes(&self) -> bool {
        let reduced =
            || self.workers.values().any(|worker| worker.head_report.is_some_and(|it| it.total_votes.is_some()));
        self.progress.votes.is_some() && (self.group.is_live() || reduced())
    }

    /// Checks each rank's part, and that every rank's total is the sum of the parts.
    fn audit_votes(&mut self) -> Verdict {
        let Some(votes) = self.progress.votes.as_ref().filter(|votes| votes.is_answered()) else {
            return Verdict::Unsettled;
        };
        if let Some(dispute) = first_dispute(votes, &self.profile().objective) {
            self.settle(dispute);
            return Verdict::Unsettled;
        }
        let mut total = 0u64;
        for answer in votes.answers() {
            if let Answer::VotesChecksum(part) = answer {
                total = total.wrapping_add(*part);
            }
        }
        let totals = self.workers.iter().filter_map(|(&id, worker)| Some((id, worker.head_report?.total_votes?)));
        let wrong = dissenters(&totals.collect::<Vec<_>>(), Some(&total));
        if wrong.is_empty() {
            return Verdict::Agreed;
        }
        let step = self.step();
        let count = wrong.len();
        self.emit(Event::Warning(format!("the all-reduce of step {step} gave wrong votes; {count} workers restore")));
        self.break_group("its sum was wrong".into());
        for id in wrong {
            self.reset(id);
        }
        Verdict::Unsettled
    }

    /// Returns the head's digest if all who have reported one agree, and otherwise acts on the difference.
    fn audit_digests(&mut self) -> Option<u64> {
        let claims = self.workers.iter().filter_map(|(&id, worker)| Some((id, worker.head_report?.digest)));
        let claims: Vec<(WorkerId, u64)> = claims.collect();
        let first = claims.first()?.1;
        if claims.iter().all(|&(_, digest)| digest == first) {
            return Some(first);
        }
        let may_yet_report =
            |worker: &Worker| worker.stage == Stage::Following && worker.head_report.is_none() && !worker.is_idle();
        if let Some(truth) = majority(&claims) {
            for id in dissenters(&claims, Some(truth)) {
                self.blame_weights(id, self.step());
            }
        } else if !self.workers.values().any(may_yet_report) {
            self.retry(dissenters(&claims, None), "the weights");
        }
        None
    }

    /// Dismisses those who are outvoted. Without a majority it waits for a third answer, if one can come.
    fn settle(&mut self, Dispute { subject, has_majority, parties }: Dispute) {
        let third_is_coming = parties.len() == 2 && self.ready_count() > 2;
        if has_majority {
            let reason = format!("it got {subject} wrong at step {}, as two other workers agree", self.step());
            for id in parties {
                self.dismiss(id, reason.clone());
            }
        } else if !third_is_coming {
            self.retry(parties, &subject);
        }
    }

    /// With no majority the parties restore and try once more, and then the run stops.
    fn retry(&mut self, parties: Vec<WorkerId>, subject: &str) {
        let names: Vec<&str> = parties.iter().map(|id| self.workers[id].name.as_str()).collect();
        let disagreement = format!("{} disagree on {subject} at step {}", names.join(" and "), self.step());
        if std::mem::replace(&mut self.progress.retried, true) {
            let advice = if self.profile().has_rollouts && self.options.audit > 0.0 {
                ". If the devices are of several kinds or the reward is random, run it without --audit"
            } else {
                ""
            };
            return self.fail(format!(
                "{disagreement}, also after restoring, and there is no majority; \
                 run the same command again without the faulty worker, or with one more{advice}"
            ));
        }
        self.emit(Event::Warning(format!("{disagreement}; they restore and try once more")));
        for round in self.progress.rounds_mut() {
            round.shards.iter_mut().for_each(|shard| shard.audited = true);
        }
        for id in parties {
            self.reset(id);
        }
    }
}
