//! Fine-tuning a pretrained model on a reward.

mod advice;
mod banner;
mod dry_run;
mod open;
mod request;
pub mod saved;
mod spec;

pub use dry_run::dry_run;
pub use open::open;
pub use spec::StoredRun;

/// Where `brood tune` exports its model to, in the run folder.
pub const MODEL_FOLDER: &str = "model";
