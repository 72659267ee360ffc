//! What identifies a base checkpoint, and how a run perturbs each of its matrices.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use brood_kernels::llm::{Matrix, MatrixId, Program};
use serde::{Deserialize, Serialize};

use super::directions::Directions;
use super::export::{hash_of_all, hash_of_tensor};
use super::shares::{layer_of, share};
use crate::engine::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::hub::HubId;

/// The values that are read at a time.
const PIECE: usize = 1 << 16;

/// What a run stores of its base.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Base {
    /// Of all its tensors. It is also the `weights_hash` of a run with no steps.
    pub hash: String,
    /// The hub's commit, if it came from there.
    pub commit: Option<String>,
    /// The unit of each tuned matrix's noise and learning rate, in the order of their names: its root mean square times
    /// its share.
    pub scales: Vec<f32>,
    /// There are none until they have been [fitted](super::Tuner::fit_directions).
    #[serde(default)]
    pub directions: Directions,
}

/// A hub id at the commit that a run started with. Any other name stays as it is.
pub(super) fn pinned(name: &Path, stored: Option<&Base>) -> PathBuf {
    match (HubId::parse(name), stored.and_then(|base| base.commit.as_ref())) {
        (Some(_), Some(commit)) => {
            format!("{}@{commit}", name.to_string_lossy().split('@').next().unwrap_or_default()).into()
        }
        _ => name.into(),
    }
}

/// The matrices of the layers, in the order of their names. Embeddings, the head and all vectors stay fixed.
pub(super) fn layer_matrices(program: &Program) -> Vec<(MatrixId, Matrix)> {
    let of_layers = program.matrices().filter(|(_, matrix)| layer_of(matrix).is_some());
    let mut all: Vec<_> = of_layers.map(|(id, matrix)| (id, matrix.clone())).collect();
    all.sort_by(|(_, a), (_, b)| (&a.name, a.first).cmp(&(&b.name, b.first)));
    all
}

impl Base {
    /// `name` is what the user gave, and `folder` where its files are.
    pub(super) fn identify(
        name: &Path,
        folder: &Path,
        checkpoint: Option<&Checkpoint>,
        layers: &[(MatrixId, Matrix)],
        stored: Option<&Self>,
    ) -> Result<Self> {
        let hash = match checkpoint {
            Some(checkpoint) => hash_of(checkpoint)?,
            None => "random".into(),
        };
        if let Some(stored) = stored {
            if stored.hash != hash || stored.scales.len() != layers.len() {
                let problem = format!("its weights have the hash {hash}, but the run's base has {}", stored.hash);
                return Err(Error::file(name, format!("{problem}; give the model that the run started from")));
            }
            if !stored.scales.iter().all(|scale| (0.0..f32::INFINITY).contains(scale)) {
                return Err(Error::Input("the run's stored scales are damaged".into()));
            }
            return Ok(stored.clone());
        }
        // The hub's cache names a snapshot's folder by its commit.
        let commit = HubId::parse(name).and(folder.file_name()).map(|commit| commit.to_string_lossy().into());
        let depth = layers.iter().filter_map(|(_, matrix)| layer_of(matrix)).max().map_or(0, |last| last + 1);
        let scales = in_parallel(layers, |(_, matrix)| Ok(root_mean_square(matrix)? * share(matrix, depth)))?;
        Ok(Self { hash, commit, scales, directions: Directions::default() })
    }
}

/// The `weights_hash` of the checkpoint in `folder`.
pub fn hash_of_checkpoint(folder: &Path) -> Result<String> {
    hash_of(&Checkpoint::open(folder, None)?)
}

fn hash_of(checkpoint: &Checkpoint) -> Result<String> {
    let tensors: Vec<_> = checkpoint.0.iter().collect();
    Ok(hash_of_all(&in_parallel(&tensors, |(name, tensor)| Ok(hash_of_tensor(name, tensor, &tensor.read(name)?)))?))
}

/// Its terms are added in a fixed order, so every machine gets the same bits.
fn root_mean_square(matrix: &Matrix) -> Result<f32> {
    let (len, dtype) = (matrix.rows * matrix.columns, matrix.values.dtype());
    let (mut bytes, mut total) = (Vec::new(), 0.0);
    for start in (0..len).step_by(PIECE) {
        bytes.resize(PIECE.min(len - start) * dtype.bytes(), 0);
        matrix.values.read(matrix.first + start, &mut bytes).map_err(Error::from_device)?;
        total += dtype.sum_of_squares(&bytes);
    }
    let rms = (total / len as f64).sqrt() as f32;
    if !rms.is_finite() {
        return Err(Error::Input(format!("{} holds a number that is not finite; download it again", matrix.name)));
    }
    Ok(rms)
}

/// Maps on all cores, and keeps the order.
pub(super) fn in_parallel<T: Sync, U: Send>(items: &[T], map: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        indices.map_while(|index| Some((index, map(items.get(index)?)))).collect::<Vec<_>>()
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(16);
    let mut results = Vec::new();
    std::thread::scope(|scope| {
        for thread in (0..threads).map(|_| scope.spawn(work)).collect::<Vec<_>>() {
            results.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
