//! What can be known of a base without loading its weights.

use std::path::Path;

use brood_kernels::llm::Dtype;

use super::base::layer_matrices;
use crate::engine::{self, Limits, LoadOptions};
use crate::error::Result;
use crate::generate::Reader;
use crate::hub::Download;
use crate::open::{Located, locate};
use crate::options::Options;

/// A checkpoint whose files are whole and of a known family.
pub struct Inspection {
    /// It checks prompts against the context, though not against any KV pool.
    pub reader: Reader,
    /// What tuning will need on a device, for the running weights, the base and the deltas.
    pub weight_bytes: usize,
}

/// Downloads a base if need be, and reads its settings, its tokenizer and the shapes of its tensors. It opens no GPU.
pub fn inspect(name: &Path, options: &Options, progress: &mut dyn FnMut(Download<'_>)) -> Result<Inspection> {
    let options = Options { device: "cpu".into(), ..options.clone() };
    let Located { path, adapter, vocabulary, .. } = locate(name, &options, progress)?;
    let (mut program, capacity) = engine::wire(&path, &LoadOptions { adapter, ..options.for_checkpoint()? })?;
    for (id, matrix) in layer_matrices(&program) {
        let is_widened = capacity.kv_dtype == Dtype::F32 && matrix.dtype != Dtype::Int8;
        program.tune(id, 0.0, if is_widened { Dtype::F32 } else { matrix.dtype });
    }
    let limits = Limits {
        slots: 1,
        vocabulary: usize::MAX,
        context: capacity.context,
        sinks: None,
        pool_tokens: usize::MAX,
        shares_prefixes: false,
    };
    Ok(Inspection { reader: Reader::new(vocabulary, limits), weight_bytes: program.weight_bytes() })
}
