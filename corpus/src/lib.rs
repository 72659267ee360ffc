//! Reads users' files for brood: as records, as prompts to tune on, or as one memory-mapped corpus.
//!
//! - A [`DataFile`] is unpacked and decoded, and streams [`records`] of any format.
//! - A [`Dataset`] holds the prompts of a tuning run, each with the columns that its reward needs.
//! - [`Sources`] names the files of a corpus. They are streamed, in bounded memory, into a *prepared file*, which a
//!   [`Corpus`] maps. A [`Cache`] keeps prepared files under their hashes, so that runs and workers share one copy.
//!
//! This crate is internal to brood: its API may change in any release.

mod dataset;
mod error;
mod files;
mod hash;
mod prepared;
pub mod records;
mod text;

pub use dataset::{Dataset, Example, Message, Prompt};
pub use error::{Error, Result};
pub use files::{DataFile, Purpose, clean_text, saved_dataset_files};
pub use hash::Hash;
pub use prepared::{Cache, Corpus, Incoming, Part, Receive, Split, Watch};
pub use text::{ReaderVersion, Sources};
