//! The task of fine-tuning a pretrained model on a reward.
//!
//! A coordinator opens no model, so a new run comes in two parts. Its workers first get only a [`Setup`], open the
//! model, and report their [`Facts`]. From those the coordinator settles the [`Settings`], which the same tasks adopt.

mod backend;
mod draws;
mod prompts;
mod rewards;
mod rollouts;
mod settings;
mod shown;
mod task;
mod trial;

use brood_es::{Applied, Fitness};
use brood_models::tune::Tuner;
use brood_proto::Error;

pub use self::backend::{Downloads, ExportTarget, Node, TuneBackend};
pub use self::prompts::{Prompts, TokenizedPrompt};
pub use self::rewards::{LoadedRewards, Rewards};
pub use self::rollouts::{OnPass, Pass, Scored, score_prompts};
pub use self::settings::{Generation, RewardPolicy, Settings, Setup, TASK};
pub use self::trial::Facts;
use super::{Position, TaskError};

/// Without data of their own, at most one in this many prompts is held out.
const HELD_OUT_SHARE: usize = 10;

/// The most of so many `prompts` that may be held out of training.
pub fn max_held_out(prompts: usize) -> usize {
    (prompts / HELD_OUT_SHARE).max(1)
}

/// Applies one step's fitness. This alone moves the weights, in a run and in any replay of its journal.
pub fn apply_step(
    tuner: &mut Tuner,
    settings: &Settings,
    at: Position,
    fitness: &Fitness,
) -> brood_models::Result<Applied> {
    let progress = at.step as f64 / at.steps.max(1) as f64;
    tuner.apply(&settings.recipe.update(progress, settings.step_seed(at.step), fitness))
}

impl From<brood_models::Error> for TaskError {
    fn from(error: brood_models::Error) -> Self {
        let kind = if matches!(error, brood_models::Error::Input(_)) { Error::Usage } else { Error::Failure };
        Self::Worker(kind(error.to_string()))
    }
}
