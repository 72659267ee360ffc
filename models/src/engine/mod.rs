//! Turns a checkpoint in the hub's layout into a [`Decoder`]: ids in, logits or tokens out, and no text.

use std::path::Path;

use brood_kernels::Device;
pub use brood_kernels::decode::{Draw, Dtype, Feed, Output, Want};

use crate::error::{Error, Result};

/// How to load a checkpoint.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// Converts the matrices. Without it, each keeps the format that it is stored in.
    pub dtype: Option<Dtype>,
    /// The most sequences at once. A slot's cache grows with its sequence, so an unused slot costs nothing.
    pub slots: usize,
    /// The most tokens that a sequence attends to; by default the model's own limit.
    pub context: Option<usize>,
    /// With it, a sequence never ends: this many first tokens stay, and the rest of the context is a ring.
    pub sinks: Option<usize>,
    /// Draws the weights from this seed, and reads only the config, which the path may then name itself.
    pub random_weights: Option<u64>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { dtype: None, slots: 1, context: None, sinks: None, random_weights: None }
    }
}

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
}

/// A model on a device, with a slot for each sequence that it is reading.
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
}

/// Refuses a `config.json` that [`load`] would refuse, without the weights.
pub fn check_config(path: &Path) -> Result<()> {
    Err(Error::Input(format!("{}: no family reads it", path.display())))
}

/// Puts the checkpoint in `folder` on a device.
pub fn load(folder: &Path, _device: &Device, _options: &LoadOptions) -> Result<Box<dyn Decoder>> {
    Err(Error::Input(format!("{}: no family reads it", folder.display())))
}
