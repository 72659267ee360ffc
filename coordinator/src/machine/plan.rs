//! What the machine knows of its run.

use std::num::NonZeroU64;

use brood_egg::Settings;
use brood_egg::loss::SCORE_WINDOW;
use brood_proto::wire;

use super::Seconds;
use super::member::Member;
use super::round::Job;
use crate::event::Summary;

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// What workers are told.
    pub run: wire::Run,
    pub settings: Settings,
    pub corpus_hash: String,
    pub held_out_bytes: u64,
    /// The workers that the user asked for.
    pub workers: usize,
    /// Whether the run has started before, and so need not wait for all of them.
    pub resumed: bool,
    pub eval_every: Option<NonZeroU64>,
    pub keep_every: Option<NonZeroU64>,
    /// If set, the run only measures the fleet's speed, for this long, and records nothing.
    pub trial: Option<Seconds>,
    pub finished: Option<Summary>,
}

impl Plan {
    /// More than a state and its exported model take.
    pub(super) fn snapshot_limit(&self) -> usize {
        8 * self.settings.shape.parameters() + (1 << 20)
    }

    /// A guess at the time that a snapshot takes to or from a worker.
    pub(super) fn transfer_time(&self) -> Seconds {
        self.snapshot_limit() as f64 / 1e8
    }

    /// No member's loss, and so no advantage, is larger: a byte costs under 2¹⁷.
    pub(super) fn loss_limit(&self) -> u32 {
        self.settings.seq_len << 17
    }

    /// A guess at the time that a worker takes for a job over `items`.
    pub(super) fn job_time(&self, job: Job, items: usize, member: &Member) -> Seconds {
        let (pair_time, rounded) = (member.pair_time.0, items.next_multiple_of(member.granule as usize));
        let token_time = pair_time / f64::from(2 * self.settings.seq_len);
        match job {
            Job::Evaluate => rounded as f64 * pair_time,
            Job::Score { .. } => (2 * rounded * SCORE_WINDOW) as f64 * token_time,
            // A pair's votes take as many products as a token.
            Job::Checksum => items as f64 * token_time,
            Job::Snapshot => self.transfer_time(),
        }
    }

    /// The bytes predicted when every `stride`th window of the held-out text is scored.
    pub(super) fn scored_bytes(&self, stride: u32) -> u64 {
        let (window, stride) = (SCORE_WINDOW as u64, u64::from(stride));
        let (whole, rest) = (self.held_out_bytes / (window * stride), self.held_out_bytes % (window * stride));
        (whole * window + rest.min(window)).saturating_sub(1)
    }

    pub(super) fn scored_windows(&self, stride: u32) -> u32 {
        self.scored_bytes(stride).div_ceil(SCORE_WINDOW as u64) as u32
    }
}
