//! Turns a checkpoint in the hub's layout into a [`Decoder`]: ids in, logits or tokens out, and no text.

pub(crate) mod adapter;
pub(crate) mod checkpoint;
mod config;
mod decoder;
mod family;
pub(crate) mod names;
mod rope;
mod unused_settings;
mod wiring;

use std::path::{Path, PathBuf};

use brood_kernels::Device;
use brood_kernels::llm::{Capacity, Program};
pub use brood_kernels::llm::{Dtype, Feed, Member, Output, PoolSize, PoolUsage, Prefix, SamplingParams, Want};

use self::checkpoint::Checkpoint;
use self::config::Config;
pub use self::decoder::{Decoder, Limits};
use self::wiring::{Weights, Wiring};
use crate::error::{Error, Result};

/// How to load a checkpoint.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    /// The format of the matrices and the cache. Without it, each matrix keeps its own, and the cache takes that of
    /// the embeddings. Widening to `f32` is exact, so it is left to the instruction that loads a weight. Int8 is for
    /// the matrices alone, and leaves the cache in the format that the embeddings are stored in.
    pub dtype: Option<Dtype>,
    /// The most sequences at once. A slot's cache grows with its sequence, so an unused slot costs nothing.
    pub slots: usize,
    /// The most tokens that a sequence attends to; by default the model's own limit.
    pub context: Option<usize>,
    /// Raises the default context to this.
    pub least_context: usize,
    /// With it, a sequence never ends: this many first tokens stay, and the rest of the context is a ring.
    pub sinks: Option<usize>,
    /// Draws the weights from this seed, and reads only the config, which the path may then name itself.
    pub random_weights: Option<u64>,
    /// The size of the KV pool.
    pub kv_pool: PoolSize,
    /// See [`Capacity::is_batch_invariant`].
    pub is_batch_invariant: bool,
    /// The folder of a LoRA adapter to merge into the weights.
    pub adapter: Option<PathBuf>,
    /// Rounds the merged weights to the checkpoint's own formats even under `f32`, so that they are those of an export.
    pub always_rounds_adapter: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            dtype: None,
            slots: 1,
            context: None,
            least_context: 0,
            sinks: None,
            random_weights: None,
            kv_pool: PoolSize::default(),
            is_batch_invariant: false,
            adapter: None,
            always_rounds_adapter: false,
        }
    }
}

/// Refuses a `config.json` that [`load`] would refuse, without the weights.
pub fn check_config(path: &Path) -> Result<()> {
    let (family, config) = family::identify(Config::open(path)?)?;
    family(&config, &mut Wiring::new(Weights::Random { seed: 0, dtype: Dtype::F32 }, None, path))?;
    config.check_unused()
}

/// Puts the checkpoint in `folder` on a device.
pub fn load(folder: &Path, device: &Device, options: &LoadOptions) -> Result<Box<dyn Decoder>> {
    let (program, capacity) = wire(folder, options)?;
    Ok(Box::new(device.engine(program, capacity).map_err(Error::from_device)?))
}

pub(crate) fn wire(folder: &Path, options: &LoadOptions) -> Result<(Program, Capacity)> {
    let is_config = options.random_weights.is_some() && folder.is_file();
    let path = if is_config { folder.to_owned() } else { folder.join("config.json") };
    let (family, config) = family::identify(Config::open(&path)?)?;
    let float = options.dtype.filter(|&dtype| dtype != Dtype::Int8);
    let weights = match options.random_weights {
        Some(seed) => Weights::Random { seed, dtype: float.map_or_else(|| config.dtype(), Ok)? },
        None => {
            let mut checkpoint = Checkpoint::open(folder, options.adapter.as_deref())?;
            if float == Some(Dtype::F32) && !options.always_rounds_adapter {
                checkpoint.keep_adapter_exact();
            }
            Weights::Stored(checkpoint)
        }
    };
    let mut wiring = Wiring::new(weights, options.dtype, folder);
    let max_positions = family(&config, &mut wiring)?;
    config.check_unused()?;
    config.log_warnings();
    let context = options.context.unwrap_or(max_positions.tokens.max(options.least_context));
    let (program, context) = (wiring.finish(), max_positions.context(context)?);
    let kv_dtype = float.unwrap_or(program.dtype());
    let &LoadOptions { slots, sinks, kv_pool, is_batch_invariant, .. } = options;
    Ok((program, Capacity { slots, context, sinks, kv_dtype, kv_pool, is_batch_invariant }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gemma 4's two are the norm and the sum that make the per-layer inputs, once for each token.
    #[test]
    fn every_layer_of_the_real_models_is_fused() {
        for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/engine/configs")).unwrap() {
            let config = file.unwrap().path();
            let name = config.file_stem().unwrap().display().to_string();
            let unfused = if name == "Gemma-4-E2B" { 2 } else { 0 };
            for dtype in [None, Some(Dtype::F16), Some(Dtype::Int8)] {
                let options = LoadOptions { dtype, random_weights: Some(0), ..LoadOptions::default() };
                let (program, capacity) = wire(&config, &options).unwrap();
                assert_eq!(program.unfused_operations(capacity).unwrap(), unfused, "{name} in {dtype:?}");
            }
        }
    }
}
