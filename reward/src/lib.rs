//! Scores a model's answers with the user's rewards: functions for TRL or verl, in processes of their Python, or URLs.
//!
//! Read [`Pool`] and [`Job`] first. A pool lives as long as a run. A job is one round of answers: they are submitted as
//! they are finished, and scored while the device makes more.
//!
//! ```no_run
//! # use brood_reward::{Answer, Options, Pool, Reward, TrainerState};
//! # fn step(dataset: &brood_corpus::Dataset, passes: Vec<Vec<Answer>>) -> brood_reward::Result<()> {
//! let rewards = Reward::parse_all(&["rewards.py:correct", "rewards.py:brief"], &[1.0, 0.1])?;
//! let pool = Pool::start(&rewards, dataset.columns(), &Options::default())?;
//! let mut job = pool.job(TrainerState { global_step: 0, max_steps: 12, epoch: 0.0 });
//! for finished in passes {
//!     job.submit(finished)?;
//! }
//! let scores = job.collect(|| false)?;
//! # Ok(()) }
//! ```
//!
//! This crate is internal to brood: its API may change in any release.

mod call;
mod error;
mod job;
mod lane;
mod pool;
mod python;
mod reward;
mod runner;
mod url;

pub use error::{Error, Failure, Fault, Result};
pub use job::{Answer, Job, Score, Scores, TrainerState};
pub use pool::{OnError, Options, Pool};
pub use reward::{Identity, Reward};
