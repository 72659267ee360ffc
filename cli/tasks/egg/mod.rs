//! Pretraining EGG on text.

mod advice;
pub mod banner;
mod open;
pub mod saved;
mod spec;

pub use open::open;
pub use spec::{Inputs, StoredRun};
