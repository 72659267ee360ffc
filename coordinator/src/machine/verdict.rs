//! Decides whom to believe when digests or answers differ.

use super::member::Stage;
use super::round::{Job, Round};
use super::steps::Phase;
use super::{Machine, Record, WorkerId};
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

/// A shard whose answers differ.
struct Dispute {
    subject: String,
    has_majority: bool,
    /// Those who are outvoted, or without a majority all who answered.
    parties: Vec<WorkerId>,
}

fn first_dispute(round: &Round) -> Option<Dispute> {
    let shard = round.shards.iter().find(|shard| shard.is_disputed())?;
    let subject = match round.job {
        Job::Evaluate => format!("the advantages of pairs {}", shard.items),
        Job::Checksum => format!("the votes of pairs {}", shard.items),
        Job::Score { .. } => "the held-out loss".to_owned(),
        Job::Snapshot => "the snapshot".to_owned(),
    };
    let truth = majority(&shard.answers);
    Some(Dispute { subject, has_majority: truth.is_some(), parties: dissenters(&shard.answers, truth) })
}

impl Machine {
    pub(super) fn audits_all(&self) -> bool {
        self.options.audit >= 1.0 || self.step() < self.suspect_until || self.progress.retried
    }

    /// The workers without which no step is taken. A fleet that audits everything never trusts one alone.
    pub(super) fn quorum(&self) -> usize {
        if self.options.audit >= 1.0 && self.plan.workers > 1 { 2 } else { 1 }
    }

    pub(super) fn insists_on_audits(&self) -> bool {
        self.audits_all() && (self.quorum() > 1 || self.ready_count() > 1)
    }

    /// How many workers must get updates, however slow they are.
    pub(super) fn followers_needed(&self) -> usize {
        if self.progress.disputed { 3 } else { 1 + usize::from(self.insists_on_audits()) }
    }

    /// Compares a worker's digest of state `step` with the agreed one, if there is one yet. Returns whether the rest
    /// of its report counts.
    pub(super) fn check_digest(&mut self, id: WorkerId, step: u64, digest: u64) -> bool {
        let at_head = step == self.step();
        let own = self.members[&id].witness.map(|witness| witness.digest).filter(|_| at_head);
        let agreed = self.progress.agreed.filter(|_| at_head);
        let expected = own.or(self.history.digest(step)).or(agreed.map(|agreed| agreed.digest));
        if expected.is_none_or(|expected| expected == digest) {
            return true;
        }
        let witnesses = self.history.entry(step).map(|entry| entry.witnesses).or(agreed.map(|agreed| agreed.witnesses));
        let doubtful = own.is_none() && witnesses == Some(1);
        if doubtful && step > self.history.base().mark.step && self.phase != Phase::Halted {
            self.rewind(id, step);
        } else {
            self.blame_weights(id, step);
        }
        false
    }

    /// One worker's word against another's: takes the steps from `step` again, with every shard audited.
    fn rewind(&mut self, id: WorkerId, step: u64) {
        let name = self.member(id).name.clone();
        self.tell(Event::Warning(format!(
            "{name} contradicts the weights of step {step}, which only one worker vouched for; \
             the run goes back there and audits every shard for a while"
        )));
        self.suspect_until = self.suspect_until.max(self.step() + 1);
        self.disband();
        self.progress.clear();
        self.history.rewind(step);
        self.record(Record::Rewind(step));
        self.members.values_mut().for_each(|member| member.void());
        self.feed_all();
        if self.phase != Phase::Waiting {
            self.begin_head();
        }
    }

    /// A flipped bit is forgiven once.
    fn blame_weights(&mut self, id: WorkerId, step: u64) {
        let member = self.member(id);
        member.times_wrong += 1;
        if member.times_wrong > 1 {
            return self.dismiss(id, format!("its weights were wrong again at step {step}"));
        }
        let warning = format!("{} has wrong weights at step {step}, and restores them", member.name);
        self.tell(Event::Warning(warning));
        self.reset(id);
    }

