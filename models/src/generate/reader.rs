//! Checks requests for a model, on any thread, while the model itself is busy.

use std::sync::{Arc, OnceLock};

use super::grammar::GrammarCompiler;
use super::sequence::{check_ids, check_prompt, check_sampling, max_prompt_len, too_long};
use super::{Grammar, Sampling};
use crate::engine::Limits;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::{Prompt, Vocabulary};

/// A model's tokenizer and limits, without its weights.
#[derive(Clone)]
pub struct Reader {
    vocabulary: Arc<Vocabulary>,
    limits: Limits,
    /// Made for the first JSON schema.
    compiler: Arc<OnceLock<Result<GrammarCompiler>>>,
}

/// Why a model cannot read a prompt.
#[derive(Debug)]
pub enum PromptError {
    /// It does not fit the context or the KV pool.
    TooLong(Error),
    /// Anything else.
    Invalid(Error),
}

impl From<PromptError> for Error {
    fn from((PromptError::TooLong(error) | PromptError::Invalid(error)): PromptError) -> Self {
        error
    }
}

impl Reader {
    /// That of `model`.
    pub fn of(model: &Model) -> Self {
        Self::new(model.vocabulary.clone(), model.decoder.limits())
    }

    pub(crate) fn new(vocabulary: Arc<Vocabulary>, limits: Limits) -> Self {
        Self { vocabulary, limits, compiler: Arc::default() }
    }

    /// The sequences that the model reads at once.
    pub fn slots(&self) -> usize {
        self.limits.slots
    }

    /// Its ids are below this.
    pub fn vocabulary_size(&self) -> usize {
        self.limits.vocabulary
    }

    /// Its tokens.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// The most tokens in a prompt, if there is a limit.
    pub fn max_prompt_len(&self) -> Option<usize> {
        Some(max_prompt_len(self.limits)).filter(|&tokens| tokens < usize::MAX)
    }

    /// Whether its tokens stand for text.
    pub fn has_text(&self) -> bool {
        self.vocabulary.require_text().is_ok()
    }

    /// Whether it has a chat template.
    pub fn has_chat(&self) -> bool {
        self.vocabulary.has_chat()
    }

    /// The ids of a prompt that the model can read.
    pub fn prompt_ids(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        Ok(self.prompt_ids_within(prompt, usize::MAX)?)
    }

    /// The same, for a caller that takes no more than `max_tokens`. A text that is far too long is not tokenized whole.
    pub fn prompt_ids_within(&self, prompt: &Prompt, max_tokens: usize) -> std::result::Result<Vec<u32>, PromptError> {
        let own_limit = max_prompt_len(self.limits);
        let limit = own_limit.min(max_tokens);
        match self.vocabulary.encode_within(prompt, limit).map_err(PromptError::Invalid)? {
            Some(ids) if ids.len() <= limit => {
                check_prompt(&ids, self.limits).map(|()| ids).map_err(PromptError::Invalid)
            }
            ids if limit == own_limit => Err(PromptError::TooLong(too_long(ids.map(|ids| ids.len()), self.limits))),
            _ => Err(PromptError::TooLong(Error::Input(format!(
                "the prompt has too many tokens: a request may have {limit}"
            )))),
        }
    }

    /// The text of ids, as the tokenizer decodes a whole text.
    pub fn detokenize(&self, ids: &[u32], skip_special_tokens: bool) -> Result<String> {
        check_ids("id", ids, self.limits)?;
        self.vocabulary.detokenize(ids, skip_special_tokens)
    }

    /// A prompt's own text, or else that of its `ids`, which is empty without a tokenizer.
    pub fn prompt_text(&self, prompt: &Prompt, ids: &[u32]) -> Result<String> {
        match prompt {
            Prompt::Text(text) => Ok(text.clone()),
            _ if self.has_text() => self.detokenize(ids, false),
            _ => Ok(String::new()),
        }
    }

    /// Compiles the text of a JSON schema, or says why the model cannot follow it.
    pub fn grammar(&self, schema: &str) -> Result<Grammar> {
        let compiler = self.compiler.get_or_init(|| GrammarCompiler::new(&self.vocabulary, self.limits.vocabulary));
        compiler.as_ref().map_err(Error::clone)?.compile(schema)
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
