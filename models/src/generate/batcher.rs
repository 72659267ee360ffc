//! Decodes many sequences together. They join and leave between any two steps.
//!
//! It is a state machine with no thread, clock, queue or I/O: its owner lends it the decoder for each call, and keeps
//! whatever waits for a slot.

use std::sync::Arc;

use super::ranking::likeliest;
use super::sequence::Sequence;
use super::{FinishReason, Sampling, Token};
use crate::engine::{Decoder, Feed, Limits, Output, Want};
use crate::error::{Error, Result};
use crate::text::Vocabulary;

/// The most prompt tokens in a step, so that a long prompt holds up the other sequences only briefly.
const PROMPT_TOKENS: usize = 2048;

/// Names a sequence. Tickets count from 0 in the order of joining.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Ticket(pub u64);

/// What a step did for one sequence.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The likeliest ids at the place of its next event's token, with their log-probabilities.
    Likeliest(Vec<(u32, f64)>),
    /// It made a token.
    Token(Token),
    /// It is over, and its slot is free.
    End(FinishReason),
}

/// The sequences that share a decoder.
pub struct Batcher {
    limits: Limits,
    vocabulary: Arc<Vocabulary>,
    free: Vec<usize>,
    /// The oldest first.
    seats: Vec<Seat>,
    joined: u64,
    prompt_tokens: usize,
}

struct Seat {
    ticket: Ticket,
    slot: usize,
    sequence: Sequence,
    /// How many of the likeliest tokens to tell at each place.
    ranked: usize,
}

impl Seat {
    /// What to ask of the decoder when it reads the next `count` ids.
    fn want(&self, count: usize) -> Want<'static> {
        match self.ranked {
            _ if count < self.sequence.unread().len() => Want::Nothing,
            0 => Want::Token(self.sequence.draw()),
            _ => Want::Logits,
        }
    }
}

impl Batcher {
    /// Takes the decoder's empty slots.
    pub fn new(decoder: &dyn Decoder, vocabulary: Arc<Vocabulary>) -> Self {
        let limits = decoder.limits();
        let free = (0..limits.slots).rev().filter(|&slot| decoder.position(slot) == 0).collect();
        Self { limits, vocabulary, free, seats: Vec::new(), joined: 0, prompt_tokens: PROMPT_TOKENS }
    }

    /// Reads at most this many prompt tokens in a step, where the usual number would take too long.
    pub fn with_prompt_tokens(self, prompt_tokens: usize) -> Self {
        Self { prompt_tokens, ..self }
    }

    /// How many more sequences can join now.
    pub fn room(&self) -> usize {
        self.free.len()
    }

    /// Adds a sequence to the next step. A refusal changes nothing.
    pub fn join(&mut self, prompt: Vec<u32>, sampling: &Sampling) -> Result<Ticket> {
        self.join_ranking(prompt, sampling, 0)
    }

    /// The same, and tells the `ranked` likeliest tokens at each place. If there are any, the logits come to the host
    /// and the token is drawn there, which makes each step slower.
    pub fn join_ranking(&mut self, prompt: Vec<u32>, sampling: &Sampling, ranked: usize) -> Result<Ticket> {
        let sequence = Sequence::new(prompt, sampling, self.limits, &self.vocabulary)?;
        let full = || Error::Input(format!("all {} slots hold a sequence; clear one", self.limits.slots));
        let (slot, ticket) = (self.free.pop().ok_or_else(full)?, Ticket(self.joined));
        self.seats.push(Seat { ticket, slot, sequence, ranked });
        self.joined += 1;
        Ok(ticket)
    }

    /// Frees a sequence's slot at once, unless it has ended already.
    pub fn leave(&mut self, ticket: Ticket, decoder: &mut dyn Decoder) {
        if let Some(index) = self.seats.iter().position(|seat| seat.ticket == ticket) {
            let slot = self.seats.remove(index).slot;
            decoder.clear(slot);
            self.free.push(slot);
        }
    }

    /// Frees every slot.
    pub fn dismiss(&mut self, decoder: &mut dyn Decoder) {
        while let Some(seat) = self.seats.last() {
            self.leave(seat.ticket, decoder);
        }
    }

    /// Runs the decoder once: a token for each sequence that has read its prompt, and more of the oldest prompts. An
    /// error ends every sequence.
    pub fn step(&mut self, decoder: &mut dyn Decoder) -> Result<Vec<(Ticket, Event)>> {
        let counts = self.plan();
        let fed = self.seats.iter().zip(&counts).filter(|(_, count)| **count > 0);
        let feeds: Vec<_> = fed
            .map(|(seat, &count)| Feed {
                slot: seat.slot,
                ids: &seat.sequence.unread()[..count],
                want: seat.want(count),
            })
            .collect();
        let outputs = if feeds.is_empty() { Ok(Vec::new()) } else { decoder.step(&feeds) };
        let outputs = outputs.inspect_err(|_| self.dismiss(decoder))?;
        let events = self.absorb(&counts, outputs, decoder);
        for (ticket, _) in events.iter().filter(|(_, event)| matches!(event, Event::End(_))) {
            self.leave(*ticket, decoder);
        }
        Ok(events)
    }

    /// How many ids each seat reads in the next step.
    fn plan(&self) -> Vec<usize> {
        let mut budget = self.prompt_tokens;
        let count = |Seat { sequence, .. }: &Seat| match sequence.unread().len() {
            _ if sequence.is_full() => 0,
            1 => 1,
            unread => {
                let count = unread.min(budget);
                budget -= count;
                count
            }
        };
        self.seats.iter().map(count).collect()
    }

    fn absorb(&mut self, counts: &[usize], outputs: Vec<Output>, decoder: &dyn Decoder) -> Vec<(Ticket, Event)> {
        let (mut outputs, mut events) = (outputs.into_iter(), Vec::new());
        for (Seat { ticket, sequence, ranked, .. }, &count) in self.seats.iter_mut().zip(counts) {
            sequence.has_read(count);
            if sequence.is_full() {
                events.push((*ticket, Event::End(FinishReason::Length)));
            } else if count > 0 {
                let (id, logprob) = match outputs.next() {
                    Some(Output::Token { id, logprob }) => (id, logprob),
                    Some(Output::Logits(logits)) => {
                        let drawn = decoder.draw(&logits, sequence.draw());
                        events.push((*ticket, Event::Likeliest(likeliest(&logits, *ranked, drawn))));
                        drawn
                    }
                    _ => continue,
                };
                let (token, reason) = sequence.push(id, logprob, &self.vocabulary);
                events.push((*ticket, Event::Token(token)));
                events.extend(reason.map(|reason| (*ticket, Event::End(reason))));
            }
        }
        events
    }
}

#[cfg(test)]
mod tests;
