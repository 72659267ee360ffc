//! Shapes a step's advantages into fitness, and packs it for the wire and the journal.

use crate::pairs::PairRange;
use crate::settings::Rule;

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

    /// Shapes all of a step's advantages. Under the threshold rule fitness is the advantage's sign. Otherwise it is
    /// 1.5 times the advantage over the mean absolute advantage, rounded into ±4.
    pub fn shape(rule: Rule, advantages: &[i32]) -> Self {
        let thresholds: [u32; 4] = match rule {
            Rule::Threshold => [1, u32::MAX, u32::MAX, u32::MAX],
            Rule::Accumulate => {
                // |fitness| ≥ k exactly when 3·pairs·|advantage| ≥ (2k − 1)·total, which needs no division per pair.
                let total = advantages.iter().map(|a| u64::from(a.unsigned_abs())).sum::<u64>().max(1);
                let divisor = 3 * advantages.len().max(1) as u64;
                [1, 3, 5, 7].map(|odd| (odd * total).div_ceil(divisor).try_into().unwrap_or(u32::MAX))
            }
        };
        let shaped = |&advantage: &i32| {
            let reached = |&threshold| i8::from(advantage.unsigned_abs() >= threshold);
            let magnitude = thresholds.iter().map(reached).fold(0, i8::wrapping_add);
            if advantage < 0 { magnitude.wrapping_neg() } else { magnitude }
        };
        Self::pack(&advantages.iter().map(shaped).collect::<Vec<_>>())
    }

    fn pack(values: &[i8]) -> Self {
        let (twos, rest) = values.as_chunks::<2>();
        let last = rest.iter().map(|&low| low as u8 & 0xf);
        let packed = twos.iter().map(|&[low, high]| (low as u8 & 0xf) | (high as u8) << 4).chain(last).collect();
        Self { packed, len: values.len() }
    }

    /// Takes back what [`Self::packed`] gave for `len` pairs, or `None` if those bytes cannot have come from it.
    pub fn from_packed(packed: Vec<u8>, len: usize) -> Option<Self> {
        let largest = packed.iter().flat_map(|&byte| unpack(byte)).fold(0, |most, value| most.max(value.abs()));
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

    /// The fitness of some of its pairs.
    pub fn slice(&self, pairs: PairRange) -> Self {
        let covering = &self.packed[pairs.start as usize / 2..(pairs.end as usize).div_ceil(2)];
        let values = covering.iter().map(|&byte| unpack(byte)).collect::<Vec<_>>().into_flattened();
        Self::pack(&values[pairs.start as usize % 2..][..pairs.len()])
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
        // 2²⁵ pairs of at most 16 each fit 32 bits.
        let both = |[low, high]: [i8; 2]| u32::from(term(low) + term(high));
        self.packed.iter().map(|&byte| both(unpack(byte))).fold(0, u32::wrapping_add).into()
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
            let fitness = Fitness::shape(Rule::Accumulate, &advantages);
            prop_assert_eq!(&fitness.values(), &expected);
            prop_assert_eq!(fitness.energy(), expected.iter().map(|&f| (f * f) as u64).sum::<u64>());
            prop_assert_eq!(fitness.non_zero(), expected.iter().filter(|&&f| f != 0).count() as u64);
            let signs: Vec<i8> = advantages.iter().map(|a| a.signum() as i8).collect();
            prop_assert_eq!(Fitness::shape(Rule::Threshold, &advantages).values(), signs);
        }

        #[test]
        fn slices_survive_the_wire(values in prop::collection::vec(-4i8..=4, 20), start in 0u32..10, end in 10u32..=20) {
            let pairs = PairRange::new(start, end);
            let sent = Fitness::pack(&values).slice(pairs);
            let received = Fitness::from_packed(sent.packed().to_vec(), pairs.len()).unwrap();
            prop_assert_eq!(received.values(), &values[pairs.indices()]);
        }
    }

    #[test]
    fn malformed_bytes_are_refused() {
        for (packed, len) in [(vec![0x05], 2), (vec![0x80], 2), (vec![0x11], 1), (vec![0x11], 3), (vec![0, 0], 2)] {
            assert_eq!(Fitness::from_packed(packed, len), None);
        }
    }
}
