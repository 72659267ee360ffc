//! A model's int8 weights, and the training state that they are rounded from.

use brood_es::digest;
use brood_es::noise::split_mix;

use crate::recipe::Recipe;
use crate::shape::{Matrix, Shape, Tensor};

/// Master weights stop where their rounding would leave ±127.
pub(crate) const MASTER_LIMIT: i32 = 127 << 16;

/// Why some weights or bytes are not a model or a state.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StateError {
    /// There are too many or too few weights for the shape.
    #[error("a model of {shape} has {} weights, but there are {found}", shape.parameters())]
    Count {
        /// The stated shape.
        shape: Shape,
        /// The weights given.
        found: usize,
    },
    /// A weight is outside ±127.
    #[error("tensor {0} holds a weight outside ±127")]
    Range(String),
    /// The bytes do not start like a state, or end inside a weight.
    #[error("not a brood training state")]
    Malformed,
    /// A later release wrote the bytes.
    #[error("the training state has format version {0}, which needs a newer brood")]
    Version(u32),
}

fn check<T>(shape: Shape, weights: &[T], in_range: impl Fn(&T) -> bool) -> Result<(), StateError> {
    if weights.len() != shape.parameters() {
        return Err(StateError::Count { shape, found: weights.len() });
    }
    for (name, tensor) in shape.tensors() {
        if !weights[tensor.range()].iter().all(&in_range) {
            return Err(StateError::Range(name));
        }
    }
    Ok(())
}

/// An EGG model: int8 weights within ±127, in the order of [`Shape::tensors`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Model {
    shape: Shape,
    weights: Vec<i8>,
}

impl Model {
    /// Checks the number and the range of the weights.
    pub fn new(shape: Shape, weights: Vec<i8>) -> Result<Self, StateError> {
        check(shape, &weights, |&weight| weight != i8::MIN)?;
        Ok(Self { shape, weights })
    }

    /// Its width and depth.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// All weights.
    pub fn weights(&self) -> &[i8] {
        &self.weights
    }

    /// One row of a matrix.
    pub fn row(&self, matrix: Matrix, row: usize) -> &[i8] {
        &self.weights[matrix.at + row * matrix.columns..][..matrix.columns]
    }
}

/// The int8 weight of a Q16 master weight.
#[inline]
pub const fn round_master(master: i32) -> i8 {
    ((master + 32768) >> 16) as i8
}

/// All that one step hands to the next: a Q16 master weight for each weight of the model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    shape: Shape,
    pub(crate) master: Vec<i32>,
}

impl State {
    const MAGIC: [u8; 8] = *b"eggstate";
    const VERSION: u32 = 1;

    /// Checks the number and the range of the master weights.
    pub fn new(shape: Shape, master: Vec<i32>) -> Result<Self, StateError> {
        check(shape, &master, |weight| (-MASTER_LIMIT..=MASTER_LIMIT).contains(weight))?;
        Ok(Self { shape, master })
    }

    /// A new run's state under recipe 1: matrices uniform within ±15, gains of 16 and no biases.
    pub fn initial(shape: Shape, seed: u64) -> Self {
        Self::random(Recipe::One, shape, seed)
    }

    pub(crate) fn random(recipe: Recipe, shape: Shape, seed: u64) -> Self {
        let stream = split_mix(seed, 1);
        let mut master = Vec::with_capacity(shape.parameters());
        for (_, tensor) in shape.tensors() {
            let init = recipe.for_role(tensor.role()).init;
            master.extend(tensor.range().map(|index| match tensor {
                Tensor::Matrix(_) => ((((split_mix(stream, index as u64) % 31) as i32 - 15) * init) << 16) / 15,
                Tensor::Gain(_) | Tensor::Bias(_) => init << 16,
            }));
        }
        Self { shape, master }
    }

    /// The state whose master weights are exactly a model's weights.
    pub fn from_model(model: &Model) -> Self {
        Self { shape: model.shape, master: model.weights.iter().map(|&weight| i32::from(weight) << 16).collect() }
    }

    /// The model's width and depth.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The master weights, in the order of [`Shape::tensors`].
    pub fn master(&self) -> &[i32] {
        &self.master
    }

    /// The rounded weights.
    pub fn model(&self) -> Model {
        Model { shape: self.shape, weights: self.master.iter().map(|&master| round_master(master)).collect() }
    }

    /// A wrapping sum of the master weights, each mixed with its index. Devices can take it in any order.
    pub fn digest(&self) -> u64 {
        digest(self.master.iter().map(|&master| master.into()))
    }

    /// A magic string, then the version, the width, the depth and the master weights as little-endian 32-bit words.
    pub fn to_bytes(&self) -> Vec<u8> {
        let header = [Self::VERSION, self.shape.hidden() as u32, self.shape.layers() as u32];
        let mut bytes = Vec::with_capacity(Self::MAGIC.len() + 4 * (header.len() + self.master.len()));
        bytes.extend(Self::MAGIC);
        bytes.extend(header.iter().flat_map(|word| word.to_le_bytes()));
        bytes.extend(self.master.iter().flat_map(|word| word.to_le_bytes()));
        bytes
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, StateError> {
        let words = bytes.strip_prefix(&Self::MAGIC).ok_or(StateError::Malformed)?.as_chunks::<4>();
        let ([version, hidden, layers, master @ ..], []) = words else { return Err(StateError::Malformed) };
        let [version, hidden, layers] = [*version, *hidden, *layers].map(u32::from_le_bytes);
        if version != Self::VERSION {
            return Err(StateError::Version(version));
        }
        let shape = Shape::new(hidden.into(), layers.into()).map_err(|_| StateError::Malformed)?;
        Self::new(shape, master.iter().map(|&word| i32::from_le_bytes(word)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state() -> State {
        State::initial(Shape::new(32, 2).unwrap(), 5)
    }

    #[test]
    fn bytes_read_back_and_damage_is_named() {
        let bytes = state().to_bytes();
        assert_eq!(State::from_bytes(&bytes), Ok(state()));
        assert_eq!(State::from_bytes(&bytes[..bytes.len() - 1]), Err(StateError::Malformed));
        assert!(matches!(State::from_bytes(&bytes[..bytes.len() - 4]), Err(StateError::Count { .. })));
        let with = |at: usize, byte: u8| State::from_bytes(&[&bytes[..at], &[byte], &bytes[at + 1..]].concat());
        assert_eq!(with(8, 2), Err(StateError::Version(2)));
        assert_eq!(with(23, 0x40), Err(StateError::Range("embedding".into())));
    }

    #[test]
    fn a_weight_of_minus_128_is_refused() {
        let mut weights = state().model().weights;
        *weights.last_mut().unwrap() = -128;
        assert_eq!(Model::new(state().shape, weights), Err(StateError::Range("layers.1.mlp.down".into())));
    }

    #[test]
    fn the_digest_sees_a_flipped_bit_and_a_swap() {
        let mut flipped = state();
        let mut swapped = state();
        flipped.master[9] ^= 1;
        swapped.master.swap(0, state().shape.head_norm().at);
        assert_ne!(flipped.digest(), state().digest());
        assert_ne!(swapped.digest(), state().digest());
    }
}
