//! A model's size, and where each tensor lies among its weights and in a pair's noise.

use std::fmt;
use std::ops::Range;

use brood_es::{SettingsError, within};
use serde::{Deserialize, Serialize};

use crate::role::Role;

/// EGG reads and predicts bytes.
pub const VOCABULARY: usize = 256;

/// The width and depth of an EGG model, within the format's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Shape {
    hidden: usize,
    layers: usize,
}

#[derive(Deserialize)]
struct Unchecked {
    hidden: u64,
    layers: u64,
}

impl TryFrom<Unchecked> for Shape {
    type Error = SettingsError;

    fn try_from(shape: Unchecked) -> Result<Self, SettingsError> {
        Self::new(shape.hidden, shape.layers)
    }
}

/// A matrix stored as [rows, columns]. A pair perturbs it by ±`a`·`b`ᵀ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// What it is for.
    pub role: Role,
    /// Index of its first weight.
    pub at: usize,
    /// Outputs; for the embedding, bytes.
    pub rows: usize,
    /// Inputs; for the embedding, channels.
    pub columns: usize,
    /// Where `a`, a value per row, starts in the pair's noise.
    pub a: usize,
    /// Where `b`, a value per column, starts in the pair's noise.
    pub b: usize,
}

impl Matrix {
    /// Its indices among the model's weights.
    pub fn range(&self) -> Range<usize> {
        self.at..self.at + self.rows * self.columns
    }

    /// The right shift that brings its outputs back to the range of int8: 4 + ⌈log2(columns) / 2⌉.
    pub fn shift(&self) -> u32 {
        4 + self.columns.next_power_of_two().ilog2().div_ceil(2)
    }
}

/// A gain or a bias per channel. A pair perturbs it by ±`e`, scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector {
    /// What it is for.
    pub role: Role,
    /// Index of its first weight.
    pub at: usize,
    /// The model's width.
    pub len: usize,
    /// Where `e` starts in the pair's noise.
    pub e: usize,
}

impl Vector {
    /// Its indices among the model's weights.
    pub fn range(&self) -> Range<usize> {
        self.at..self.at + self.len
    }
}

/// Either kind of tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tensor {
    /// A matrix.
    Matrix(Matrix),
    /// A norm's gains.
    Gain(Vector),
    /// A gate's biases.
    Bias(Vector),
}

impl Tensor {
    /// What it is for.
    pub fn role(&self) -> Role {
        match self {
            Self::Matrix(matrix) => matrix.role,
            Self::Gain(vector) | Self::Bias(vector) => vector.role,
        }
    }

    /// Its indices among the model's weights.
    pub fn range(&self) -> Range<usize> {
        match self {
            Self::Matrix(matrix) => matrix.range(),
            Self::Gain(vector) | Self::Bias(vector) => vector.range(),
        }
    }

    /// Its dimensions in a model file.
    pub fn dimensions(&self) -> Vec<usize> {
        match self {
            Self::Matrix(matrix) => vec![matrix.rows, matrix.columns],
            Self::Gain(vector) | Self::Bias(vector) => vec![vector.len],
        }
    }
}

/// One layer's tensors. `wf` and `uf` share their `a`, as do `wh` and `uh`: each two are one matrix over the input
/// and the state side by side, and get one rank-1 perturbation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    /// Gains of the norm before the GRU.
    pub gru_norm: Vector,
    /// Biases of the gate.
    pub bf: Vector,
    /// Biases of the candidate state.
    pub bh: Vector,
    /// Input to gate.
    pub wf: Matrix,
    /// State to gate.
    pub uf: Matrix,
    /// Input to candidate.
    pub wh: Matrix,
    /// Gated state to candidate.
    pub uh: Matrix,
    /// Gains of the norm before the MLP.
    pub mlp_norm: Vector,
    /// The MLP's widening, by four.
    pub up: Matrix,
    /// The MLP's narrowing.
    pub down: Matrix,
}

/// Hands out consecutive offsets among the weights and in the noise.
struct Offsets {
    weight: usize,
    noise: usize,
}

fn take(next: &mut usize, len: usize) -> usize {
    *next += len;
    *next - len
}

impl Offsets {
    fn vector(&mut self, role: Role, len: usize) -> Vector {
        Vector { role, at: take(&mut self.weight, len), len, e: take(&mut self.noise, len) }
    }

    fn matrix(&mut self, role: Role, rows: usize, columns: usize) -> Matrix {
        let a = take(&mut self.noise, rows);
        let b = take(&mut self.noise, columns);
        Matrix { role, at: take(&mut self.weight, rows * columns), rows, columns, a, b }
    }

    fn beside(&mut self, role: Role, left: Matrix) -> Matrix {
        Matrix { role, at: take(&mut self.weight, left.range().len()), b: take(&mut self.noise, left.columns), ..left }
    }
}

impl Shape {
    /// The widest model that the format allows.
    pub const MAX_HIDDEN: u64 = 2048;
    /// Keeps a weight's index, and an index into a pair's noise, within 32 bits.
    pub const MAX_PARAMETERS: u64 = (1 << 31) - 1;

    /// Checks a width and a depth.
    pub fn new(hidden: u64, layers: u64) -> Result<Self, SettingsError> {
        within("hidden", hidden, 32, Self::MAX_HIDDEN)?;
        if !hidden.is_multiple_of(32) {
            return Err(SettingsError::new(format!("hidden is {hidden}, but must be a multiple of 32")));
        }
        let stem = Self { hidden: hidden as usize, layers: 0 };
        let most = (Self::MAX_PARAMETERS - stem.parameters() as u64) / stem.layer_parameters() as u64;
        within("layers", layers, 1, most)?;
        Ok(Self { layers: layers as usize, ..stem })
    }

