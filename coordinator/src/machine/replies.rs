//! Checks what a worker reports, and counts it.

use brood_es::Sizes;
use brood_proto::escape;
use brood_proto::wire::{Done, Sample, report};

use super::member::{Errand, Pending, Witness};
use super::round::{Answer, Job, Ticket, advantages};
use super::{Machine, Seconds, WorkerId};
use crate::event::Event;

const MAX_SAMPLE_BYTES: usize = 16 << 10;
const MAX_GROUP_ID_BYTES: usize = 1 << 10;

/// What is wrong with a report.
type Malformed = &'static str;

fn seconds(nanos: u64) -> Seconds {
    nanos as f64 / 1e9
}

impl Machine {
    pub(super) fn hear(&mut self, id: WorkerId, report: report::Kind) {
        let Some(member) = self.members.get_mut(&id) else { return };
        member.heard = self.now;
        let checked = match report {
            report::Kind::Heartbeat(_) => Ok(()),
            report::Kind::Hello(_) => Err("it said hello twice"),
            report::Kind::Ready(ready) => self.enlist(id, ready),
            report::Kind::Chunk(chunk) => self.gather(id, &chunk.bytes),
            report::Kind::Done(done) => self.count(id, done),
            report::Kind::Sample(sample) => self.show(id, sample),
            report::Kind::Failed(error) => return self.remove(id, escape::excerpt(&error)),
        };
        if let Err(fault) = checked {
            self.dismiss(id, format!("it sent a malformed message: {fault}"));
        }
    }

    fn gather(&mut self, id: WorkerId, bytes: &[u8]) -> Result<(), Malformed> {
        let limit = self.plan.snapshot_limit();
        let member = self.member(id);
        if !matches!(member.queue.front(), Some(Pending { errand: Errand::Shard { job: Job::Snapshot, .. }, .. })) {
            return Err("a chunk that was not asked for");
        }
        if member.upload.len() + bytes.len() > limit {
            return Err("a snapshot larger than the model allows");
        }
        member.upload.extend_from_slice(bytes);
        Ok(())
    }

    fn show(&mut self, id: WorkerId, Sample { step, prompt, text, truth }: Sample) -> Result<(), Malformed> {
        if prompt.len() + text.len() + truth.len() > MAX_SAMPLE_BYTES {
            return Err("an oversized sample");
        }
        if std::mem::take(&mut self.member(id).sampling) {
            self.tell(Event::Sample { step, prompt, text, truth });
        }
        Ok(())
    }

    fn count(&mut self, id: WorkerId, mut done: Done) -> Result<(), Malformed> {
        let now = self.now;
        let member = self.member(id);
        let pending = member.queue.pop_front().ok_or("an answer to no order")?;
        let elapsed = now - std::mem::replace(&mut member.since, now);
        if !member.upload.is_empty() {
            done.values = std::mem::take(&mut member.upload).into();
        }
        if !pending.void {
            match &done.skipped {
                Some(reason) => self.count_skipped(id, pending, &escape::excerpt(reason))?,
                None => self.count_done(id, pending, done, elapsed)?,
            }
        }
        if self.members.contains_key(&id) {
            self.feed(id);
        }
        self.dirty |= self.progress.round.as_ref().is_none_or(|round| round.missing == 0);
        Ok(())
    }

    /// Only what involves a group may fail without the worker leaving.
    fn count_skipped(&mut self, id: WorkerId, pending: Pending, reason: &str) -> Result<(), Malformed> {
        let reason = format!("{}: {reason}", self.member(id).name);
        if pending.part.is_some() {
            // The orders behind this one name states that the worker is not in, so it skips them too.
            let member = self.member(id);
            member.void();
            member.cursor = Some(pending.step - 1);
            self.retract(id);
            self.lose_rank(id, || reason);
        } else if let Errand::NameGroup(group) | Errand::JoinGroup(group) = pending.errand {
            self.fail_to_form(group, reason);
        } else {
            return Err("it skipped an order");
        }
        Ok(())
    }

    fn count_done(&mut self, id: WorkerId, pending: Pending, done: Done, elapsed: Seconds) -> Result<(), Malformed> {
        let magnitude = self.check_values(pending.errand, &done)?;
        let member = self.member(id);
        if pending.updates {
            member.overhead.observe((elapsed - seconds(done.job_nanos)).max(seconds(done.update_nanos)));
        }
        if let Errand::Shard { job: Job::Evaluate, items, .. } = pending.errand {
            member.pair_time.observe(seconds(done.job_nanos) / items.next_multiple_of(member.granule as usize) as f64);
            member.pairs += items as u64;
            member.rescued = false;
        }
        if !self.check_digest(id, pending.step, done.digest) {
            return Ok(());
        }
        if pending.step == self.step() {
            self.witness(id, pending, &done);
        }
        if let Some(ticket) = pending.part {
            self.accept(ticket, id, Answer { sum: done.own_votes, ..Answer::default() });
        }
        match pending.errand {
            Errand::Nothing | Errand::Restore => {}
            Errand::NameGroup(group) => self.invite_ranks(group, done.values),
            Errand::JoinGroup(group) => self.count_rank(group),
            Errand::Shard { ticket, .. } => {
                let Done { values, sum, weights_hash, .. } = done;
                self.accept(ticket, id, Answer { values, sum, weights_hash, magnitude })
            }
        }
        Ok(())
    }

    /// Returns the answer's [`Answer::magnitude`], which the same pass over advantages gives.
    fn check_values(&self, errand: Errand, done: &Done) -> Result<u64, Malformed> {
        let mut magnitude = 0;
        let (fits, fault) = match errand {
            Errand::Shard { job: Job::Evaluate, items, .. } => {
                let limit = self.plan.loss_limit();
                let sizes = Sizes::of(advantages(&done.values));
                let in_range = sizes.largest <= limit && done.sum <= 2 * items as u64 * u64::from(limit);
                magnitude = sizes.total;
                (done.values.len() == 4 * items && in_range, "advantages of the wrong number, or out of range")
            }
            Errand::Shard { job: Job::Snapshot, .. } => {
                let hash = done.weights_hash.len() == 64 && done.weights_hash.bytes().all(|c| c.is_ascii_hexdigit());
                (hash && (1..done.values.len() as u64).contains(&done.sum), "an incomplete snapshot")
            }
            Errand::NameGroup(_) => (done.values.len() <= MAX_GROUP_ID_BYTES, "an oversized group id"),
            _ => (done.values.is_empty(), "values that were not asked for"),
        };
        if fits { Ok(magnitude) } else { Err(fault) }
    }

    fn witness(&mut self, id: WorkerId, pending: Pending, done: &Done) {
        let first = Witness { digest: done.digest, moved: (done.moved_up, done.moved_down), ..Witness::default() };
        let witness = self.member(id).witness.get_or_insert(first);
        witness.update += seconds(done.update_nanos);
        if pending.part.is_some() {
            witness.total_votes = Some(done.total_votes);
        }
        if let Errand::Shard { job: Job::Evaluate, items, .. } = pending.errand {
            witness.forward += seconds(done.job_nanos);
            witness.pairs += items;
        }
    }

    fn accept(&mut self, ticket: Ticket, id: WorkerId, answer: Answer) {
        if let Some(round) = self.progress.rounds_mut().find(|round| round.number == ticket.round) {
            round.accept(ticket.shard, id, answer);
        }
    }
}
