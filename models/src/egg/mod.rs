//! The EGG family: its files, its score on a text, and its decoder.

mod decoder;
mod draw;
mod file;
mod open;
mod score;

pub(crate) use decoder::EggDecoder;
pub use file::{Damage, from_bytes, to_bytes, weights_hash};
pub use open::{MODEL_FILE, open};
pub use score::{Score, score};
