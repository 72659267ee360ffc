//! The number that a run is judged by, such as a loss or a reward.

use std::iter::Sum;
use std::ops::RangeInclusive;

use serde::Serialize;

/// Which way is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// Lower, as for a loss.
    Minimize,
    /// Higher, as for a reward.
    Maximize,
}

/// A task's objective. It is the mean of some *terms*, such as the loss of each predicted byte.
///
/// It is only reported. What reaches the weights is the advantages, which a worker derives from it.
#[derive(Clone, Debug, PartialEq)]
pub struct Objective {
    /// For people, and in Prometheus's and TensorBoard's names: `loss`.
    pub name: &'static str,
    /// For people: `bits per byte`. Empty if it has none.
    pub unit: &'static str,
    /// What follows `train_` and `valid_` in the keys of JSON files: `bits_per_byte`.
    pub key: &'static str,
    /// Which way is better.
    pub direction: Direction,
    /// Workers count terms in parts of the unit, this many to one.
    pub scale: f64,
    /// The values that one term can have, in those parts.
    pub term_range: RangeInclusive<f64>,
    /// The terms of both members of a pair in a training step.
    pub terms_per_pair: u64,
}

/// Some terms of an objective, added up. Whole sums below 2⁵³ are exact, and so the same in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Total {
    /// In parts of the unit, as [`Objective::scale`] says. It may be negative.
    pub sum: f64,
    /// The number of terms.
    pub count: u64,
}

impl Sum for Total {
    fn sum<I: Iterator<Item = Self>>(totals: I) -> Self {
        totals.fold(Self::default(), |all, next| Self {
            sum: all.sum + next.sum,
            count: all.count.saturating_add(next.count),
        })
    }
}

impl Objective {
    /// The key of the population's mean in a training step.
    pub fn train_key(&self) -> String {
        format!("train_{}", self.key)
    }

    /// The key of the score on held-out data.
    pub fn valid_key(&self) -> String {
        format!("valid_{}", self.key)
    }

    /// The key of the first state's score on held-out data.
    pub fn base_key(&self) -> String {
        format!("base_valid_{}", self.key)
    }

    /// The total of some `pairs` of a training step whose terms add up to `sum`.
    pub fn total_of_pairs(&self, sum: f64, pairs: u64) -> Total {
        Total { sum, count: pairs * self.terms_per_pair }
    }

    /// Whether so many terms can add up to that.
    pub fn is_possible(&self, total: Total) -> bool {
        let count = total.count as f64;
        total.sum.is_finite() && (count * self.term_range.start()..=count * self.term_range.end()).contains(&total.sum)
    }

    /// The mean term, in the objective's unit.
    pub fn mean(&self, total: Total) -> f64 {
        total.sum / self.scale / total.count.max(1) as f64
    }
}
