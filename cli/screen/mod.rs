//! What the user sees: results on standard output, and progress and logs on standard error.

pub mod curve;
pub mod downloads;
pub mod log;
pub mod meter;
pub mod output;
pub mod panel;
pub mod progress;
pub mod subscriber;
pub mod units;
