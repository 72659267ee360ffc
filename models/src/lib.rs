//! Loads brood's models and generates text with them.
//!
//! ```no_run
//! use brood_models::{Model, Prompt, Sampling};
//!
//! let model = Model::open("runs/first")?;
//! let mut sampling = Sampling::default();
//! sampling.temperature = 0.8;
//! for token in model.generate(&Prompt::Text("It was".into()), &sampling)? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), brood_models::Error>(())
//! ```

mod egg;
#[doc(hidden)]
pub mod engine;
mod error;
mod generate;
mod model;

pub use error::{Error, Result};
pub use generate::{Completion, FinishReason, Generation, Prompt, Sampling, Token};
pub use model::Model;

/// For brood's own crates. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::egg::{Damage, MODEL_FILE, Score, from_bytes, generate, open, score, to_bytes, weights_hash};
}
