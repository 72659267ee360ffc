//! Advantages as workers send them, and their way to a step's fitness.

use crate::fitness::{Fitness, Magnitudes, Shaper, Shaping};

/// What a task's advantages are like. An antithetic pair's advantage says how much better its + member did than its
/// − member, so a positive one is good whichever way the objective points. Each takes four bytes, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advantages {
    /// Each is an `i32`.
    Integers {
        /// No honest worker sends a larger absolute value.
        limit: u32,
        /// How a step's advantages become its fitness.
        shaping: Shaping,
    },
    /// Each is a finite `f32` of any scale, and they are shaped by [`Fitness::shape_floats`].
    Floats,
}

/// One shard's advantages, still in the bytes `B` that they came in, and known to be well formed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckedAdvantages<B> {
    bytes: B,
    /// For integers, the sum of their absolute values. The check takes it, so that shaping needs only one more pass.
    magnitude: u64,
}

fn integers(bytes: &[u8]) -> impl ExactSizeIterator<Item = i32> {
    bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word))
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word))
}

impl Advantages {
    /// The bytes that a worker sends for [`Self::Integers`].
    pub fn encode(advantages: impl IntoIterator<Item = i32>) -> Vec<u8> {
        advantages.into_iter().map(i32::to_le_bytes).collect::<Vec<_>>().into_flattened()
    }

    /// The bytes that a worker sends for [`Self::Floats`]. What is too large for an `f32` saturates.
    pub fn encode_floats(advantages: impl IntoIterator<Item = f64>) -> Vec<u8> {
        advantages.into_iter().flat_map(|value| (value as f32).clamp(f32::MIN, f32::MAX).to_le_bytes()).collect()
    }

    /// Returns `None` unless `bytes` hold one possible advantage for each of `pairs`.
    pub fn check<B: AsRef<[u8]>>(self, bytes: B, pairs: usize) -> Option<CheckedAdvantages<B>> {
        if bytes.as_ref().len() != pairs * size_of::<i32>() {
            return None;
        }
        match self {
            Self::Integers { limit, .. } => {
                let Magnitudes { total, largest } = Magnitudes::of(integers(bytes.as_ref()));
                (largest <= limit).then_some(CheckedAdvantages { bytes, magnitude: total })
            }
            Self::Floats => {
                let are_finite = floats(bytes.as_ref()).all(f32::is_finite);
                are_finite.then_some(CheckedAdvantages { bytes, magnitude: 0 })
            }
        }
    }

    /// A step's fitness, from all of its `shards` in the order of their pairs.
    pub fn shape<B: AsRef<[u8]>>(self, shards: &[&CheckedAdvantages<B>]) -> Fitness {
        let Self::Integers { shaping, .. } = self else {
            return Fitness::shape_floats(&Vec::from_iter(shards.iter().flat_map(|it| floats(it.bytes.as_ref()))));
        };
        if shaping == Shaping::WithinCohorts {
            // A cohort may lie across shards.
            let mut all = Vec::new();
            shards.iter().for_each(|shard| all.extend(integers(shard.bytes.as_ref())));
            return Fitness::shape(shaping, &all);
        }
        let pairs = shards.iter().map(|shard| integers(shard.bytes.as_ref()).len()).sum();
        let total = shards.iter().map(|shard| shard.magnitude).sum();
        let mut shaper = Shaper::new(shaping, pairs, total);
        for shard in shards {
            shaper.extend(integers(shard.bytes.as_ref()));
        }
        shaper.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTEGERS: Advantages = Advantages::Integers { limit: 40, shaping: Shaping::MeanMagnitude };

    #[test]
    fn only_the_right_number_within_the_limit_passes() {
        let passes = |values: [i32; 2], pairs| INTEGERS.check(Advantages::encode(values), pairs).is_some();
        assert!(passes([40, -40], 2));
        assert!(!passes([0, -41], 2) && !passes([i32::MIN, 0], 2) && !passes([0, 0], 1) && !passes([0, 0], 3));
    }

    #[test]
    fn floats_must_be_finite_and_a_huge_difference_is() {
        assert!(Advantages::Floats.check(Advantages::encode_floats([1e300, f64::NEG_INFINITY]), 2).is_some());
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(Advantages::Floats.check(bad.to_le_bytes(), 1).is_none());
        }
    }

    #[test]
    fn fitness_does_not_depend_on_the_shards() {
        let values = [3, -40, 0, 17, -9, 1, 22];
        let tenths = values.map(|value| f64::from(value) / 10.0);
        let cases = [
            (INTEGERS, Advantages::encode(values), Fitness::shape(Shaping::MeanMagnitude, &values)),
            (
                Advantages::Integers { limit: 40, shaping: Shaping::WithinCohorts },
                Advantages::encode(values),
                Fitness::shape(Shaping::WithinCohorts, &values),
            ),
            (Advantages::Floats, Advantages::encode_floats(tenths), Fitness::shape_floats(&tenths.map(|it| it as f32))),
        ];
        for (kind, bytes, expected) in cases {
            for size in 1..=values.len() {
                let shards: Vec<_> = bytes.chunks(4 * size).map(|it| kind.check(it, it.len() / 4).unwrap()).collect();
                assert_eq!(kind.shape(&Vec::from_iter(&shards)), expected);
            }
        }
    }
}
