//! Parts of the population. Its members come in antithetic pairs: the same noise, added and subtracted.

use std::fmt;
use std::ops::Range;

/// Consecutive pairs of one step, `start` included and `end` not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PairRange {
    /// The first pair.
    pub start: u32,
    /// The pair after the last.
    pub end: u32,
}

impl PairRange {
    /// The pairs from `start` up to `end`.
    pub const fn new(start: u32, end: u32) -> Self {
        Self { start, end }
    }

    /// The number of pairs.
    pub const fn len(self) -> usize {
        self.end.saturating_sub(self.start) as usize
    }

    /// Whether it holds no pair.
    pub const fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The pairs in order.
    pub const fn iter(self) -> Range<u32> {
        self.start..self.end
    }

    /// Consecutive parts of at most `max` pairs, which must not be 0.
    pub fn parts(self, max: usize) -> impl Iterator<Item = Self> {
        let end = move |start: u32| (start as usize).saturating_add(max).min(self.end as usize) as u32;
        self.iter().step_by(max).map(move |start| Self::new(start, end(start)))
    }
}

impl fmt::Display for PairRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.start, self.end)
    }
}