    /// Channels of the residual stream; a multiple of 32.
    pub fn hidden(self) -> usize {
        self.hidden
    }

    /// The number of layers.
    pub fn layers(self) -> usize {
        self.layers
    }

    /// The number of weights.
    pub fn parameters(self) -> usize {
        self.before_layer(self.layers).weight
    }

    /// The number of values in one pair's noise. Every tensor's part starts at a multiple of 32.
    pub fn noise_len(self) -> usize {
        self.before_layer(self.layers).noise
    }

    /// Multiply-adds in the linear layers for one token, without the perturbation.
    pub fn macs_per_token(self) -> u64 {
        (self.hidden * (12 * self.hidden * self.layers + VOCABULARY)) as u64
    }

    /// The embedding, [256, hidden].
    pub fn embedding(self) -> Matrix {
        self.stem().0
    }

    /// The gains of the last norm.
    pub fn head_norm(self) -> Vector {
        self.stem().1
    }

    /// The head, [256, hidden].
    pub fn head(self) -> Matrix {
        self.stem().2
    }

    /// The tensors of a layer, counted from 0.
    pub fn layer(self, index: usize) -> Layer {
        let hidden = self.hidden;
        let mut offsets = self.before_layer(index);
        let [gru_norm, bf, bh] = [Role::GruNorm, Role::Bf, Role::Bh].map(|role| offsets.vector(role, hidden));
        let wf = offsets.matrix(Role::Wf, hidden, hidden);
        let uf = offsets.beside(Role::Uf, wf);
        let wh = offsets.matrix(Role::Wh, hidden, hidden);
        let uh = offsets.beside(Role::Uh, wh);
        let mlp_norm = offsets.vector(Role::MlpNorm, hidden);
        let up = offsets.matrix(Role::Up, 4 * hidden, hidden);
        let down = offsets.matrix(Role::Down, hidden, 4 * hidden);
        Layer { gru_norm, bf, bh, wf, uf, wh, uh, mlp_norm, up, down }
    }

    /// Every tensor with its name in a model file, in the order of the weights.
    pub fn tensors(self) -> impl Iterator<Item = (String, Tensor)> {
        let stem = [
            ("embedding", Tensor::Matrix(self.embedding())),
            ("head_norm", Tensor::Gain(self.head_norm())),
            ("head", Tensor::Matrix(self.head())),
        ];
        let layers = (0..self.layers).flat_map(move |index| {
            let layer = self.layer(index);
            [
                ("gru_norm", Tensor::Gain(layer.gru_norm)),
                ("gru.bf", Tensor::Bias(layer.bf)),
                ("gru.bh", Tensor::Bias(layer.bh)),
                ("gru.wf", Tensor::Matrix(layer.wf)),
                ("gru.uf", Tensor::Matrix(layer.uf)),
                ("gru.wh", Tensor::Matrix(layer.wh)),
                ("gru.uh", Tensor::Matrix(layer.uh)),
                ("mlp_norm", Tensor::Gain(layer.mlp_norm)),
                ("mlp.up", Tensor::Matrix(layer.up)),
                ("mlp.down", Tensor::Matrix(layer.down)),
            ]
            .map(|(name, tensor)| (format!("layers.{index}.{name}"), tensor))
        });
        stem.into_iter().map(|(name, tensor)| (name.to_owned(), tensor)).chain(layers)
    }

    fn stem(self) -> (Matrix, Vector, Matrix, Offsets) {
        let mut offsets = Offsets { weight: 0, noise: 0 };
        let embedding = offsets.matrix(Role::Embedding, VOCABULARY, self.hidden);
        let head_norm = offsets.vector(Role::HeadNorm, self.hidden);
        (embedding, head_norm, offsets.matrix(Role::Head, VOCABULARY, self.hidden), offsets)
    }

    fn layer_parameters(self) -> usize {
        (12 * self.hidden + 4) * self.hidden
    }

    fn before_layer(self, index: usize) -> Offsets {
        let stem = self.stem().3;
        Offsets { weight: stem.weight + index * self.layer_parameters(), noise: stem.noise + index * 20 * self.hidden }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}", self.layers, self.hidden)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn assert_tile(parts: BTreeSet<(usize, usize)>, total: usize) {
        let end = parts.into_iter().fold(0, |next, (start, len)| {
            assert_eq!(start, next);
            start + len
        });
        assert_eq!(end, total);
    }

    #[test]
    fn tensors_tile_the_weights_and_the_noise() {
        let shape = Shape::new(96, 3).unwrap();
        assert_tile(shape.tensors().map(|(_, t)| (t.range().start, t.range().len())).collect(), shape.parameters());
        let noise = shape.tensors().flat_map(|(_, tensor)| match tensor {
            Tensor::Matrix(m) => vec![(m.a, m.rows), (m.b, m.columns)],
            Tensor::Gain(v) | Tensor::Bias(v) => vec![(v.e, v.len)],
        });
        assert_tile(noise.collect(), shape.noise_len());
    }

    #[test]
    fn shifts_follow_the_format() {
        let shift = |hidden| Shape::new(hidden, 1).unwrap().head().shift();
        assert_eq!([32, 64, 96, 128, 256, 288, 1024, 1056, 2048].map(shift), [7, 7, 8, 8, 8, 9, 9, 10, 10]);
    }

    #[test]
    fn sizes_outside_the_format_are_refused() {
        for (hidden, layers) in [(0, 1), (48, 1), (2080, 1), (64, 0), (2048, 43), (32, u64::MAX)] {
            assert!(Shape::new(hidden, layers).is_err(), "{layers} × {hidden}");
        }
    }
}
