//! What a scheduler needs of a model on a device.

use brood_kernels::llm::{Capacity, Engine, Feed, Member, Output, PoolUsage, Prefix, SamplingParams, Traffic, logprob};

use crate::error::{Error, Result};

/// What a decoder can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Ids are below this.
    pub vocabulary: usize,
    /// Slots are below this.
    pub slots: usize,
    /// Without `sinks`, the most tokens that a slot can read.
    pub context: usize,
    /// With it, a slot can read any number of tokens.
    pub sinks: Option<usize>,
    /// The longest sequence that the KV pool holds.
    pub pool_tokens: usize,
    /// Whether it gives [prefixes](Decoder::prefix).
    pub shares_prefixes: bool,
}

impl Limits {
    /// The most tokens that fit both the context and the KV pool.
    pub(crate) fn fitting_tokens(self) -> usize {
        self.context.min(self.pool_tokens)
    }
}

/// A model on a device, with a slot for each sequence that it is reading.
///
/// The methods with a default are those of [`Engine`], which explains them. A model without a KV pool needs none.
pub trait Decoder: Send {
    /// What it can hold.
    fn limits(&self) -> Limits;

    /// The tokens that a slot has read since it was cleared.
    fn position(&self, slot: usize) -> usize;

    /// Empties a slot for a new sequence. Slots start empty.
    fn clear(&mut self, slot: usize);

    /// Reads a ragged batch of any size, and answers each feed in order. A feed that is refused as
    /// [`Error::Input`] leaves every slot as it was.
    fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Vec<Output>>;

    /// The token that the device would sample from these logits, and its log-probability.
    fn sample(&self, logits: &[f32], sampling: SamplingParams) -> (u32, f32) {
        let id = sampling.token(logits);
        (id, logprob(logits, id))
    }

    /// The work for a token at a position, if that is what bounds its speed.
    fn traffic(&self, _position: usize) -> Option<Traffic> {
        None
    }

    /// See [`Engine::pool_usage`].
    fn pool_usage(&self) -> PoolUsage {
        PoolUsage::default()
    }

    /// See [`Engine::sequence_bytes`].
    fn sequence_bytes(&self, _tokens: usize) -> usize {
        0
    }

    /// See [`Engine::reserve`].
    fn reserve(&mut self, _slot: usize, _tokens: usize) -> Result<bool> {
        Ok(true)
    }

    /// See [`Engine::prefix`].
    fn prefix(&self, _slot: usize) -> Option<Prefix> {
        None
    }

    /// See [`Engine::restore`].
    fn restore(&mut self, _slot: usize, _prefix: &Prefix, _tokens: usize) -> bool {
        false
    }

    /// See [`Engine::set_member`]. A model with no tuned matrix has no noise.
    fn set_member(&mut self, _slot: usize, _member: Member) {}

    /// See [`Engine::weights_version`].
    fn weights_version(&self) -> u64 {
        0
    }
}

impl Decoder for Engine {
    fn limits(&self) -> Limits {
        let Capacity { slots, context, sinks, .. } = self.capacity();
        Limits {
            vocabulary: self.vocabulary(),
            slots,
            context,
            sinks,
            pool_tokens: self.max_tokens(),
            shares_prefixes: true,
        }
    }

    fn position(&self, slot: usize) -> usize {
        Engine::position(self, slot)
    }

    fn clear(&mut self, slot: usize) {
        Engine::clear(self, slot);
    }

    fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Vec<Output>> {
        Engine::step(self, feeds).map_err(Error::from_device)
    }

    fn traffic(&self, position: usize) -> Option<Traffic> {
        Some(Engine::traffic(self, position))
    }

    fn pool_usage(&self) -> PoolUsage {
        Engine::pool_usage(self)
    }

    fn sequence_bytes(&self, tokens: usize) -> usize {
        Engine::sequence_bytes(self, tokens)
    }

    fn reserve(&mut self, slot: usize, tokens: usize) -> Result<bool> {
        Engine::reserve(self, slot, tokens).map_err(Error::from_device)
    }

    fn prefix(&self, slot: usize) -> Option<Prefix> {
        Engine::prefix(self, slot)
    }

    fn restore(&mut self, slot: usize, prefix: &Prefix, tokens: usize) -> bool {
        Engine::restore(self, slot, prefix, tokens)
    }

    fn set_member(&mut self, slot: usize, member: Member) {
        Engine::set_member(self, slot, member);
    }

    fn weights_version(&self) -> u64 {
        Engine::weights_version(self)
    }
}
