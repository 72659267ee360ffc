//! Checks what a worker reports, and takes it into account.

use brood_es::{JsonObject, Total};
use brood_proto::escape;
use brood_proto::wire::{
    Bytes, Done, EvaluateResult, MAX_SHOWN_BYTES, MAX_SHOWN_PAIRS, RolloutStats, Sample, ScoreResult, SnapshotResult,
    done, report,
};

use super::round::{Answer, Rollouts, RoundKind, ShardId, Unaudited};
use super::worker::{HeadReport, Job, PendingOrder};
use super::{Seconds, StateMachine, WorkerId};
use crate::event::Event;
use crate::metrics::total_of;

const MAX_SAMPLE_BYTES: usize = 16 << 10;
const MAX_GROUP_ID_BYTES: usize = 1 << 10;

/// What is wrong with a report.
pub(super) type Malformed = &'static str;

const WRONG_KIND: Malformed = "a result of another kind than was asked for";

/// The checked result of an order's job.
enum JobResult {
    None,
    Shard(ShardId, Answer),
    GroupCreated { number: u64, id: Bytes },
    GroupJoined { number: u64 },
}

fn seconds(nanos: u64) -> Seconds {
    nanos as f64 / 1e9
}

impl StateMachine {
    pub(super) fn on_report(&mut self, id: WorkerId, report: report::Kind) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.last_heard = self.now;
        let checked = match report {
            report::Kind::Heartbeat(_) => Ok(()),
            report::Kind::Hello(_) => Err("it said hello twice"),
            report::Kind::Ready(ready) => self.on_ready(id, ready),
            report::Kind::Chunk(chunk) => self.on_chunk(id, &chunk.bytes),
            report::Kind::Done(done) => self.on_done(id, done),
            report::Kind::Sample(sample) => self.on_sample(id, sample),
            report::Kind::Failed(error) => return self.remove(id, escape::excerpt(&error)),
            report::Kind::BadInput(reason) => return self.on_bad_input(id, &reason),
            report::Kind::Progress(progress) => self.on_progress(id, progress),
        };
        if let Err(fault) = checked {
            self.dismiss(id, format!("it sent a malformed message: {fault}"));
        }
    }

    fn on_chunk(&mut self, id: WorkerId, bytes: &[u8]) -> Result<(), Malformed> {
        let has_snapshots = self.profile().has_snapshots;
        let limit = self.profile().costs.state_bytes;
        let worker = self.worker(id);
        let job = worker.queue.front().map(|order| order.job);
        if !has_snapshots || !matches!(job, Some(Job::Shard { kind: RoundKind::Snapshot, .. })) {
            return Err("a chunk that was not asked for");
        }
        if worker.upload.len() + bytes.len() > limit {
            return Err("a snapshot larger than the model allows");
        }
        worker.upload.extend_from_slice(bytes);
        Ok(())
    }

    fn on_sample(&mut self, id: WorkerId, Sample { step, prompt, text, truth }: Sample) -> Result<(), Malformed> {
        if prompt.len() + text.len() + truth.len() > MAX_SAMPLE_BYTES {
            return Err("an oversized sample");
        }
        if std::mem::take(&mut self.worker(id).sampling) {
            self.emit(Event::Sample { step, prompt, text, truth });
        }
        Ok(())
    }

    fn on_done(&mut self, id: WorkerId, mut done: Done) -> Result<(), Malformed> {
        let now = self.now;
        let worker = self.worker(id);
        let order = worker.queue.pop_front().ok_or("an answer to no order")?;
        let elapsed = now - std::mem::replace(&mut worker.busy_since, now);
        let upload = Bytes::from(std::mem::take(&mut worker.upload));
        match done.result.take() {
            _ if order.stale => {}
            Some(done::Result::Skipped(reason)) => self.on_skipped(id, order, &escape::excerpt(&reason))?,
            Some(done::Result::Cancelled(_)) if order.cancelled => {
                self.learn_from_cancelled(id, order, seconds(done.job_nanos));
                if self.check_digest(id, order.step, done.digest) {
                    self.on_result(id, PendingOrder { job: Job::UpdateOnly, ..order }, &done, JobResult::None);
                }
            }
            result => {
                let result = self.check_result(order.job, result, upload)?;
                self.update_estimates(id, order, &done, elapsed);
                if self.check_digest(id, order.step, done.digest) {
                    self.on_result(id, order, &done, result);
                }
            }
        }
        if self.workers.contains_key(&id) {
            self.replicate(id);
        }
        self.dirty |= self.progress.round.as_ref().is_none_or(|round| round.missing == 0);
        Ok(())
    }

    /// Only what involves a group may fail without the worker leaving.
    fn on_skipped(&mut self, id: WorkerId, order: PendingOrder, reason: &str) -> Result<(), Malformed> {
        let reason = format!("{}: {reason}", self.worker(id).name);
        if order.vote_shard.is_some() {
            // The orders behind this one name states that the worker is not in, so it skips them too.
            let worker = self.worker(id);
            worker.invalidate();
            worker.cursor = Some(order.step - 1);
            self.revoke(id);
            self.lose_rank(id, || reason);
        } else if let Job::CreateGroup(group) | Job::JoinGroup(group) = order.job {
            self.fail_to_form(group, reason);
        } else {
            return Err("it skipped an order");
        }
        Ok(())
    }

    /// `upload` is the chunks that came before the result.
    fn check_result(&self, job: Job, result: Option<done::Result>, upload: Bytes) -> Result<JobResult, Malformed> {
        match (job, result) {
            (Job::UpdateOnly | Job::Restore, None) => Ok(JobResult::None),
            (Job::JoinGroup(number), None) => Ok(JobResult::GroupJoined { number }),
            (Job::CreateGroup(number), Some(done::Result::GroupId(id))) => {
                if id.len() > MAX_GROUP_ID_BYTES {
                    return Err("an oversized group id");
                }
                Ok(JobResult::GroupCreated { number, id })
            }
            (Job::Shard { shard_id, kind, items }, Some(result)) => {
                let answer = match (kind, result) {
                    (RoundKind::Evaluate, done::Result::Evaluation(result)) => self.check_evaluation(result, items)?,
                    (RoundKind::Score { .. }, done::Result::Score(result)) => self.check_score(result, items)?,
                    (RoundKind::Snapshot, done::Result::Snapshot(result)) => self.check_snapshot(result, upload)?,
                    (RoundKind::Checksum, done::Result::VotesChecksum(checksum)) => Answer::VotesChecksum(checksum),
                    _ => return Err(WRONG_KIND),
                };
                Ok(JobResult::Shard(shard_id, answer))
            }
            _ => Err(WRONG_KIND),
        }
    }

    fn check_evaluation(&self, result: EvaluateResult, pairs: usize) -> Result<Answer, Malformed> {
        let EvaluateResult { advantages, objective_sum, stats, shown } = result;
        let profile = self.profile();
        let advantages = profile.advantages.check(advantages, pairs);
        let advantages = advantages.ok_or("advantages of the wrong number, or out of range")?;
        let total = total_of(profile, objective_sum, pairs as u32, stats.as_ref());
        let rollouts = self.check_rollouts(stats, 2 * pairs, &shown, None)?;
        if !profile.objective.is_possible(total) {
            return Err("an objective out of range");
        }
        Ok(Answer::Evaluation { advantages, objective_sum, rollouts })
    }

    fn check_score(&self, result: ScoreResult, items: usize) -> Result<Answer, Malformed> {
        let total = Total { sum: result.objective_sum, count: result.terms };
        if !self.profile().objective.is_possible(total) {
            return Err("a held-out score out of range");
        }
        Ok(Answer::Score { total, rollouts: self.check_rollouts(result.stats, items, &[], result.kl_from_base)? })
    }

    fn check_rollouts(
        &self,
        stats: Option<RolloutStats>,
        count: usize,
        shown: &[String],
        kl_from_base: Option<f64>,
    ) -> Result<Unaudited<Option<Box<Rollouts>>>, Malformed> {
        if !self.profile().has_rollouts {
            return Ok(Unaudited(None));
        }
        let stats = stats.filter(|stats| stats.is_possible(count as u64)).ok_or("counts of rollouts out of range")?;
        if shown.len() > 2 * MAX_SHOWN_PAIRS as usize || shown.iter().any(|it| it.len() > MAX_SHOWN_BYTES) {
            return Err("too much of its rollouts");
        }
        let mut lines = Vec::new();
        // A user's record may be nested too deeply to read, which is not the worker's fault.
        for mut keys in shown.iter().filter_map(|json| serde_json::from_str::<JsonObject>(json).ok()) {
            keys.shift_insert(0, "step".into(), (self.step() + 1).into());
            lines.push(keys);
        }
        Ok(Unaudited(Some(Box::new(Rollouts { stats, shown: lines, kl_from_base }))))
    }

    fn check_snapshot(&self, result: SnapshotResult, mut upload: Bytes) -> Result<Answer, Malformed> {
        let SnapshotResult { state_bytes, weights_hash } = result;
        let has_hash = weights_hash.len() == 64 && weights_hash.bytes().all(|digit| digit.is_ascii_hexdigit());
        let has_parts = if self.profile().has_snapshots {
            (1..upload.len() as u64).contains(&state_bytes)
        } else {
            state_bytes == 0
        };
        if !has_hash || !has_parts {
            return Err("an incomplete snapshot");
        }
        let state = upload.split_to(state_bytes as usize);
        Ok(Answer::Snapshot { state, model: upload, weights_hash })
    }

    /// Learns the worker's speed from an order that took `elapsed` by the coordinator's clock.
    fn update_estimates(&mut self, id: WorkerId, order: PendingOrder, done: &Done, elapsed: Seconds) {
        let worker = self.worker(id);
        if order.updates {
            worker.overhead.observe((elapsed - seconds(done.job_nanos)).max(seconds(done.update_nanos)));
        }
        if let Job::Shard { kind: RoundKind::Evaluate, items, .. } = order.job {
            worker.pair_time.observe(seconds(done.job_nanos) / worker.cost_in_pairs(items));
            worker.pairs += items as u64;
            worker.had_pause = false;
        }
    }

    fn on_result(&mut self, id: WorkerId, order: PendingOrder, done: &Done, result: JobResult) {
        if order.step == self.step() {
            self.add_to_head_report(id, order, done);
        }
        if let Some(shard_id) = order.vote_shard {
            self.accept(shard_id, id, Answer::VotesChecksum(done.own_votes));
        }
        match result {
            JobResult::None => {}
            JobResult::Shard(shard_id, answer) => self.accept(shard_id, id, answer),
            JobResult::GroupCreated { number, id } => self.invite_ranks(number, id),
            JobResult::GroupJoined { number } => self.on_rank_joined(number),
        }
    }

    fn add_to_head_report(&mut self, id: WorkerId, order: PendingOrder, done: &Done) {
        let &Done { digest, moved_up, moved_down, .. } = done;
        let first = HeadReport { digest, moved_up, moved_down, ..HeadReport::default() };
        let report = self.worker(id).head_report.get_or_insert(first);
        report.update += seconds(done.update_nanos);
        if order.vote_shard.is_some() {
            report.total_votes = Some(done.total_votes);
        }
        if let Job::Shard { kind: RoundKind::Evaluate, items, .. } = order.job {
            report.forward += seconds(done.job_nanos);
            report.pairs += items;
        }
    }

    /// An answer for a round that is over is dropped.
    fn accept(&mut self, shard_id: ShardId, id: WorkerId, answer: Answer) {
        if let Some(round) = self.progress.rounds_mut().find(|round| round.number == shard_id.round) {
            round.accept(shard_id.shard, id, answer);
        }
    }
}
