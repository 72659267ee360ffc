//! Shapes a step's advantages into fitness, and packs it for the wire and the journal.

use multiversion::multiversion;

/// How a step's advantages become its fitness.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shaping {
    /// The advantage's sign.
    Sign,
    /// 1.5 times the advantage over the step's mean absolute advantage, rounded into ±4.
    MeanMagnitude,
    /// The same, of what each advantage has over its cohort's mean. It is for tasks that give a cohort's + members one
    /// input and its − members another, since the mean is then how much easier the first input is.
    WithinCohorts,
}

/// So many consecutive pairs make a cohort, and a step's last may have fewer.
pub const COHORT_PAIRS: u32 = 32;

/// The fitness of consecutive pairs, each within ±4, two to a byte with the first in the low half.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fitness {
    packed: Vec<u8>,
    len: usize,
}

const fn unpack(byte: u8) -> [i8; 2] {
    [((byte << 4) as i8) >> 4, (byte as i8) >> 4]
}

impl Fitness {
    /// The largest magnitude. Times a noise value it still fits int8.
    pub const MAX: i8 = 4;

    /// Shapes all of a step's advantages at once.
    pub fn shape(shaping: Shaping, advantages: &[i32]) -> Self {
        let advantages = match shaping {
            Shaping::Sign | Shaping::MeanMagnitude => advantages,
            Shaping::WithinCohorts => &less_cohort_means(advantages),
        };
        let total = Magnitudes::of(advantages.iter().copied()).total;
        let mut shaper = Shaper::new(shaping, advantages.len(), total);
        shaper.extend(advantages.iter().copied());
        shaper.finish()
    }

    /// 1.5 times each finite advantage over the step's mean *non-zero* magnitude, rounded into ±4. Most pairs may tie on
    /// a reward, and a mean over all would then leave bare signs.
    ///
    /// The one sum is taken in the order of the pairs, so the result is the same on any machine and for any shards.
    pub fn shape_floats(advantages: &[f32]) -> Self {
        let total: f64 = advantages.iter().map(|advantage| f64::from(advantage.abs())).sum();
        let non_zero = advantages.iter().filter(|&&advantage| advantage != 0.0).count() as f64;
        let thresholds = [1.0, 3.0, 5.0, 7.0].map(|odd| odd * total.max(f64::MIN_POSITIVE));
        let shape = |&advantage: &f32| {
            // This product is exact, so equal magnitudes all round from 1.5 to 2.
            let scaled = 3.0 * non_zero * f64::from(advantage.abs());
            let magnitude = thresholds.iter().filter(|&&threshold| scaled >= threshold).count() as i8;
            if advantage < 0.0 { -magnitude } else { magnitude }
        };
        let mut fitness = Self::default();
        fitness.append(&Vec::from_iter(advantages.iter().map(shape)));
        fitness
    }

    /// Packs `values` onto the end, which must lie on a whole byte: an even number of pairs so far.
    fn append(&mut self, values: &[i8]) {
        let (twos, rest) = values.as_chunks::<2>();
        let halves = twos.iter().map(|two| u16::from_le_bytes(two.map(|value| value as u8)) & 0x0f0f);
        self.packed.extend(halves.map(|halves| (halves | halves >> 4) as u8));
        self.packed.extend(rest.iter().map(|&low| low as u8 & 0xf));
        self.len += values.len();
    }

    /// Takes back what [`Self::packed`] gave for `len` pairs, or `None` if those bytes cannot have come from it.
    pub fn from_packed(packed: Vec<u8>, len: usize) -> Option<Self> {
        let largest = packed.iter().flat_map(|&byte| unpack(byte)).fold(0, |largest, value| largest.max(value.abs()));
        let padded = len.is_multiple_of(2) || packed.last().is_some_and(|last| last >> 4 == 0);
        (packed.len() == len.div_ceil(2) && padded && largest <= Self::MAX).then_some(Self { packed, len })
    }

    /// Four bits a pair.
    pub fn packed(&self) -> &[u8] {
        &self.packed
    }

    /// The number of pairs.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it covers no pair.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A value per pair.
    pub fn values(&self) -> Vec<i8> {
        let mut values = self.packed.iter().map(|&byte| unpack(byte)).collect::<Vec<_>>().into_flattened();
        values.truncate(self.len);
        values
    }

