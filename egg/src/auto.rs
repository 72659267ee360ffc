//! The preset `auto`: a shape, a population and a window that suit a budget, a fleet and a corpus.
//!
//! `docs/training.md` states the rule, and `docs/performance.md` the runs that it was fitted to.

use brood_es::{MAX_POPULATION, Q16};

use crate::shape::Shape;

/// Pairs of a budget, in multiply-adds, and the width that is best from there on. One layer is best at every budget
/// that has been tried.
const WIDTHS: [(f64, u64); 5] = [(0.0, 32), (1e14, 64), (3e15, 96), (2e16, 128), (4e18, 256)];

/// A model may have one weight for so many bytes of its corpus, lest it learn them by heart.
const BYTES_PER_WEIGHT: u64 = 8;

/// What a token costs besides its GEMMs, in multiply-adds of the same duration.
const CPU_TOKEN_OVERHEAD: f64 = 13e3;
const GPU_TOKEN_OVERHEAD: f64 = 125e3;

const CPU_WINDOW: u64 = 32;
const GPU_WINDOW: u64 = 128;
/// By default every GPU sums every pair's votes, which takes it as long as six tokens. With this much window for each
/// GPU, that is about a third of the forward pass.
const WINDOW_PER_GPU: u64 = 8;
const MAX_WINDOW: u64 = 1024;

/// The weight decay times the steps.
const TOTAL_DECAY: f64 = 0.2;

/// What a calibration has found of the workers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fleet {
    multiply_adds_per_second: f64,
    gpus: u64,
    /// The members that fill every GPU once.
    full_population: u64,
}

impl Fleet {
    /// From its speed on a model of some `shape`, and the granule of each of its GPUs.
    pub fn measured(shape: Shape, tokens_per_second: f64, gpu_granules: &[u32]) -> Self {
        let full_population = gpu_granules.iter().map(|&pairs| 2 * u64::from(pairs)).sum();
        let fleet = Self { multiply_adds_per_second: 0.0, gpus: gpu_granules.len() as u64, full_population };
        Self { multiply_adds_per_second: tokens_per_second * fleet.token_cost(shape), ..fleet }
    }

    fn token_cost(&self, shape: Shape) -> f64 {
        shape.macs_per_token() as f64 + if self.gpus > 0 { GPU_TOKEN_OVERHEAD } else { CPU_TOKEN_OVERHEAD }
    }

    /// The tokens that a budget gives a model of some `shape`.
    pub(crate) fn tokens(&self, budget: Budget, shape: Shape) -> f64 {
        match budget {
            Budget::Seconds(seconds) => seconds * self.multiply_adds_per_second / self.token_cost(shape),
            Budget::Tokens(tokens) => tokens as f64,
        }
    }

    /// The widest model that the budget can train and the corpus can fill.
    pub fn shape(&self, budget: Budget, corpus_bytes: u64) -> Shape {
        let mut shapes = WIDTHS.map(|(work, hidden)| (work, Shape::new(hidden, 1).expect("each width is valid")));
        shapes.reverse();
        let suits = |&(least_work, shape): &(f64, Shape)| {
            self.tokens(budget, shape) * self.token_cost(shape) >= least_work
                && shape.parameters() as u64 * BYTES_PER_WEIGHT <= corpus_bytes
        };
        shapes.into_iter().find(suits).unwrap_or(shapes[shapes.len() - 1]).1
    }

    pub(crate) fn window(&self, corpus_bytes: u64) -> u64 {
        let window = match self.gpus {
            0 => CPU_WINDOW,
            gpus => (gpus * WINDOW_PER_GPU).next_power_of_two().clamp(GPU_WINDOW, MAX_WINDOW),
        };
        window.min(corpus_bytes / 2).max(1)
    }

    /// The population that spends so many `tokens` in the best number of steps: a power of two on CPUs, and on GPUs a
    /// multiple of what fills them.
    pub(crate) fn population(&self, tokens: f64, window: u64) -> u64 {
        let steps = 1500.0 * (tokens / 1e8).powf(0.1);
        let members = (tokens / steps / window as f64).clamp(64.0, MAX_POPULATION as f64);
        match self.full_population {
            0 => 1 << members.log2().round() as u32,
            full => (full * (members as u64 / full).max(1)).min(MAX_POPULATION),
        }
    }
}

/// What a run may spend.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Budget {
    Seconds(f64),
    Tokens(u64),
}

/// Long runs need less decay in each step. A run too short to learn much gets that of 500 steps.
pub(crate) fn weight_decay(steps: u64) -> Q16 {
    Q16((TOTAL_DECAY * 65536.0 / steps.max(500) as f64).round() as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOOKS: u64 = 14_000_000;

    fn h100s(count: usize) -> Fleet {
        Fleet::measured(Shape::new(128, 1).unwrap(), 1.6e9 * count as f64, &vec![8448; count])
    }

    #[test]
    fn the_width_grows_with_the_budget_as_far_as_the_corpus_allows() {
        let laptop = Fleet::measured(Shape::new(64, 1).unwrap(), 2e6, &[]);
        let width = |fleet: Fleet, seconds, bytes| fleet.shape(Budget::Seconds(seconds), bytes).hidden();
        assert_eq!([60.0, 3600.0].map(|seconds| width(laptop, seconds, BOOKS)), [32, 64]);
        assert_eq!([5.0, 20.0, 60.0, 9000.0].map(|seconds| width(h100s(1), seconds, BOOKS)), [64, 96, 128, 256]);
        assert_eq!([10, 700_000, 3_000_000].map(|bytes| width(h100s(32), 3600.0, bytes)), [32, 64, 128]);
        assert_eq!(laptop.shape(Budget::Tokens(100_000_000_000), BOOKS).hidden(), 128);
    }

    #[test]
    fn every_gpu_is_filled_whatever_the_budget() {
        for gpus in [1, 3, 32, 1024] {
            for tokens in [1e3, 1e9, 1e11, 1e14] {
                let fleet = h100s(gpus);
                let population = fleet.population(tokens, fleet.window(BOOKS));
                assert!(population > 0 && population.is_multiple_of(16_896 * gpus as u64), "{gpus}: {population}");
            }
        }
        assert_eq!([1, 8, 32, 1024].map(|gpus| h100s(gpus).window(BOOKS)), [128, 128, 256, 1024]);
    }
}
