//! Held-out text.

use brood_corpus::Split;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Splits a corpus in which each byte is the given digit of its own offset.
fn split_digits(sandbox: &Sandbox, len: usize, digit: usize) -> [Vec<u8>; 2] {
    let text: Vec<u8> = (0..len).map(|at| (at >> (8 * digit)) as u8).collect();
    let corpus = sandbox.cache().store(&text).unwrap();
    let split = corpus.split().unwrap();
    assert!(corpus.as_ref() == text, "the corpus is as it was");
    [split.train.as_ref().to_vec(), split.held_out.as_ref().to_vec()]
}

/// Where in the corpus each training byte and each held-out byte came from.
fn origins(len: usize) -> [Vec<usize>; 2] {
    let sandbox = Sandbox::new();
    let digits = [0, 1, 2].map(|digit| split_digits(&sandbox, len, digit));
    let offset =
        |part: usize, at: usize| digits.iter().rev().fold(0, |high, digit| high << 8 | digit[part][at] as usize);
    [0, 1].map(|part| (0..digits[0][part].len()).map(|at| offset(part, at)).collect())
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_byte_is_in_exactly_one_part(len in prop_oneof![0..8usize, 8..200usize, 15_000..90_000usize]) {
        let [train, held_out] = origins(len);
        prop_assert_eq!(Split::lengths(len as u64), (train.len() as u64, held_out.len() as u64));
        let mut all = [train, held_out].concat();
        all.sort_unstable();
        prop_assert!(all.into_iter().eq(0..len));
    }
}

/// Old runs resume to their old weights only while this holds.
#[test]
fn the_choice_is_pinned() {
    let [train, held_out] = origins(100_000);
    assert_eq!(held_out.iter().step_by(1024).copied().collect::<Vec<_>>(), [11_476, 35_452, 59_428, 83_404]);
    assert_eq!(train[11_475..][..2], [11_475, 95_904]);
    assert_eq!(Split::lengths(14_000_000).1, 62 * 11 * 1024);
    assert_eq!(Split::lengths(1 << 40).1, 4 << 20);
}
