//! Loads EGG, Llama, Mistral, Qwen, Gemma and OpenELM models, and generates text with them.
//!
//! ```no_run
//! use brood_models::{Feed, Message, Model, Prompt, Sampling};
//!
//! let mut model = Model::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let mut sampling = Sampling::default();
//! sampling.temperature = 0.8;
//! for token in model.generate(&Prompt::Chat(vec![Message::new("user", "Hello")]), &sampling)? {
//!     print!("{}", token?.text);
//! }
//!
//! // Or choose the tokens yourself, for several sequences at once.
//! let ids = model.encode(&Prompt::Text("It was".into()))?;
//! let logits = model.step(&[Feed::with_logits(0, &ids), Feed::without_logits(1, &ids[..1])])?;
//! assert_eq!(logits[0].len(), model.vocabulary_size());
//! # Ok::<(), brood_models::Error>(())
//! ```

mod bench;
mod egg;
#[doc(hidden)]
pub mod engine;
mod error;
mod evaluate;
mod files;
mod generate;
mod hub;
mod model;
mod open;
mod options;
mod other_formats;
mod python_json;
mod text;
#[doc(hidden)]
pub mod tune;

pub use error::{Error, Result};
pub use generate::{Completion, Completions, FinishReason, Generation, Sampling, Token};
pub use model::{Feed, Model};
pub use options::Options;
pub use text::{Message, Prompt};

/// For brood's own crates. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::bench::{Timing, Workload, time_round};
    pub use crate::egg::{Damage, MODEL_FILE, Score, from_bytes, open, score, to_bytes, weights_hash};
    pub use crate::evaluate::{Evaluation, evaluate};
    pub use crate::generate::{
        Event, ExtraSampling, Grammar, PromptError, Reader, Request, Scheduler, ScoredToken, SequenceId,
    };
    pub use crate::hub::Download;
    pub use crate::model::{device_name, generate, into_parts, is_on_gpu, prompt_ids};
    pub use crate::open::{from_egg, is_pretrained, load, load_for_bench};
    pub use crate::options::check_for_egg;
    pub use crate::text::{ChatEnd, ChatOptions, JsonObject, Vocabulary};
}
