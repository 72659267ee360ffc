//! The library's handle on a model of any family.

use std::fmt;
use std::path::Path;

use crate::egg;
use crate::error::Result;
use crate::generate::{Generation, Prompt, Sampling};

/// A language model in memory.
pub struct Model(brood_es::Model);

impl Model {
    /// Opens an EGG `.safetensors` file, or the newest model of a run folder.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        egg::open(path.as_ref()).map(Self)
    }

    /// Starts to continue `prompt`. Each token is computed when the result is asked for it.
    pub fn generate(&self, prompt: &Prompt, sampling: &Sampling) -> Result<Generation<'_>> {
        egg::generate(&self.0, prompt, sampling)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model(EGG {})", self.0.shape())
    }
}
