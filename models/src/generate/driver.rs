//! Drives a scheduler on the caller's thread, as iterators.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Completion, Event, FinishReason, Request, Sampling, Scheduler, SequenceId, Token};
use crate::engine::Decoder;
use crate::error::Result;
use crate::text::Vocabulary;

/// The most completions that wait for an earlier one to end.
const REORDERED: usize = 16_384;

pub(crate) enum Held<'a> {
    Lent(&'a mut dyn Decoder),
    Owned(Box<dyn Decoder + 'a>),
}

impl Held<'_> {
    fn get(&mut self) -> &mut dyn Decoder {
        match self {
            Self::Lent(decoder) => *decoder,
            Self::Owned(decoder) => decoder.as_mut(),
        }
    }
}

/// A scheduler with its decoder. It leaves the slots as it found them.
pub(crate) struct Driver<'a> {
    decoder: Held<'a>,
    scheduler: Scheduler,
}

impl<'a> Driver<'a> {
    pub(crate) fn new(mut decoder: Held<'a>, vocabulary: Arc<Vocabulary>) -> Self {
        Self { scheduler: Scheduler::new(decoder.get(), vocabulary).with_prefill_budget(usize::MAX), decoder }
    }

    fn step(&mut self) -> Result<Vec<(SequenceId, Event)>> {
        self.scheduler.step(self.decoder.get())
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        self.scheduler.cancel_all(self.decoder.get());
    }
}

/// A generation under way. Iterate it to stream tokens in constant memory, or [`complete`](Self::complete) it.
pub struct Generation<'a> {
    driver: Driver<'a>,
    /// With what is known of the prompt, but none of the tokens that were streamed.
    completion: Completion,
    /// Why it ended, or the error that ended it.
    end: Option<Result<FinishReason>>,
}

impl<'a> Generation<'a> {
    pub(crate) fn new(mut driver: Driver<'a>, prompt_ids: Vec<u32>, sampling: &Sampling) -> Result<Self> {
        driver.scheduler.add(Request::new(&prompt_ids, sampling))?;
        Ok(Self { driver, completion: Completion::new(prompt_ids, sampling), end: None })
    }

    /// Makes the remaining tokens. Those that were already streamed are not given again.
    pub fn complete(mut self) -> Result<Completion> {
        loop {
            if let Some(end) = self.end.take() {
                return Ok(Completion { finish_reason: end?, ..self.completion });
            }
            if let Some(token) = self.next().transpose()? {
                self.completion.push(&token);
            }
        }
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        let mut made = None;
        while made.is_none() && self.end.is_none() {
            let events = self.driver.step().unwrap_or_else(|error| {
                (made, self.end) = (Some(Err(error.clone())), Some(Err(error)));
                Vec::new()
            });
            for (_, event) in events {
                match event {
                    Event::Token(token) => made = Some(Ok(token)),
                    Event::End(reason) => self.end = Some(Ok(reason)),
                    Event::Failed(error) => (made, self.end) = (Some(Err(error.clone())), Some(Err(error))),
                    Event::PromptToken(token) => self.completion.prompt_logprobs.push(Some(token.logprob.into())),
                    Event::CachedTokens(_) | Event::TopLogprobs(_) => {}
                }
            }
        }
        made
    }
}

/// The completions of many prompts, in their order. A prompt joins the batch as soon as a slot is free.
pub struct Completions<'a> {
    driver: Driver<'a>,
    sampling: Sampling,
    waiting: VecDeque<Vec<u32>>,
    /// Those that have joined and are not given yet, each with whether it has ended.
    begun: VecDeque<(Completion, bool)>,
    /// The id of the first of them.
    given: u64,
}

impl<'a> Completions<'a> {
    pub(crate) fn new(driver: Driver<'a>, prompts: VecDeque<Vec<u32>>, sampling: &Sampling) -> Result<Self> {
        let mut this = Self { driver, sampling: sampling.clone(), waiting: prompts, begun: VecDeque::new(), given: 0 };
        this.admit()?;
        Ok(this)
    }

    /// With nothing under way there must be room, so the scheduler is asked anyway, and says why there is none.
    fn admit(&mut self) -> Result<()> {
        while (self.begun.is_empty() || (self.driver.scheduler.free_slots() > 0 && self.begun.len() < REORDERED))
            && let Some(prompt) = self.waiting.pop_front()
        {
            self.driver.scheduler.add(Request::new(&prompt, &self.sampling))?;
            self.begun.push_back((Completion::new(prompt, &self.sampling), false));
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Completion>> {
        self.admit()?;
        while self.begun.front().is_some_and(|(_, ended)| !ended) {
            for (SequenceId(number), event) in self.driver.step()? {
                let (completion, ended) = &mut self.begun[(number - self.given) as usize];
                match event {
                    Event::Token(token) => completion.push(&token),
                    Event::End(reason) => (completion.finish_reason, *ended) = (reason, true),
                    Event::Failed(error) => return Err(error),
                    Event::PromptToken(token) => completion.prompt_logprobs.push(Some(token.logprob.into())),
                    Event::CachedTokens(_) | Event::TopLogprobs(_) => {}
                }
            }
            self.admit()?;
        }
        self.given += 1;
        Ok(self.begun.pop_front().map(|(completion, _)| completion))
    }
}

impl Iterator for Completions<'_> {
    type Item = Result<Completion>;

    fn next(&mut self) -> Option<Result<Completion>> {
        self.advance().inspect_err(|_| (self.waiting, self.begun) = Default::default()).transpose()
    }
}
