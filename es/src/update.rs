//! Sums fitness-weighted noise into votes, and moves the master weights by them.

use crate::fixed::Q16;
use crate::noise::{StepSeed, VARIANCE};
use crate::recipe::Recipe;
use crate::role::Role;
use crate::settings::{Rule, Settings};
use crate::shape::{Shape, Tensor};
use crate::state::{self, MASTER_LIMIT, State, round_master};

/// Entry `i` is the number of deviations, in Q12, that a normal variable passes on either side with probability
/// 1/(1 + i/4).
const QUANTILES: [u64; 61] = [
    0, 1038, 1764, 2318, 2763, 3132, 3447, 3721, 3963, 4178, 4373, 4550, 4712, 4861, 5000, 5129, 5249, 5362, 5469,
    5569, 5665, 5755, 5841, 5923, 6002, 6077, 6148, 6217, 6284, 6348, 6409, 6468, 6526, 6581, 6635, 6687, 6737, 6786,
    6834, 6880, 6925, 6968, 7011, 7052, 7093, 7132, 7171, 7208, 7245, 7281, 7316, 7350, 7384, 7417, 7449, 7481, 7512,
    7542, 7572, 7601, 7630,
];

/// Adds the votes of pairs `first..first + fitness.len()` to `votes`, which has an entry for each weight.
pub fn add_votes(shape: Shape, seed: StepSeed, first: u32, fitness: &[i8], votes: &mut [i64]) {
    let tensors: Vec<Tensor> = shape.tensors().map(|(_, tensor)| tensor).collect();
    let mut noise = vec![0; shape.noise_len()];
    let add = |votes: &mut [i64], factor: i8, noise: &[i8]| {
        votes.iter_mut().zip(noise).for_each(|(vote, &value)| *vote += i64::from(factor) * i64::from(value));
    };
    for (pair, &fitness) in (first..).zip(fitness).filter(|&(_, &fitness)| fitness != 0) {
        seed.fill(pair, 0, &mut noise);
        for tensor in &tensors {
            match tensor {
                Tensor::Matrix(matrix) => {
                    for (row, &a) in votes[matrix.range()].chunks_mut(matrix.columns).zip(&noise[matrix.a..]) {
                        add(row, fitness * a, &noise[matrix.b..]);
                    }
                }
                Tensor::Gain(vector) | Tensor::Bias(vector) => {
                    add(&mut votes[vector.range()], fitness, &noise[vector.e..])
                }
            }
        }
    }
}

/// A checksum that is linear in the votes: those of several workers add up, wrapping, to that of their sum.
pub fn votes_checksum(votes: &[i64]) -> u64 {
    state::digest(votes.iter().copied())
}

/// How one step's votes move the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// Master weights move in proportion to their votes, and matrices decay.
    Accumulate {
        /// Gives each role its share of the numbers below.
        recipe: Recipe,
        /// Master units per vote of a matrix, in Q24.
        matrix: i64,
        /// Master units per vote of a gain or a bias, in Q24.
        vector: i64,
        /// The share of a matrix's weight that decays, in Q24.
        decay: i64,
    },
    /// A weight moves by one when its votes pass a threshold.
    Threshold {
        /// The threshold for a matrix.
        matrix: i64,
        /// The threshold for a gain or a bias.
        vector: i64,
    },
}

/// How one step's votes move the weights of one role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// In proportion to their votes.
    Accumulate {
        /// Master units per vote, in Q24.
        per_vote: i64,
        /// The share of a weight that decays, in Q24.
        decay: i64,
    },
    /// By one, when their votes pass this.
    Threshold(i64),
}

/// What an update did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    /// The int8 weights that rose.
    pub up: u64,
    /// The int8 weights that fell.
    pub down: u64,
    /// The [`State::digest`] of the new state.
    pub digest: u64,
}

impl Settings {
    /// The schedule at a step counted from 0. Under `accumulate` it is the rate, which falls linearly to 0: the
    /// deviation of a weight's move. Under `threshold` it is the threshold, in deviations of a vote of pure noise,
    /// which such a vote passes with probability 1/(1 + 15·progress).
    pub fn schedule(&self, step: u64) -> Q16 {
        let step = step.min(self.steps - 1);
        Q16(match self.rule {
            Rule::Accumulate => u64::from(self.rate.0) * (self.steps - step) / self.steps,
            Rule::Threshold => {
                let place = step * 60 * 16 / self.steps;
                let (index, between) = (place as usize / 16, place % 16);
                QUANTILES[index] * (16 - between) + QUANTILES[index + 1] * between
            }
        } as u32)
    }

    /// The update of a step whose whole fitness has the given [`energy`](crate::Fitness::energy).
    pub fn update(&self, step: u64, energy: u64) -> Update {
        let schedule = i64::from(self.schedule(step).0);
        // The deviations of votes of pure noise. No vote is over 2¹⁴ of them, so a move stays below 2⁵⁸.
        let [matrix, vector] = [VARIANCE * VARIANCE, VARIANCE].map(|unit| (unit * energy.max(1)).isqrt() as i64);
        match self.rule {
            Rule::Accumulate => Update::Accumulate {
                recipe: self.recipe,
                matrix: (schedule << 24) / matrix,
                vector: (schedule << 24) / vector,
                decay: (schedule * i64::from(self.weight_decay.0)) >> 8,
            },
            Rule::Threshold => {
                Update::Threshold { matrix: (schedule * matrix) >> 16, vector: (schedule * vector) >> 16 }
            }
        }
    }
}

impl Update {
    /// What it does to the tensors of one role.
    pub fn of(self, role: Role) -> Move {
        let own = |matrix, vector| if role.is_matrix() { matrix } else { vector };
        match self {
            Self::Accumulate { recipe, matrix, vector, decay } => {
                let treatment = recipe.treatment(role);
                Move::Accumulate {
                    per_vote: own(matrix, vector) * treatment.rate / 100,
                    decay: decay * treatment.decay / 100,
                }
            }
            Self::Threshold { matrix, vector } => Move::Threshold(own(matrix, vector)),
        }
    }
}

impl Move {
    /// The next value of one master weight.
    #[inline]
    pub fn moved(self, master: i32, votes: i64) -> i32 {
        let master = i64::from(master);
        let change = match self {
            Self::Accumulate { per_vote, decay } => (votes.wrapping_mul(per_vote) >> 24) - ((master * decay) >> 24),
            Self::Threshold(threshold) => (i64::from(votes > threshold) - i64::from(votes < -threshold)) << 16,
        };
        (master + change).clamp((-MASTER_LIMIT).into(), MASTER_LIMIT.into()) as i32
    }
}

impl State {
    /// Moves every master weight by its entry of `votes`.
    pub fn apply(&mut self, update: Update, votes: &[i64]) -> Applied {
        let (mut up, mut down) = (0, 0);
        for (_, tensor) in self.shape().tensors() {
            let own = update.of(tensor.role());
            for (master, &votes) in self.master[tensor.range()].iter_mut().zip(&votes[tensor.range()]) {
                let before = round_master(*master);
                *master = own.moved(*master, votes);
                up += u64::from(round_master(*master) > before);
                down += u64::from(round_master(*master) < before);
            }
        }
        Applied { up, down, digest: self.digest() }
    }
}