    /// The sum of squares, which scales the update.
    pub fn energy(&self) -> u64 {
        self.sum(|value| (value * value) as u8)
    }

    /// The number of pairs whose fitness is not 0.
    pub fn non_zero(&self) -> u64 {
        self.sum(|value| u8::from(value != 0))
    }

    fn sum(&self, term: impl Fn(i8) -> u8) -> u64 {
        // A block's 2,048 pairs of at most 16 each fit 16 bits, which makes for wide vectors.
        let both = |[low, high]: [i8; 2]| u16::from(term(low).wrapping_add(term(high)));
        let block = |bytes: &[u8]| bytes.iter().map(|&byte| both(unpack(byte))).fold(0, u16::wrapping_add);
        self.packed.chunks(1024).map(|bytes| u64::from(block(bytes))).sum()
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn less_cohort_means(advantages: &[i32]) -> Vec<i32> {
    let mut centred = Vec::with_capacity(advantages.len());
    for cohort in advantages.chunks(COHORT_PAIRS as usize) {
        let mean = cohort.iter().map(|&advantage| i64::from(advantage)).sum::<i64>() / cohort.len() as i64;
        centred.extend(cohort.iter().map(|advantage| advantage.saturating_sub(mean as i32)));
    }
    centred
}

/// Shapes a step's advantages a shard at a time, with no copy of them all.
#[derive(Debug)]
pub(crate) struct Shaper {
    /// The least absolute advantage for a fitness of 1, 2, 3 and 4.
    thresholds: [u32; 4],
    fitness: Fitness,
    /// Shaped and not yet packed. Between shards, at most one.
    unpacked: Vec<i8>,
}

impl Shaper {
    /// For a step of so many `pairs`, whose absolute advantages add up to `total`. Any cohort's mean must have been taken
    /// off them.
    pub fn new(shaping: Shaping, pairs: usize, total: u64) -> Self {
        // |fitness| ≥ k exactly when 3·pairs·|advantage| ≥ (2k − 1)·total, which needs no division per pair.
        let threshold_for =
            |odd: u64| (odd * total.max(1)).div_ceil(3 * pairs.max(1) as u64).try_into().unwrap_or(u32::MAX);
        let thresholds = match shaping {
            Shaping::Sign => [1, u32::MAX, u32::MAX, u32::MAX],
            Shaping::MeanMagnitude | Shaping::WithinCohorts => [1, 3, 5, 7].map(threshold_for),
        };
        Self {
            thresholds,
            fitness: Fitness { packed: Vec::with_capacity(pairs.div_ceil(2)), len: 0 },
            unpacked: Vec::new(),
        }
    }

    /// Takes the next pairs' advantages.
    pub fn extend(&mut self, advantages: impl ExactSizeIterator<Item = i32>) {
        shape_onto(&mut self.unpacked, self.thresholds, advantages);
        let even = self.unpacked.len() & !1;
        self.fitness.append(self.unpacked.drain(..even).as_slice());
    }

    /// The fitness of all the pairs given.
    pub fn finish(mut self) -> Fitness {
        self.fitness.append(&self.unpacked);
        self.fitness
    }
}

// A large fleet waits for this pass and the next, so both use AVX2 where there is any.
#[multiversion(targets("x86_64+avx2"))]
fn shape_onto<I: ExactSizeIterator<Item = i32>>(values: &mut Vec<i8>, thresholds: [u32; 4], advantages: I) {
    let start = values.len();
    values.resize(start + advantages.len(), 0);
    for (value, advantage) in values[start..].iter_mut().zip(advantages) {
        let [one, two, three, four] = thresholds;
        let magnitude = advantage.unsigned_abs();
        // 0 or −1, so that the XOR and the subtraction below negate without a branch.
        let sign = advantage >> 31;
        let reached = |threshold| i32::from(magnitude >= threshold);
        *value = (((reached(one) + reached(two) + reached(three) + reached(four)) ^ sign) - sign) as i8;
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn measure<I: Iterator<Item = i32>>(advantages: I) -> Magnitudes {
    let mut magnitudes = Magnitudes::default();
    for advantage in advantages {
        magnitudes.total = magnitudes.total.wrapping_add(advantage.unsigned_abs().into());
        magnitudes.largest = magnitudes.largest.max(advantage.unsigned_abs());
    }
    magnitudes
}

/// The absolute values of some advantages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Magnitudes {
    /// Their sum.
    pub total: u64,
    /// Their maximum.
    pub largest: u32,
}

impl Magnitudes {
    /// Takes both in one pass.
    pub fn of(advantages: impl Iterator<Item = i32>) -> Self {
        measure(advantages)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn shaping_follows_its_formula(raw in prop::collection::vec(any::<i32>(), 1..40), shift in 0..32) {
            let advantages: Vec<i32> = raw.iter().map(|a| a >> shift).collect();
            let total = advantages.iter().map(|&a| i64::from(a).abs()).sum::<i64>().max(1);
            let rounded = |a: i64| a.signum() * ((3 * raw.len() as i64 * a.abs() + total) / (2 * total)).min(4);
            let expected: Vec<i8> = advantages.iter().map(|&a| rounded(a.into()) as i8).collect();
            let fitness = Fitness::shape(Shaping::MeanMagnitude, &advantages);
            prop_assert_eq!(&fitness.values(), &expected);
            let mut in_shards = Shaper::new(Shaping::MeanMagnitude, raw.len(), total as u64);
            advantages.chunks(3).for_each(|shard| in_shards.extend(shard.iter().copied()));
            prop_assert_eq!(&in_shards.finish(), &fitness);
            prop_assert_eq!(fitness.energy(), expected.iter().map(|&f| (f * f) as u64).sum::<u64>());
            prop_assert_eq!(fitness.non_zero(), expected.iter().filter(|&&f| f != 0).count() as u64);
            let signs: Vec<i8> = advantages.iter().map(|a| a.signum() as i8).collect();
            prop_assert_eq!(Fitness::shape(Shaping::Sign, &advantages).values(), signs);
        }

        #[test]
        fn floats_of_any_scale_are_shaped_as_integers_without_their_ties(
            raw in prop::collection::vec(prop_oneof![Just(0), -1000..1000], 1..40),
            exponent in -120..110,
        ) {
            let floats: Vec<f32> = raw.iter().map(|&a| a as f32 * 2f32.powi(exponent)).collect();
            let untied: Vec<i32> = raw.iter().copied().filter(|&a| a != 0).collect();
            let mut shaped = Fitness::shape(Shaping::MeanMagnitude, &untied).values().into_iter();
            let expected: Vec<i8> = raw.iter().map(|&a| if a == 0 { 0 } else { shaped.next().unwrap() }).collect();
            prop_assert_eq!(Fitness::shape_floats(&floats).values(), expected);
        }

        #[test]
        fn fitness_survives_the_wire(values in prop::collection::vec(-4i8..=4, 1..=20)) {
            let mut sent = Fitness::default();
            sent.append(&values);
            let received = Fitness::from_packed(sent.packed().to_vec(), values.len()).unwrap();
            prop_assert_eq!(received.values(), values);
        }
    }

    #[test]
    fn a_reward_of_two_values_gives_the_same_fitness_whatever_they_are() {
        for gap in [1.0, 0.1, 1e-44, f32::MAX] {
            assert_eq!(Fitness::shape_floats(&[gap, 0.0, -gap, -0.0, gap]).values(), [2, 0, -2, 0, 2]);
        }
    }

    #[test]
    fn within_cohorts_what_a_cohort_has_in_common_counts_for_nothing() {
        // Two whole cohorts, and one of two pairs. Each one's own part adds up to 0.
        let own = Vec::from_iter((0..2 * COHORT_PAIRS as i32 + 2).map(|pair| (1 + pair / 2 % 7) * (1 - pair % 2 * 2)));
        let common = |pair: usize| [400_000_000, -70, 9][pair / COHORT_PAIRS as usize];
        let advantages = Vec::from_iter(own.iter().enumerate().map(|(pair, own)| own + common(pair)));
        assert_eq!(Fitness::shape(Shaping::WithinCohorts, &advantages), Fitness::shape(Shaping::MeanMagnitude, &own));
    }

    #[test]
    fn malformed_bytes_are_refused() {
        for (packed, len) in [(vec![0x05], 2), (vec![0x80], 2), (vec![0x11], 1), (vec![0x11], 3), (vec![0, 0], 2)] {
            assert_eq!(Fitness::from_packed(packed, len), None);
        }
    }
}
