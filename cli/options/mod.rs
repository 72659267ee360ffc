//! What the user asked for, in flags, `BROOD_*` variables and a settings file.

mod bench_decode;
mod bench_tune;
mod commands;
mod config;
mod decoding;
mod fleet;
mod groups;
mod layers;
mod log_format;
mod optional_run;
#[cfg(test)]
mod reference;
mod serving;
mod tuning;
mod values;
mod with_reward;

pub use bench_decode::BenchDecode;
pub use bench_tune::BenchTune;
pub use commands::*;
pub use decoding::*;
pub use groups::*;
pub use layers::parse;
pub use serving::{BenchServe, Serve, ServedModel};
pub use tuning::{Export, RewardFlags, ScoringFlags, StepChoice, TuneFlags};
