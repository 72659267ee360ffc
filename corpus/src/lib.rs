//! Turns text files into one hashed, memory-mapped corpus for brood.
//!
//! [`Sources`] names a user's files. They are streamed, in bounded memory, into a *prepared file*, which a [`Corpus`]
//! maps. A [`Cache`] keeps prepared files under their hashes, so that many runs and workers share one copy.
//!
//! This crate is internal to brood: its API may change in any release.

mod cache;
mod compression;
mod documents;
mod draft;
mod encoding;
mod error;
mod format;
mod hash;
mod head;
mod jsonl;
mod listing;
mod parquet;
mod prepared;
mod sources;
mod split;

pub use cache::{Cache, Incoming, Receive};
pub use encoding::clean_text;
pub use error::{Error, Result};
pub use hash::Hash;
pub use prepared::Corpus;
pub use sources::Sources;
pub use split::{Part, Split};