    /// With every shard answered, returns the head's digest if all reports agree. Otherwise it acts on the first
    /// difference. Wrong votes make wrong weights, and those make wrong answers, so that is the order.
    pub(super) fn verdict(&mut self) -> Option<u64> {
        if self.votes_matter() {
            self.judge_votes()?;
        }
        let digest = self.judge_digests()?;
        let dispute = first_dispute(self.progress.round.as_ref()?);
        self.settle(dispute).map(|()| digest)
    }

    /// Whether any weights at the head came from an all-reduce that has yet to be checked.
    pub(super) fn votes_matter(&self) -> bool {
        let reduced = || self.members.values().any(|member| member.witness.is_some_and(|it| it.total_votes.is_some()));
        self.progress.votes.is_some() && (self.groups.is_live() || reduced())
    }

    fn judge_votes(&mut self) -> Option<()> {
        let votes = self.progress.votes.as_ref().filter(|votes| votes.is_answered())?;
        let (dispute, total) = (first_dispute(votes), votes.sum());
        self.settle(dispute)?;
        let totals = self.members.iter().filter_map(|(&id, member)| Some((id, member.witness?.total_votes?)));
        let wrong = dissenters(&totals.collect::<Vec<_>>(), Some(&total));
        if wrong.is_empty() {
            return Some(());
        }
        let (step, count) = (self.step(), wrong.len());
        self.tell(Event::Warning(format!("the all-reduce of step {step} gave wrong votes; {count} workers restore")));
        self.break_group("its sum was wrong".into());
        wrong.into_iter().for_each(|id| self.reset(id));
        None
    }

    fn judge_digests(&mut self) -> Option<u64> {
        let claims = self.members.iter().filter_map(|(&id, member)| Some((id, member.witness?.digest)));
        let claims: Vec<(WorkerId, u64)> = claims.collect();
        let first = claims.first()?.1;
        if claims.iter().all(|&(_, digest)| digest == first) {
            return Some(first);
        }
        let may_yet_speak =
            |member: &super::Member| member.stage == Stage::Following && member.witness.is_none() && !member.is_idle();
        match majority(&claims) {
            Some(truth) => {
                dissenters(&claims, Some(truth)).into_iter().for_each(|id| self.blame_weights(id, self.step()))
            }
            None if self.members.values().any(may_yet_speak) => {}
            None => self.retry(dissenters(&claims, None), "the weights"),
        }
        None
    }

    /// Acts on a dispute, or returns `Some` if there is none.
    fn settle(&mut self, dispute: Option<Dispute>) -> Option<()> {
        let Some(Dispute { subject, has_majority, parties }) = dispute else { return Some(()) };
        let third_is_coming = parties.len() == 2 && self.ready_count() > 2;
        if has_majority {
            let reason = format!("it got {subject} wrong at step {}, as two other workers agree", self.step());
            parties.into_iter().for_each(|id| self.dismiss(id, reason.clone()));
        } else if !third_is_coming {
            self.retry(parties, &subject);
        }
        None
    }

    /// With no majority the parties restore and try once more, and then the run stops.
    fn retry(&mut self, parties: Vec<WorkerId>, subject: &str) {
        let names: Vec<&str> = parties.iter().map(|id| self.members[id].name.as_str()).collect();
        let quarrel = format!("{} disagree on {subject} at step {}", names.join(" and "), self.step());
        if std::mem::replace(&mut self.progress.retried, true) {
            return self.fail(format!(
                "{quarrel}, also after restoring, and there is no majority; \
                 run the same command again without the faulty worker, or with one more"
            ));
        }
        self.tell(Event::Warning(format!("{quarrel}; they restore and try once more")));
        for round in self.progress.rounds_mut() {
            round.shards.iter_mut().for_each(|shard| shard.audited = true);
        }
        parties.into_iter().for_each(|id| self.reset(id));
    }
}
