//! What the user asked for, in flags, `BROOD_*` variables and a settings file.

mod commands;
mod config;
mod fleet;
mod groups;
mod layers;
#[cfg(test)]
mod reference;
mod values;

pub use commands::*;
pub use groups::*;
pub use layers::parse;
