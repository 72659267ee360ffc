//! Advantages as workers send them, and their way to a step's fitness.

use crate::fitness::{Fitness, Magnitudes, Shaper, Shaping};

/// What a task's advantages are like. An antithetic pair's advantage says how much better its + member did than its
/// − member, so a positive one is good whichever way the objective points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advantages {
    /// No honest worker sends a larger absolute value.
    pub limit: u32,
    /// How a step's advantages become its fitness.
    pub shaping: Shaping,
}

/// One shard's advantages, still in the bytes `B` that they came in, and known to be well formed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckedAdvantages<B> {
    bytes: B,
    /// The sum of their absolute values. The check takes it, so that shaping needs only one more pass.
    magnitude: u64,
}

fn decode(bytes: &[u8]) -> impl ExactSizeIterator<Item = i32> {
    bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word))
}

impl Advantages {
    /// The bytes that a worker sends: a little-endian 32-bit integer for each pair.
    pub fn encode(advantages: impl IntoIterator<Item = i32>) -> Vec<u8> {
        advantages.into_iter().map(i32::to_le_bytes).collect::<Vec<_>>().into_flattened()
    }

    /// Returns `None` unless `bytes` hold one advantage within the limit for each of `pairs`.
    pub fn check<B: AsRef<[u8]>>(self, bytes: B, pairs: usize) -> Option<CheckedAdvantages<B>> {
        if bytes.as_ref().len() != pairs * size_of::<i32>() {
            return None;
        }
        let Magnitudes { total, largest } = Magnitudes::of(decode(bytes.as_ref()));
        (largest <= self.limit).then_some(CheckedAdvantages { bytes, magnitude: total })
    }

    /// A step's fitness, from all of its `shards` in the order of their pairs.
    pub fn shape<B: AsRef<[u8]>>(self, shards: &[&CheckedAdvantages<B>]) -> Fitness {
        let pairs = shards.iter().map(|shard| decode(shard.bytes.as_ref()).len()).sum();
        let total = shards.iter().map(|shard| shard.magnitude).sum();
        let mut shaper = Shaper::new(self.shaping, pairs, total);
        for shard in shards {
            shaper.extend(decode(shard.bytes.as_ref()));
        }
        shaper.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADVANTAGES: Advantages = Advantages { limit: 40, shaping: Shaping::MeanMagnitude };

    #[test]
    fn only_the_right_number_within_the_limit_passes() {
        let passes = |values: [i32; 2], pairs| ADVANTAGES.check(Advantages::encode(values), pairs).is_some();
        assert!(passes([40, -40], 2));
        assert!(!passes([0, -41], 2) && !passes([i32::MIN, 0], 2) && !passes([0, 0], 1) && !passes([0, 0], 3));
    }

    #[test]
    fn fitness_does_not_depend_on_the_shards() {
        let values = [3, -40, 0, 17, -9, 1, 22];
        for size in 1..=values.len() {
            let check = |shard: &[i32]| ADVANTAGES.check(Advantages::encode(shard.to_vec()), shard.len()).unwrap();
            let shards: Vec<_> = values.chunks(size).map(check).collect();
            assert_eq!(ADVANTAGES.shape(&Vec::from_iter(&shards)), Fitness::shape(ADVANTAGES.shaping, &values));
        }
    }
}
