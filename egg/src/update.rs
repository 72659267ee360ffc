//! Sums fitness-weighted noise into votes, and moves the master weights by them.

use brood_es::noise::VARIANCE;
use brood_es::{Applied, Schedule, StepSeed};

use crate::recipe::Recipe;
use crate::role::Role;
use crate::settings::{Rule, Settings};
use crate::shape::{Shape, Tensor};
use crate::state::{MASTER_LIMIT, State, round_master};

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

impl Settings {
    /// The learning rate or the threshold over the run, whichever the rule has.
    pub fn schedule(&self) -> Schedule {
        match self.rule {
            Rule::Accumulate => Schedule::LinearDecay(self.rate),
            Rule::Threshold => Schedule::RisingThreshold,
        }
    }

    /// The update of a step whose whole fitness has the given [`energy`](brood_es::Fitness::energy).
    pub fn update(&self, step: u64, energy: u64) -> Update {
        let schedule = i64::from(self.schedule().at(step, self.steps).0);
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
                let shares = recipe.for_role(role);
                Move::Accumulate {
                    per_vote: own(matrix, vector) * shares.rate / 100,
                    decay: decay * shares.decay / 100,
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
