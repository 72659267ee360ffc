//! Adds up what workers report of their rollouts.

use crate::wire::{MAX_MEAN_KEY_BYTES, MAX_MEANS, Mean, RolloutStats};

impl RolloutStats {
    /// Adds `count` values with this `sum` to the mean under `key`. A new key that is past the limits is left out.
    pub fn add_to_mean(&mut self, key: &str, sum: f64, count: u64) {
        if !self.means.contains_key(key) && self.means.len() < MAX_MEANS && key.len() <= MAX_MEAN_KEY_BYTES {
            self.means.insert(key.into(), Mean::default());
        }
        if let Some(mean) = self.means.get_mut(key) {
            mean.sum += sum;
            mean.count = mean.count.saturating_add(count);
        }
    }

    /// Adds other rollouts to these.
    pub fn merge(&mut self, other: &Self) {
        self.rollouts += other.rollouts;
        self.scored += other.scored;
        self.skipped += other.skipped;
        self.truncated += other.truncated;
        self.tokens += other.tokens;
        for (key, mean) in &other.means {
            self.add_to_mean(key, mean.sum, mean.count);
        }
    }

    /// Whether these can be the sums of so many `rollouts`.
    pub fn is_possible(&self, rollouts: u64) -> bool {
        self.rollouts == rollouts
            && self.scored.saturating_add(self.skipped) <= rollouts
            && self.truncated <= rollouts
            && self.tokens <= rollouts << 24
            // A group in each key keeps it apart from brood's own metrics.
            && self.means.keys().all(|key| key.contains('/'))
    }

    /// The mean length of an answer, in tokens.
    pub fn mean_tokens(&self) -> f64 {
        self.tokens as f64 / self.rollouts.max(1) as f64
    }

    /// The share of the answers that were cut off.
    pub fn truncated_share(&self) -> f64 {
        self.truncated as f64 / self.rollouts.max(1) as f64
    }

    /// Each mean that has a finite value, under its key.
    pub fn mean_values(&self) -> impl Iterator<Item = (&str, f64)> {
        let values = self.means.iter().map(|(key, mean)| (key.as_str(), mean.sum / mean.count as f64));
        values.filter(|(_, value)| value.is_finite())
    }
}
