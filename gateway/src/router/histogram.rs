//! Counts times into fixed buckets, as Prometheus wants them.

use std::time::Duration;

/// A distribution of times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    /// For each of [`Self::BOUNDS`], the times up to it that no earlier one takes, and then those beyond them all.
    pub counts: [u64; Self::BOUNDS.len() + 1],
    /// Of all the times.
    pub sum: Duration,
}

impl Histogram {
    /// In seconds.
    pub const BOUNDS: [f64; 17] =
        [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0];

    pub(super) fn observe(&mut self, time: Duration) {
        self.counts[Self::BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.sum += time;
    }
}
