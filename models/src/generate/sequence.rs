//! One sequence under way: its tokens, how many of them it has read, and when it ends.

use super::sampling::Sampler;
use super::{FinishReason, Sampling, Token};
use crate::engine::{Limits, SamplingParams};
use crate::error::{Error, OptionName, Result};
use crate::text::{TextStream, Vocabulary};

pub(super) struct Sequence {
    /// The prompt, and then the new tokens. Past the context, which only sinks allow, it forgets those that it has made
    /// and read, so that its memory stays constant.
    tokens: Vec<u32>,
    prompt_len: usize,
    read: usize,
    has_forgotten: bool,
    context: usize,
    sampler: Sampler,
    /// Unless nobody needs the text.
    stream: Option<TextStream>,
    end_ids: Vec<u32>,
    made: usize,
    max_new_tokens: usize,
}

impl Sequence {
    pub(super) fn new(
        prompt: &[u32],
        sampling: &Sampling,
        needs_text: bool,
        limits: Limits,
        vocabulary: &Vocabulary,
    ) -> Result<Self> {
        check_prompt(prompt, limits)?;
        check_sampling(sampling, limits, vocabulary)?;
        let mut end_ids = sampling.stop_ids.clone();
        // A special token spells nothing, so its name could never be met as text.
        end_ids.extend(sampling.stop.iter().filter_map(|stop| vocabulary.special(stop)));
        end_ids.extend(vocabulary.ends().iter().filter(|_| !sampling.ignore_eos));
        let context = if limits.sinks.is_some() { usize::MAX } else { limits.context };
        Ok(Self {
            tokens: prompt.into(),
            prompt_len: prompt.len(),
            read: 0,
            has_forgotten: false,
            context: limits.context,
            sampler: Sampler::new(sampling),
            stream: needs_text.then(|| TextStream::new(sampling.stop.clone())),
            end_ids,
            made: 0,
            max_new_tokens: sampling.max_tokens.min(context.min(limits.pool_tokens) - prompt.len()),
        })
    }

    /// Whether it may make no more tokens.
    pub(super) fn is_full(&self) -> bool {
        self.made == self.max_new_tokens
    }

    pub(super) fn prompt(&self) -> &[u32] {
        &self.tokens[..self.prompt_len]
    }

    /// All of them, if it [can restart](Self::can_restart).
    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether it still has all its tokens, to read again or to be cached by.
    pub(super) fn can_restart(&self) -> bool {
        !self.has_forgotten
    }

    /// The tokens that it will have read once it has made `more`, or as many as it may.
    pub(super) fn len_after(&self, more: usize) -> usize {
        self.tokens.len() + more.min(self.max_new_tokens - self.made).saturating_sub(1)
    }

    pub(super) fn read(&self) -> usize {
        self.read
    }

    pub(super) fn unread(&self) -> &[u32] {
        &self.tokens[self.read..]
    }

    /// How its next token is sampled.
    pub(super) fn sampling(&self) -> SamplingParams {
        self.sampler.after(self.made)
    }

    /// Its slot holds its first `tokens`.
    pub(super) fn start_at(&mut self, tokens: usize) {
        self.read = tokens;
    }

    pub(super) fn has_read(&mut self, count: usize) {
        self.read += count;
    }

    /// Takes the token that was sampled, and tells whether it is the last.
    pub(super) fn push(&mut self, id: u32, logprob: f32, vocabulary: &Vocabulary) -> (Token, Option<FinishReason>) {
        if self.tokens.len() > self.context.max(self.prompt_len) {
            self.tokens.truncate(self.prompt_len);
            self.read = self.prompt_len;
            self.has_forgotten = true;
        }
        self.made += 1;
        self.tokens.push(id);
        let ended = self.end_ids.contains(&id);
        let is_last = ended || self.is_full();
        let (text, stopped) = match &mut self.stream {
            Some(stream) => stream.push(&if ended { Vec::new() } else { vocabulary.spell(id) }, is_last),
            None => (String::new(), false),
        };
        let reason =
            if ended || stopped { Some(FinishReason::Stop) } else { self.is_full().then_some(FinishReason::Length) };
        (Token { id, logprob: logprob.into(), text }, reason)
    }
}

pub(super) fn check_sampling(sampling: &Sampling, limits: Limits, vocabulary: &Vocabulary) -> Result<()> {
    sampling.check()?;
    check_ids("stop id", &sampling.stop_ids, limits)?;
    if sampling.stop.is_empty() { Ok(()) } else { vocabulary.require_text() }
}

pub(crate) fn check_ids(what: &str, ids: &[u32], Limits { vocabulary, .. }: Limits) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(Error::Input(format!("{what} {id} is outside the model's vocabulary of {vocabulary} tokens"))),
        None => Ok(()),
    }
}

pub(crate) fn check_prompt(ids: &[u32], limits: Limits) -> Result<()> {
    let (len, context) = (ids.len(), limits.context);
    if len == 0 {
        return Err(Error::Input("a prompt needs at least one token".into()));
    }
    if len > context && limits.sinks.is_none() {
        let [context_option, sinks] = ["context", "sinks"].map(OptionName);
        let fix = format!("shorten it, raise {context_option}, or pass {sinks} to keep only its start and its end");
        return Err(Error::Input(format!("the prompt has {len} tokens, but the context holds {context}; {fix}")));
    }
    if len > limits.pool_tokens {
        let fix = format!("shorten it, or raise {}", OptionName("kv_cache_bytes"));
        return Err(Error::Input(format!(
            "the prompt has {len} tokens, but the KV pool holds {}; {fix}",
            limits.pool_tokens
        )));
    }
    check_ids("prompt id", ids, limits)
}
