//! The arithmetic of fine-tuning by evolution strategies, which every back end must follow.
//!
//! A *member* reads each tuned matrix `W` as `W ± σ·a·bᵀ`. So a population is one batch through the model's own GEMMs:
//! `y = W·x ± σ·a·(b·x)`. `a` is *noise*: odd integers within ±31 that depend only on the step's seed, the pair, and the
//! matrix's name. `b` is such noise plus the *direction* of the matrix's input, which is the same for a whole run.
//!
//! A step's *votes* for a matrix are `Σ fitness·a·bᵀ` over its pairs. They move a 16-bit *delta* for each weight, and
//! the weight is its base value plus a power of two times that delta. All of this is integer arithmetic or single IEEE
//! operations, so every device ends with the same bits.

use std::collections::HashMap;
use std::ops::Range;

use brood_es::StepSeed;
use brood_es::noise::{GOLDEN, VARIANCE, split_mix};

use super::op::Op;
use super::pass::RowNoise;
use super::{Matrix, MatrixId, Program};

/// A matrix's scale is from 2¹³ to 2¹⁴ units of delta. So a delta reaches at least twice that size, and a
/// step at a learning rate of 0.001 still moves it by 8 units or more.
const UNIT_BITS: u32 = 13;
/// The fractional bits of [`DeltaStep`]'s factors.
const STEP_BITS: u32 = 32;
/// The most pairs in a step. Their votes then fit 32 bits.
pub const MAX_PAIRS: u32 = 1 << 17;
/// A direction's values are within plus and minus this, so that with their noise they fit 8 bits.
pub const MAX_DIRECTION: i8 = 96;
/// Each direction is padded with zeros to a multiple of this, so that a back end may read whole tiles of it.
pub(super) const DIRECTION_ALIGNMENT: usize = 256;

/// One of the two members of an antithetic pair.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    /// The step's seed.
    pub seed: StepSeed,
    /// The number of its pair.
    pub pair: u32,
    /// The deviation of a weight's perturbation where the direction is 0, as a share of its matrix's scale. It is
    /// negative for the pair's second member.
    pub noise: f32,
}

impl Member {
    /// Word `i` of a noise vector with some key is `split_mix(stream + key, i)`.
    pub(super) fn stream(seed: StepSeed, pair: u32) -> u64 {
        seed.0.wrapping_add((u64::from(pair) << 32).wrapping_mul(GOLDEN))
    }

    /// A weight is perturbed by `amplitude · scale · a · b`.
    pub fn amplitude(&self) -> f32 {
        self.noise / VARIANCE as f32
    }

    pub(super) fn row_noise(&self) -> RowNoise {
        RowNoise { stream: Self::stream(self.seed, self.pair), amplitude: self.amplitude() }
    }
}

/// Fills `values` with a noise vector from index `start` on. Both are multiples of 8.
#[inline(always)]
pub(super) fn fill_noise(stream: u64, key: u64, start: usize, values: &mut [i8]) {
    StepSeed(stream.wrapping_add(key)).fill(0, start, values);
}

/// The same for a `b`. `directions` are [those of all inputs](TunedInput::padded).
#[inline(always)]
pub(super) fn fill_b(stream: u64, input: &TunedInput, directions: &[i8], start: usize, values: &mut [i8]) {
    fill_noise(stream, input.key, start, values);
    for (value, direction) in values.iter_mut().zip(&directions[input.padded()][start..]) {
        *value += direction;
    }
}

/// One step's change to the deltas.
#[derive(Clone, Debug)]
pub struct Update {
    /// The step's seed.
    pub seed: StepSeed,
    /// The pairs whose fitness is not 0, each with that fitness, which is within ±4.
    pub voters: Vec<(u32, i8)>,
    /// The deviation of a weight's move, in the same sense as [`Member::noise`]. It is from 0 to 1.
    pub learning_rate: f64,
    /// The share of each delta that is taken away. It is from 0 to 1.
    pub decay: f64,
}

/// What an [`Update`] does to the deltas of one matrix, as `DeltaStep` in `update.cu`. Both factors are in Q32.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DeltaStep {
    keep: i64,
    per_vote: i64,
}

impl DeltaStep {
    /// The move and the decay are added before the one rounding, so a decay of under half a unit still acts on average.
    #[inline(always)]
    pub fn apply(self, delta: i16, votes: i32) -> i16 {
        let wide = i64::from(delta) * self.keep + i64::from(votes) * self.per_vote;
        ((wide + (1 << (STEP_BITS - 1))) >> STEP_BITS).clamp(-32767, 32767) as i16
    }
}

/// A value that tuned matrices multiply. They share a `b`, so that one `b·x` serves them all.
#[derive(Clone, Copy, Debug, Default)]
pub struct TunedInput {
    /// Its place among a program's tuned inputs. They are in the order of their keys, which outlasts any change of wiring.
    pub index: usize,
    /// The numbers in one of its rows.
    pub width: usize,
    /// Of the noise in its `b`.
    pub(super) key: u64,
    direction_start: usize,
}

