//! Turns any decoder into streams of tokens and text.

mod driver;
mod grammar;
mod host;
mod logits;
mod prefix_cache;
mod reader;
mod sampling;
mod scheduler;
mod schema;
mod sequence;
mod top_logprobs;

use serde::{Deserialize, Serialize};

pub use self::driver::{Completions, Generation};
pub(crate) use self::driver::{Driver, Held};
pub use self::grammar::Grammar;
pub(crate) use self::prefix_cache::common_len;
pub use self::reader::{PromptError, Reader};
pub use self::sampling::{ExtraSampling, Sampling};
pub(crate) use self::scheduler::RolloutStart;
pub use self::scheduler::{Event, Request, Scheduler, ScoredToken, SequenceId};
pub(crate) use self::sequence::check_ids;

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// It reached [`Sampling::max_tokens`], or filled the context.
    Length,
    /// It made a stop string or a stop id, or the model ended its text.
    Stop,
}

/// One new token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its place in the model's vocabulary.
    pub id: u32,
    /// The natural logarithm of its probability, before temperature, top-k and top-p.
    pub logprob: f64,
    /// The text that is now certain. Part of a character, or what may begin a stop string, comes with a later token.
    pub text: String,
}

/// A whole generation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, without its stop string and special tokens. Bytes that are not UTF-8 become U+FFFD.
    pub text: String,
    /// The tokens that the model read first.
    pub prompt_ids: Vec<u32>,
    /// The new tokens, with those that stopped it.
    pub token_ids: Vec<u32>,
    /// The [`Token::logprob`] of each.
    pub logprobs: Vec<f64>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// For brood's own crates: where the prompt was scored, the log-probability of each of its tokens but the first.
    #[doc(hidden)]
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prompt_logprobs: Vec<Option<f64>>,
}

impl Completion {
    fn new(prompt_ids: Vec<u32>, sampling: &Sampling) -> Self {
        Self {
            text: String::new(),
            prompt_ids,
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            finish_reason: FinishReason::Length,
            prompt_logprobs: if sampling.extra.scores_prompt { vec![None] } else { Vec::new() },
        }
    }

    fn push(&mut self, token: &Token) {
        self.text += &token.text;
        self.token_ids.push(token.id);
        self.logprobs.push(token.logprob);
    }
}
