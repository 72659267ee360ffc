//! EGG as a decoder: it runs on one CPU thread, and its state has a fixed size, so a text can have any length.

use std::borrow::Borrow;

use brood_egg::member::Member;
use brood_egg::{Model, VOCABULARY};

use super::draw::{draw, logprob};
use crate::engine::{Decoder, Feed, Limits, Output, SamplingParams, Want};
use crate::error::{Error, Result};

/// A logit is worth 1/16 bit.
const NATS_PER_LOGIT: f32 = std::f32::consts::LN_2 / 16.0;

/// `M` owns the weights or borrows them.
pub(crate) struct EggDecoder<M> {
    model: M,
    slots: Vec<Slot>,
}

#[derive(Clone, Default)]
struct Slot {
    position: usize,
    /// Each layer's GRU state, once a byte is read.
    states: Vec<Vec<i8>>,
}

impl<M: Borrow<Model>> EggDecoder<M> {
    pub(crate) fn new(model: M, slots: usize) -> Self {
        Self { model, slots: vec![Slot::default(); slots] }
    }

    fn check(&self, feed: &Feed<'_>, earlier: &[Feed<'_>]) -> Result<()> {
        let targets = if let Want::Logprobs(targets) = feed.want { targets } else { feed.ids };
        let problem = if feed.slot >= self.slots.len() {
            format!("there is no slot {}; the model was opened with {}", feed.slot, self.slots.len())
        } else if earlier.iter().any(|other| other.slot == feed.slot) {
            format!("slot {} is fed twice in one step", feed.slot)
        } else if feed.ids.is_empty() || targets.len() != feed.ids.len() {
            format!("slot {} needs at least one id, and as many targets if it has any", feed.slot)
        } else if let Some(id) = feed.ids.iter().chain(targets).find(|&&id| id as usize >= VOCABULARY) {
            format!("id {id} is out of range: EGG's tokens are the bytes 0 to 255")
        } else {
            return Ok(());
        };
        Err(Error::Input(problem))
    }

    fn read(&mut self, feed: &Feed<'_>) -> Output {
        let (mut member, slot) = (Member::new(self.model.borrow(), None), &mut self.slots[feed.slot]);
        if slot.position > 0 {
            member.swap_states(&mut slot.states);
        }
        let (mut logits, mut logprobs) = ([0.0; VOCABULARY], Vec::new());
        let mut all_logits = Vec::new();
        for (index, &id) in feed.ids.iter().enumerate() {
            logits = member.forward(id as u8).map(|logit| f32::from(logit) * NATS_PER_LOGIT);
            match feed.want {
                Want::Logprobs(targets) => logprobs.push(logprob(&logits, targets[index])),
                Want::AllLogits => all_logits.extend(logits),
                _ => {}
            }
        }
        member.swap_states(&mut slot.states);
        slot.position += feed.ids.len();
        match feed.want {
            Want::Nothing => Output::Nothing,
            Want::Logits => Output::Logits(logits.into()),
            Want::AllLogits => Output::Logits(all_logits),
            Want::Logprobs(_) => Output::Logprobs(logprobs),
            Want::Token(how) => {
                let id = draw(&logits, how);
                Output::Token { id, logprob: logprob(&logits, id) }
            }
        }
    }
}

impl<M: Borrow<Model> + Send> Decoder for EggDecoder<M> {
    fn limits(&self) -> Limits {
        Limits {
            vocabulary: VOCABULARY,
            slots: self.slots.len(),
            context: usize::MAX,
            sinks: None,
            pool_tokens: usize::MAX,
            shares_prefixes: false,
        }
    }

    fn position(&self, slot: usize) -> usize {
        self.slots[slot].position
    }

    fn sample(&self, logits: &[f32], how: SamplingParams) -> (u32, f32) {
        let id = draw(logits, how);
        (id, logprob(logits, id))
    }

    fn clear(&mut self, slot: usize) {
        self.slots[slot] = Slot::default();
    }

    fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Vec<Output>> {
        feeds.iter().enumerate().try_for_each(|(index, feed)| self.check(feed, &feeds[..index]))?;
        Ok(feeds.iter().map(|feed| self.read(feed)).collect())
    }
}
