//! Checks requests for a model, on any thread, while the model itself is busy.

use std::sync::Arc;

use super::Sampling;
use super::sequence::{check_prompt, check_sampling};
use crate::engine::Limits;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::{Prompt, Vocabulary};

/// A model's tokenizer and limits, without its weights.
#[derive(Clone)]
pub struct Reader {
    vocabulary: Arc<Vocabulary>,
    limits: Limits,
}

impl Reader {
    /// That of `model`.
    pub fn of(model: &Model) -> Self {
        Self::new(model.vocabulary.clone(), model.decoder.limits())
    }

    pub(crate) fn new(vocabulary: Arc<Vocabulary>, limits: Limits) -> Self {
        Self { vocabulary, limits }
    }

    /// The sequences that the model reads at once.
    pub fn slots(&self) -> usize {
        self.limits.slots
    }

    /// Its ids are below this.
    pub fn vocabulary_size(&self) -> usize {
        self.limits.vocabulary
    }

    /// Whether its tokens spell text.
    pub fn has_text(&self) -> bool {
        self.vocabulary.require_text().is_ok()
    }

    /// Whether it has a chat template.
    pub fn has_chat(&self) -> bool {
        self.vocabulary.has_chat()
    }

    /// The ids of a prompt that the model can read.
    pub fn prompt_ids(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let ids = self.vocabulary.encode(prompt)?;
        check_prompt(&ids, self.limits).map(|()| ids)
    }

    /// The same for a rollout, whose context no option can stretch.
    pub fn rollout_ids(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let context = self.limits.context;
        let too_long = |len: String| {
            Error::Input(format!(
                "the prompt has {len} tokens, and the model's context holds {context} with its answer; shorten it"
            ))
        };
        let ids = self.vocabulary.encode_within(prompt, context)?.ok_or_else(|| too_long(format!("over {context}")))?;
        if ids.len() >= context {
            return Err(too_long(ids.len().to_string()));
        }
        check_prompt(&ids, self.limits).map(|()| ids)
    }

    /// Refuses what the model could not follow.
    pub fn check(&self, sampling: &Sampling) -> Result<()> {
        check_sampling(sampling, self.limits, &self.vocabulary)
    }
}
