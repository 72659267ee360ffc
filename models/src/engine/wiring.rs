//! What a family builds with: a program's operations, with their weights taken by name and checked for shape.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brood_es::noise::split_mix;
use brood_kernels::llm::{Dtype, Function, MAX_WIDTH, Matrix, MatrixId, Program, RandomValues, Value, Values};

use super::checkpoint::{Checkpoint, Tensor};
use super::names::{HEAD, split_prefix};
use crate::error::{Error, Result};

/// The most numbers in a tensor that is held in `f32`, such as a norm's gains.
const MAX_VECTOR: usize = 16 * MAX_WIDTH;

pub(super) enum Weights {
    Stored(Checkpoint),
    /// Drawn at a scale that keeps activations near 1.
    Random {
        seed: u64,
        dtype: Dtype,
    },
}

pub(super) struct Wiring {
    program: Program,
    weights: Weights,
    dtype: Option<Dtype>,
    source: PathBuf,
    used: BTreeSet<String>,
    /// What the names of the layers' tensors start with.
    layers: String,
}

impl Deref for Wiring {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl DerefMut for Wiring {
    fn deref_mut(&mut self) -> &mut Program {
        &mut self.program
    }
}

impl Wiring {
    pub(super) fn new(weights: Weights, dtype: Option<Dtype>, source: &Path) -> Self {
        let (used, layers) = Default::default();
        Self { program: Program::default(), weights, dtype, source: source.into(), used, layers }
    }

    fn tensor(&self, name: &str) -> Option<&Tensor> {
        match &self.weights {
            Weights::Stored(Checkpoint(tensors)) => tensors.get(name),
            Weights::Random { .. } => None,
        }
    }

    /// The rows and columns of a stored matrix.
    pub(super) fn matrix_shape(&self, name: &str) -> Option<[usize; 2]> {
        self.tensor(name)?.shape[..].try_into().ok()
    }

    /// The names of the stored tensors.
    fn names(&self) -> impl Iterator<Item = &str> {
        let tensors = match &self.weights {
            Weights::Stored(Checkpoint(tensors)) => Some(tensors),
            Weights::Random { .. } => None,
        };
        tensors.into_iter().flat_map(|tensors| tensors.keys().map(String::as_str))
    }

    /// What the names of the text model's tensors start with. It is `usual` unless the layers are stored otherwise.
    pub(super) fn root(&mut self, usual: &str) -> Result<String> {
        let layers = self.names().map(split_prefix).filter(|(_, name)| name.starts_with("layers."));
        let roots: BTreeSet<&str> = layers.map(|(prefix, _)| prefix).collect();
        if roots.len() > 1 && !roots.contains(usual) {
            let problem = format!("the checkpoint has layers under each of {roots:?}; save one model alone");
            return Err(Error::file(&self.source, problem));
        }
        let root = if roots.contains(usual) { usual } else { roots.first().unwrap_or(&usual) }.to_owned();
        self.layers = format!("{root}layers.");
        Ok(root)
    }

    /// Declares that a checkpoint may hold a tensor that nothing needs.
    pub(super) fn ignore(&mut self, name: String) {
        self.used.insert(name);
    }

    fn values(&mut self, name: &str, shape: &[usize], deviation: f32) -> Result<Arc<dyn Values>> {
        let source = self.source.display();
        if !shape.iter().all(|side| (1..=MAX_WIDTH).contains(side)) {
            let limit = format!("each side must be from 1 to {MAX_WIDTH}");
            return Err(Error::Input(format!("{source}: the config gives {name} the shape {shape:?}, but {limit}")));
        }
        self.used.insert(name.to_owned());
        if let Weights::Random { seed, dtype } = self.weights {
            let seed = name.bytes().fold(seed, |seed, byte| split_mix(seed, byte.into()));
            return Ok(Arc::new(RandomValues { dtype, seed, deviation }));
        }
        let Some(tensor) = self.tensor(name) else {
            return Err(Error::Input(format!(
                "{source}: the checkpoint has no tensor {name}; {}",
                self.why_missing(name)
            )));
        };
        let values = tensor.values(name)?;
        if tensor.shape != shape {
            let found = &tensor.shape;
            return Err(tensor.refuse(name, format!("has the shape {found:?}, but config.json calls for {shape:?}")));
        }
        Ok(values)
    }

    fn why_missing(&self, missing: &str) -> &'static str {
        let has = |parts: &[&str]| self.names().any(|name| parts.iter().any(|part| name.contains(part)));
        if has(&[".qweight", ".weight_packed"]) {
            "it is quantised, which is not supported; use one in f32, f16 or bf16"
        } else if has(&[".experts."]) {
            "it is a mixture of experts, which is not supported; use a dense model"
        } else if has(&[".base_layer."]) {
            "it was saved with PEFT's wrappers still in it; call `merge_and_unload` before saving"
        } else if missing == HEAD {
            "it was saved without its head, which config.json does not tie to the embeddings; save it from \
             AutoModelForCausalLM"
        } else {
            "check that config.json belongs to these weights"
        }
    }

