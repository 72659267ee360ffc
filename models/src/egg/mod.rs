//! The EGG family: its files, its score on a text, and its decoder.

mod decoder;
mod file;
mod open;
mod score;

pub use decoder::generate;
pub use file::{Damage, from_bytes, to_bytes, weights_hash};
pub use open::{MODEL_FILE, open};
pub use score::{Score, score};
