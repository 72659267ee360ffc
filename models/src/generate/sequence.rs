//! One sequence under way: what it has still to read, and when it ends. It keeps nothing that it has made.

use std::collections::VecDeque;

use super::sampling::Draws;
use super::{FinishReason, Sampling, Token};
use crate::engine::{Limits, SamplingParams};
use crate::error::{Error, OptionName, Result};
use crate::text::{TextStream, Vocabulary};

pub(super) struct Sequence {
    /// The rest of the prompt, and after that the newest token. It never wraps, so it is one slice.
    unread: VecDeque<u32>,
    draws: Draws,
    stream: TextStream,
    end_ids: Vec<u32>,
    made: usize,
    most: usize,
}

impl Sequence {
    pub(super) fn new(prompt: Vec<u32>, sampling: &Sampling, limits: Limits, vocabulary: &Vocabulary) -> Result<Self> {
        check_prompt(&prompt, limits)?;
        check_sampling(sampling, limits, vocabulary)?;
        let mut end_ids = sampling.stop_ids.clone();
        // A special token spells nothing, so its name could never be met as text.
        end_ids.extend(sampling.stop.iter().filter_map(|stop| vocabulary.special(stop)));
        end_ids.extend(vocabulary.ends().iter().filter(|_| !sampling.ignore_eos));
        let room = if limits.sinks.is_some() { usize::MAX } else { limits.context - prompt.len() };
        Ok(Self {
            unread: prompt.into(),
            draws: Draws::new(sampling),
            stream: TextStream::new(sampling.stop.clone()),
            end_ids,
            made: 0,
            most: sampling.max_tokens.min(room),
        })
    }

    /// Whether it may make no more tokens.
    pub(super) fn is_full(&self) -> bool {
        self.made == self.most
    }

    pub(super) fn unread(&self) -> &[u32] {
        self.unread.as_slices().0
    }

    /// How its next token is drawn.
    pub(super) fn draw(&self) -> SamplingParams {
        self.draws.after(self.made)
    }

    pub(super) fn has_read(&mut self, count: usize) {
        self.unread.drain(..count);
    }

    /// Takes the token that was drawn, and tells whether it is the last.
    pub(super) fn push(&mut self, id: u32, logprob: f32, vocabulary: &Vocabulary) -> (Token, Option<FinishReason>) {
        self.made += 1;
        self.unread.push_back(id);
        let ended = self.end_ids.contains(&id);
        let bytes = if ended { Vec::new() } else { vocabulary.spell(id) };
        let (text, stopped) = self.stream.push(&bytes, ended || self.is_full());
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
    check_ids("prompt id", ids, limits)
}