    /// The matrices that lie one under another in a tensor.
    pub(super) fn stack<const N: usize>(
        &mut self,
        name: &str,
        rows: [usize; N],
        columns: usize,
    ) -> Result<[MatrixId; N]> {
        let values = self.values(
            name,
            &[rows.into_iter().fold(0, usize::saturating_add), columns],
            (columns as f32).sqrt().recip(),
        )?;
        let dtype = self.dtype.filter(|&dtype| dtype != Dtype::F32).unwrap_or(values.dtype());
        let mut end = 0;
        Ok(rows.map(|rows| {
            let first = end;
            end += rows * columns;
            self.program.matrix(Matrix { name: name.into(), rows, columns, dtype, values: values.clone(), first })
        }))
    }

    /// A small tensor in `f32`. A random one lies near `typical`.
    pub(super) fn vector(&mut self, name: &str, shape: &[usize], typical: f32) -> Result<Vec<f32>> {
        let values = self.values(name, shape, if typical == 0.0 { 0.1 } else { 0.1 * typical.abs() })?;
        let (len, dtype) = (shape.iter().product::<usize>(), values.dtype());
        if len > MAX_VECTOR {
            return Err(Error::Input(format!("{name} has {len} numbers, but may have at most {MAX_VECTOR}")));
        }
        let mut bytes = vec![0; len * dtype.bytes()];
        values.read(0, &mut bytes).map_err(Error::from_device)?;
        let centre = if matches!(self.weights, Weights::Random { .. }) { typical } else { 0.0 };
        Ok((0..len).map(|index| centre + dtype.read(&bytes, index)).collect())
    }

    /// The module `name`, a linear layer.
    pub(super) fn linear(&mut self, name: &str, x: Value, outputs: usize, has_bias: bool) -> Result<Value> {
        let [matrix] = self.stack(&format!("{name}.weight"), [outputs], x.width())?;
        let bias = has_bias.then(|| self.vector(&format!("{name}.bias"), &[outputs], 0.0)).transpose()?;
        Ok(self.matmul(x, matrix, bias))
    }

    /// The module `name`, an RMS norm on groups of `width`.
    pub(super) fn rms_norm(&mut self, name: &str, x: Value, width: usize, epsilon: f32) -> Result<Value> {
        let gain = self.vector(&format!("{name}.weight"), &[width], 1.0)?;
        Ok(self.norm(x, gain, epsilon))
    }

    /// The same for a norm whose gain is 1 more than its weight.
    pub(super) fn zero_centered_rms_norm(&mut self, name: &str, x: Value, width: usize, epsilon: f32) -> Result<Value> {
        let weight = self.vector(&format!("{name}.weight"), &[width], 0.0)?;
        Ok(self.norm(x, weight.iter().map(|weight| 1.0 + weight).collect(), epsilon))
    }

    /// The module `name`, a gated MLP.
    pub(super) fn mlp(
        &mut self,
        name: &str,
        x: Value,
        intermediate: usize,
        function: Function,
        has_bias: bool,
    ) -> Result<Value> {
        let gate = self.linear(&format!("{name}.gate_proj"), x, intermediate, has_bias)?;
        let up = self.linear(&format!("{name}.up_proj"), x, intermediate, has_bias)?;
        let gated = self.gate(gate, function, up);
        self.linear(&format!("{name}.down_proj"), gated, x.width(), has_bias)
    }

    /// The table of embeddings and the head. A tied pair may be stored under either name, or under both.
    pub(super) fn embeddings_and_head(
        &mut self,
        table: &str,
        vocabulary: usize,
        hidden: usize,
        tied: bool,
    ) -> Result<[MatrixId; 2]> {
        let head = self.names().find(|name| split_prefix(name).1 == HEAD).unwrap_or(HEAD).to_owned();
        let stored = [table, &head].map(|name| self.tensor(name).is_some());
        let mut matrix = |name| self.stack(name, [vocabulary], hidden).map(|[matrix]| matrix);
        match stored {
            [false, true] if tied => Ok([matrix(&head)?; 2]),
            [_, false] if tied => Ok([matrix(table)?; 2]),
            _ => Ok([matrix(table)?, matrix(&head)?]),
        }
    }

    /// Warns of the layers' tensors that the config has no use for. Others, such as a vision tower's, are expected.
    pub(super) fn finish(self) -> Program {
        if let Weights::Stored(Checkpoint(tensors)) = &self.weights {
            let is_spare = |name: &&String| !self.used.contains(*name) && !name.ends_with(".inv_freq");
            let spare: Vec<_> = tensors.keys().filter(|name| name.starts_with(&self.layers)).filter(is_spare).collect();
            if let Some(first) = spare.first() {
                let (source, count) = (self.source.display(), spare.len());
                tracing::warn!(
                    "{source}: config.json has no use for {count} of the layers' tensors, such as {first:?}"
                );
            }
        }
        self.program
    }
}
