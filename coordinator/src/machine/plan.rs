//! What the machine knows of its run.

use std::sync::Arc;

use brood_proto::wire;

use super::Seconds;
use super::round::RoundKind;
use super::worker::Worker;
use crate::run::{RunOptions, RunSpec};
use crate::summary::Summary;

/// A cautious guess at how fast a state is copied, in bytes a second.
const TRANSFER_SPEED: f64 = 1e8;

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub spec: Arc<RunSpec>,
    /// The spec as workers are told it.
    pub run: wire::Run,
    pub options: RunOptions,
    /// Whether the run has started before, and so need not wait for all of its workers.
    pub resumed: bool,
    /// If set, the run only measures the fleet's speed, for this long, and records nothing. At 0 it takes no step.
    pub calibration: Option<Seconds>,
    pub finished: Option<Summary>,
}

impl Plan {
    /// Of a new run.
    pub fn new(spec: RunSpec, options: RunOptions) -> Self {
        Self { run: spec.to_wire(), spec: spec.into(), options, resumed: false, calibration: None, finished: None }
    }

    /// The workers that the user asked for.
    pub fn workers(&self) -> usize {
        self.options.workers as usize
    }

    /// A guess at the time that a worker takes to restore or to save its state.
    pub(super) fn transfer_time(&self) -> Seconds {
        self.spec.profile.costs.state_bytes as f64 / TRANSFER_SPEED
    }

    /// A guess at the time that a worker takes for a shard of so many `items`.
    pub(super) fn job_time(&self, kind: RoundKind, items: usize, worker: &Worker) -> Seconds {
        let profile = &self.spec.profile;
        let token_time = worker.pair_time.0 / profile.costs.tokens_per_pair as f64;
        match kind {
            RoundKind::Evaluate => worker.cost_in_pairs(items) * worker.pair_time.0,
            // A granule counts pairs, and a device may give an item the room of a whole pair.
            RoundKind::Score { .. } => {
                2.0 * worker.cost_in_pairs(items) * profile.held_out.tokens_per_item as f64 * token_time
            }
            RoundKind::Checksum => (items as u64 * profile.costs.tokens_per_vote) as f64 * token_time,
            RoundKind::Snapshot => self.transfer_time(),
        }
    }
}
