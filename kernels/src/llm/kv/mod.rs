//! The paged KV cache.
//!
//! A sequence's keys and values lie in *blocks* of a few tokens each, which all come from one pool. A block table lists
//! them. Sequences with a common prefix share its blocks, and a shared block is copied before it is written.
//! Recurrent states are a block too, so they are shared and copied in the same way.

mod layout;
mod pool;
mod ring;
mod sequence;

pub(crate) use self::layout::{KvLayout, Placement, padded_head_dim};
pub(crate) use self::pool::{KvPool, Limit, Slab};
pub(crate) use self::ring::Ring;
pub use self::sequence::Prefix;
pub(crate) use self::sequence::{BlockInit, SequenceKv};
