//! Digests of weights and checksums of votes, by which workers are compared at every step.

use crate::noise::split_mix;

/// What the value at `index` is multiplied by in a digest. It is odd, so any one changed value changes the digest.
#[inline]
pub const fn digest_weight(index: usize) -> u64 {
    split_mix(0, index as u64) | 1
}

/// A wrapping sum of `values`, each multiplied by its [`digest_weight`]. Devices can add the terms in any order.
pub fn digest(values: impl Iterator<Item = i64>) -> u64 {
    let terms = values.enumerate().map(|(index, value)| (value as u64).wrapping_mul(digest_weight(index)));
    terms.fold(0, u64::wrapping_add)
}

/// A checksum that is linear in the votes: those of several workers add up, wrapping, to that of their sum.
pub fn votes_checksum(votes: &[i64]) -> u64 {
    digest(votes.iter().copied())
}

/// What an update did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Applied {
    /// The weights that rose.
    pub up: u64,
    /// The weights that fell.
    pub down: u64,
    /// The [`digest`] of the new state.
    pub digest: u64,
}

/// Adds what the update did to another part of the weights.
impl std::ops::AddAssign for Applied {
    fn add_assign(&mut self, part: Self) {
        self.up += part.up;
        self.down += part.down;
        self.digest = self.digest.wrapping_add(part.digest);
    }
}
