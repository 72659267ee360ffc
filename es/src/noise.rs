//! Counter-based noise: any worker can make any part of any pair's noise from the step's seed alone.

/// The variance of a noise value, which is one of the 32 odd numbers within ±31.
pub const VARIANCE: u64 = 341;

/// The increment of SplitMix64.
pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// Word `counter` of the SplitMix64 stream that starts at `seed`.
#[inline]
pub const fn split_mix(seed: u64, counter: u64) -> u64 {
    let mut z = seed.wrapping_add(counter.wrapping_mul(GOLDEN));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// The seed of all that is random in one training step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepSeed(pub u64);

impl StepSeed {
    /// The seed of `step`, counted from 0, in a run whose steps draw their seeds from `stream`.
    pub const fn of_step(stream: u64, step: u64) -> Self {
        Self(split_mix(stream, step))
    }

    /// The random bits behind values `8 * index..8 * index + 8` of a pair's noise, a byte each, lowest first.
    #[inline]
    pub const fn word(self, pair: u32, index: u32) -> u64 {
        split_mix(self.0, (pair as u64) << 32 | index as u64)
    }

    /// Fills `values` with a pair's noise from index `start` on. Both are multiples of 8.
    #[inline]
    pub fn fill(self, pair: u32, start: usize, values: &mut [i8]) {
        for (index, eight) in ((start / 8) as u32..).zip(values.as_chunks_mut::<8>().0) {
            *eight = self.word(pair, index).to_le_bytes().map(|bits| (bits & 0x3e) as i8 - 31);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_generator_is_split_mix_64() {
        assert_eq!([1, 2].map(|counter| split_mix(0, counter)), [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn noise_is_odd_centred_and_unrelated_between_pairs() {
        let [mut first, mut second] = [vec![0; 1 << 18], vec![0; 1 << 18]];
        StepSeed(1).fill(0, 0, &mut first);
        StepSeed(1).fill(1, 0, &mut second);
        assert!(first.iter().all(|value| value % 2 != 0 && value.abs() <= 31));
        let mean =
            |other: &[i8]| first.iter().zip(other).map(|(&a, &b)| i64::from(a) * i64::from(b)).sum::<i64>() >> 18;
        assert!(mean(&first).abs_diff(VARIANCE as i64) <= 3);
        assert!(mean(&second).abs() <= 3);
        assert!(mean(&vec![31; 1 << 18]).abs() <= 4);
    }
}
