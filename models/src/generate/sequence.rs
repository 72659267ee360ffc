//! One sequence under way: its tokens, how many of them it has read, and when it ends.

use std::sync::Arc;

use super::host::Task;
use super::logits::LogitsProcessor;
use super::sampling::Sampler;
use super::{ExtraSampling, FinishReason, Sampling, Token};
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
    /// So many of its first tokens are sampled on the host, from logits that `processor` has changed.
    processed_tokens: usize,
    /// Away while a job has it.
    processor: Option<Box<LogitsProcessor>>,
    /// Stop strings count only after this many tokens, and until then wait in `later_stops`.
    min_tokens: usize,
    later_stops: Vec<String>,
    skip_special_tokens: bool,
}

impl Sequence {
    pub(super) fn new(
        prompt: &[u32],
        sampling: &Sampling,
        needs_text: bool,
        limits: Limits,
        vocabulary: &Arc<Vocabulary>,
    ) -> Result<Self> {
        check_prompt(prompt, limits)?;
        check_sampling(sampling, limits, vocabulary)?;
        let mut end_ids = sampling.stop_ids.clone();
        // A special token has no bytes, so its name could never be met as text.
        end_ids.extend(sampling.stop.iter().filter_map(|stop| vocabulary.special(stop)));
        end_ids.extend(vocabulary.generation().eos_ids.iter().filter(|_| !sampling.ignore_eos));
        let context = if limits.sinks.is_some() { usize::MAX } else { limits.context };
        let processed_tokens = processed_tokens(sampling, limits, vocabulary);
        let new_processor = || LogitsProcessor::new(&sampling.extra, prompt, &end_ids, vocabulary.clone()).into();
        Ok(Self {
            processed_tokens,
            processor: (processed_tokens > 0).then(new_processor),
            min_tokens: sampling.extra.min_tokens,
            later_stops: sampling.stop.clone(),
            skip_special_tokens: sampling.extra.skip_special_tokens,
            tokens: prompt.into(),
            prompt_len: prompt.len(),
            read: 0,
            has_forgotten: false,
            context: limits.context,
            sampler: Sampler::new(sampling),
            stream: needs_text.then(|| TextStream::new(Vec::new())),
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

    /// Whether its next token must be sampled on the host.
    pub(super) fn is_processed(&self) -> bool {
        self.made < self.processed_tokens
    }

    /// What the host is to do with its next logits. The processor must then be [given back](Self::restore_processor).
    pub(super) fn sampling_task(&mut self) -> Task {
        let processor = if self.is_processed() { self.processor.take() } else { None };
        Task::Sample { params: self.sampling(), made: self.made, processor }
    }

    pub(super) fn restore_processor(&mut self, processor: Option<Box<LogitsProcessor>>) {
        self.processor = processor;
    }

    /// Tells whether a token that was sampled from plain logits is one that the model suppresses. If so, that token and
    /// all later ones are to be sampled afresh on the host, which is rejection sampling and so changes no probability.
    pub(super) fn rejects(&mut self, id: u32, vocabulary: &Arc<Vocabulary>) -> bool {
        if vocabulary.generation().suppressed_ids.binary_search(&id).is_err() {
            return false;
        }
        self.sampler.reseed();
        self.processed_tokens = usize::MAX;
        self.processor = Some(LogitsProcessor::new(&ExtraSampling::default(), &[], &[], vocabulary.clone()).into());
        true
    }

    /// Its slot holds its first `tokens`.
    pub(super) fn start_at(&mut self, tokens: usize) {
        self.read = tokens;
    }

    pub(super) fn has_read(&mut self, count: usize) {
        self.read += count;
    }

    /// Takes the token that was sampled, and tells whether it is the last.
    pub(super) fn push(
        &mut self,
        id: u32,
        logprob: f32,
        completes_json: bool,
        vocabulary: &Vocabulary,
    ) -> (Token, Option<FinishReason>) {
        if self.tokens.len() > self.context.max(self.prompt_len) {
            self.tokens.truncate(self.prompt_len);
            self.read = self.prompt_len;
            self.has_forgotten = true;
        }
        if self.made == self.min_tokens
            && let Some(stream) = &mut self.stream
        {
            stream.watch_for(std::mem::take(&mut self.later_stops));
        }
        self.made += 1;
        self.tokens.push(id);
        let is_end_id = self.end_ids.contains(&id);
        let is_last = is_end_id || completes_json || self.is_full();
        let (text, met_stop) = match &mut self.stream {
            Some(stream) if is_end_id => stream.push(&[], is_last),
            Some(stream) => stream.push(&vocabulary.token_bytes(id, self.skip_special_tokens), is_last),
            None => (String::new(), false),
        };
        let reason = if is_end_id || completes_json || met_stop {
            Some(FinishReason::Stop)
        } else {
            self.is_full().then_some(FinishReason::Length)
        };
        (Token { id, logprob: logprob.into(), text }, reason)
    }
}

/// How many of a sequence's first tokens need their logits changed.
///
/// A model seldom samples a token that it suppresses, so those are left to [`Sequence::rejects`] where that is exact:
/// top-k and top-p would count them, and under sinks a sequence cannot go back.
fn processed_tokens(sampling: &Sampling, limits: Limits, vocabulary: &Vocabulary) -> usize {
    let generation = vocabulary.generation();
    let truncates = sampling.temperature > 0.0 && (sampling.top_k > 0 || sampling.top_p < 1.0);
    let cannot_reject = truncates || limits.sinks.is_some();
    if sampling.extra.steers_every_token() || !generation.suppressed_ids.is_empty() && cannot_reject {
        return usize::MAX;
    }
    sampling.extra.min_tokens.max(usize::from(!generation.suppressed_first_ids.is_empty()))
}

pub(super) fn check_sampling(sampling: &Sampling, limits: Limits, vocabulary: &Vocabulary) -> Result<()> {
    sampling.check()?;
    check_ids("stop id", &sampling.stop_ids, limits)?;
    let biased: Vec<_> = sampling.extra.logit_bias.iter().map(|&(id, _)| id).collect();
    check_ids("logit_bias's id", &biased, limits)?;
    if sampling.stop.is_empty() { Ok(()) } else { vocabulary.require_text() }
}

pub(crate) fn check_ids(what: &str, ids: &[u32], Limits { vocabulary, .. }: Limits) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(Error::Input(format!("{what} {id} is outside the model's vocabulary of {vocabulary} tokens"))),
        None => Ok(()),
    }
}

pub(super) fn max_prompt_len(limits: Limits) -> usize {
    if limits.sinks.is_some() { limits.pool_tokens } else { limits.fitting_tokens() }
}

/// For a prompt of more than [`max_prompt_len`] tokens, of which there are `len` if they were all counted.
pub(super) fn too_long(len: Option<usize>, limits: Limits) -> Error {
    let Limits { context, pool_tokens, sinks, .. } = limits;
    let has = len.map_or_else(|| format!("more than {}", max_prompt_len(limits)), |len| len.to_string());
    let problem = if sinks.is_none() && len.map_or(context <= pool_tokens, |len| len > context) {
        let [context_option, sinks] = ["context", "sinks"].map(OptionName);
        let fix = format!("shorten it, raise {context_option}, or pass {sinks} to keep only its start and its end");
        format!("the context holds {context}; {fix}")
    } else {
        format!("the KV pool holds {pool_tokens}; shorten it, or raise {}", OptionName("kv_cache_bytes"))
    };
    Error::Input(format!("the prompt has {has} tokens, but {problem}"))
}

pub(super) fn check_prompt(ids: &[u32], limits: Limits) -> Result<()> {
    if ids.is_empty() {
        return Err(Error::Input("a prompt needs at least one token".into()));
    }
    if ids.len() > max_prompt_len(limits) {
        return Err(too_long(Some(ids.len()), limits));
    }
    check_ids("prompt id", ids, limits)
}