impl TunedInput {
    /// Where its direction and that one's padding lie, when those of all inputs follow one another.
    pub(super) fn padded(&self) -> Range<usize> {
        self.direction_start..self.direction_start + self.width.next_multiple_of(DIRECTION_ALIGNMENT)
    }
}

/// A matrix that is tuned.
#[derive(Clone)]
pub struct TunedMatrix {
    /// Its place in its program.
    pub id: MatrixId,
    /// Its base values.
    pub matrix: Matrix,
    /// The unit of its noise and its learning rate, which follows the size of those.
    pub scale: f32,
    /// What it multiplies.
    pub input: TunedInput,
    pub(super) a_key: u64,
}

impl TunedMatrix {
    /// An entry for each of a program's matrices, and the inputs of those that are tuned. A key comes from a name, and
    /// so outlasts any change of wiring.
    pub(super) fn all(program: &Program) -> (Vec<Option<Self>>, Vec<TunedInput>) {
        let mut readers = HashMap::<usize, Vec<Self>>::new();
        for node in &program.nodes {
            let Op::Linear { x, matrix: id, .. } = node.op else { continue };
            let Some(&scale) = program.tuned.get(&id.0) else { continue };
            assert!(!node.in_head, "the head is not tuned");
            let matrix = program.matrices[id.0].clone();
            let hash = blake3::hash(format!("{}@{}", matrix.name, matrix.first).as_bytes());
            let a_key = u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]);
            readers.entry(x.index).or_default().push(Self { id, matrix, scale, input: TunedInput::default(), a_key });
        }
        let b_key = |readers: &[Self]| split_mix(readers.iter().map(|reader| reader.a_key).min().unwrap_or(0), 1);
        let mut groups = Vec::from_iter(readers.into_values());
        groups.sort_by_key(|readers| b_key(readers));

        let mut tuned = vec![None; program.matrices.len()];
        let mut inputs: Vec<TunedInput> = Vec::new();
        for (index, readers) in groups.into_iter().enumerate() {
            let direction_start = inputs.last().map_or(0, |last| last.padded().end);
            let input = TunedInput { index, width: readers[0].matrix.columns, key: b_key(&readers), direction_start };
            inputs.push(input);
            for reader in readers {
                let entry = &mut tuned[reader.id.0];
                assert!(entry.replace(Self { input, ..reader }).is_none(), "one linear layer uses a tuned matrix");
            }
        }
        (tuned, inputs)
    }

    /// A pair's `a`, with a value for each row, and the noise in its `b`, with one for each column.
    pub fn noise(&self, seed: StepSeed, pair: u32) -> [Vec<i8>; 2] {
        [(self.a_key, self.matrix.rows), (self.input.key, self.matrix.columns)].map(|(key, len)| {
            let mut values = vec![0; len.next_multiple_of(8)];
            fill_noise(Member::stream(seed, pair), key, 0, &mut values);
            values.truncate(len);
            values
        })
    }

    /// What a delta of 1 adds to a weight.
    pub fn unit(&self) -> f32 {
        let exponent = (self.scale.to_bits() >> 23).max(UNIT_BITS + 1) - UNIT_BITS;
        f32::from_bits(exponent << 23)
    }

    /// Its share of an update. Votes of pure noise have a deviation of `VARIANCE · √Σ fitness²`.
    pub fn step(&self, update: &Update) -> DeltaStep {
        const ONE: f64 = (1u64 << STEP_BITS) as f64;
        let energy: u64 = update.voters.iter().map(|&(_, fitness)| (fitness * fitness) as u64).sum();
        let deviation = VARIANCE as f64 * (energy.max(1) as f64).sqrt();
        let units = update.learning_rate * f64::from(self.scale) / f64::from(self.unit());
        DeltaStep { keep: ((1.0 - update.decay) * ONE) as i64, per_vote: (units / deviation * ONE) as i64 }
    }

    /// A digest of deltas is the wrapping sum of each times its row's and its column's factor. Both are odd, so any one
    /// changed delta changes it.
    pub fn row_digest_factor(&self, row: usize) -> u64 {
        split_mix(self.a_key, row as u64) | 1
    }

    /// See [`Self::row_digest_factor`].
    #[inline(always)]
    pub fn column_digest_factor(column: usize) -> i32 {
        split_mix(0, column as u64) as i32 | 1
    }

    /// Adds its deltas to its values, within the bytes of the whole tensor as that is stored.
    pub fn add_deltas(&self, deltas: &[i16], tensor: &mut [u8]) {
        let (dtype, unit) = (self.matrix.values.dtype(), self.unit());
        let own = &mut tensor[self.matrix.first * dtype.bytes()..][..deltas.len() * dtype.bytes()];
        let mut numbers = vec![0.0; deltas.len()];
        dtype.read_all(own, &mut numbers);
        dtype.write_all(own, numbers.into_iter().zip(deltas).map(|(base, &delta)| tuned_weight(base, unit, delta)));
    }
}

/// A weight in `f32`, which is then rounded to the format that it runs or is stored in. The product is exact. A delta
/// of 0 gives the base's own bits, even those of −0.
#[inline(always)]
pub fn tuned_weight(base: f32, unit: f32, delta: i16) -> f32 {
    if delta == 0 { base } else { base + unit * f32::from(delta) }
}
