//! How to open a model.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use brood_kernels::{Device, DeviceOptions};

use crate::engine::{LoadOptions, PoolSize};
use crate::error::{Error, OptionName, Result};

const MOST_SLOTS: usize = 4096;

/// How to open a model. Start from the default and set fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// `auto` (the default), `cpu`, `cuda` or `cuda:N`. An EGG model always generates on the CPU.
    pub device: String,
    /// CPU threads; by default one for each core.
    pub threads: Option<NonZeroUsize>,
    /// Compiled kernels are kept under this folder, if there is one.
    pub cache_dir: Option<PathBuf>,
    /// `f32`, `f16` or `bf16` converts the weights and the cache. `int8` quantises the weights alone.
    pub dtype: Option<String>,
    /// A `tokenizer.json`, a folder or a hub id, to use in place of the model's own tokenizer.
    pub tokenizer: Option<PathBuf>,
    /// The most tokens that a sequence attends to; by default the model's own limit.
    pub context: Option<usize>,
    /// Lets a sequence go on past the context: this many first tokens stay, and the oldest of the rest are forgotten.
    pub sinks: Option<usize>,
    /// The most sequences at once, from 1 to 4,096; 32 by default.
    pub slots: usize,
    /// The size of the pool that holds every sequence's KV cache. By default sequences wait for one another beyond half
    /// of the memory that the weights leave. The pool takes memory only as it is needed.
    pub kv_cache_bytes: Option<usize>,
    /// For brood's own benchmarks: draws the weights, and reads only the config, whose own path may name the model.
    #[doc(hidden)]
    pub random_weights: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: "auto".into(),
            threads: None,
            cache_dir: None,
            dtype: None,
            tokenizer: None,
            context: None,
            sinks: None,
            slots: 32,
            kv_cache_bytes: None,
            random_weights: false,
        }
    }
}

impl Options {
    pub(crate) fn open_device(&self) -> Result<Device> {
        let options = DeviceOptions { threads: self.threads, cache_dir: self.cache_dir.clone() };
        self.device.parse().and_then(|choice| Device::open(choice, &options)).map_err(Error::from_device)
    }

    pub(crate) fn for_checkpoint(&self) -> Result<LoadOptions> {
        let &Self { slots, context, sinks, .. } = self;
        if !(1..=MOST_SLOTS).contains(&slots) {
            return Err(Error::Input(format!("a batch of {slots} slots is not possible; use 1 to {MOST_SLOTS}")));
        }
        let dtype = self.dtype.as_deref().map(str::parse).transpose().map_err(Error::from_device)?;
        let random_weights = self.random_weights.then_some(0);
        let kv_pool = self.kv_cache_bytes.map(PoolSize::Bytes).unwrap_or_default();
        Ok(LoadOptions { dtype, slots, context, sinks, random_weights, kv_pool, ..LoadOptions::default() })
    }
}

/// Refuses what would have no effect on an EGG model.
pub fn check_for_egg(options: &Options) -> Result<()> {
    options.device.parse::<brood_kernels::DeviceChoice>().map_err(Error::from_device)?;
    options.for_checkpoint()?;
    let (name, reason) = match options {
        Options { dtype: Some(_), .. } => ("dtype", "its weights are int8"),
        Options { tokenizer: Some(_), .. } => ("tokenizer", "its tokens are bytes"),
        Options { context: Some(_), .. } => ("context", "it has no cache, and reads any length"),
        Options { sinks: Some(_), .. } => ("sinks", "it has no cache, and reads any length"),
        Options { random_weights: true, .. } => {
            let problem = "--random-weights found no config; give --model a config.json, its folder or a hub id";
            return Err(Error::Input(problem.into()));
        }
        _ => return Ok(()),
    };
    Err(Error::Input(format!("{} does not apply to an EGG model: {reason}", OptionName(name))))
}
