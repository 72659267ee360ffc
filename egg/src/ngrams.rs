//! What counting bytes achieves on a text, for a user to judge a model's loss by.

use crate::sample::even_runs;
use crate::shape::VOCABULARY;

/// A sample of a long text is evenly spread runs of so many bytes.
const RUN: usize = 4096;
const MAX_COUNTED: usize = 16 << 20;
const MAX_SCORED: usize = 4 << 20;

/// Held-out bits per byte of two n-gram models with Witten-Bell smoothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NgramLosses {
    /// Given the byte before.
    pub bigram: f64,
    /// Given the two bytes before.
    pub trigram: f64,
}

/// The bytes that have followed one context.
#[derive(Clone)]
struct Followers {
    counts: [u32; VOCABULARY],
    total: u32,
    distinct: u32,
}

/// By context. Most contexts never come.
struct Table(Vec<Option<Box<Followers>>>);

impl Table {
    fn new(contexts: usize) -> Self {
        Self(vec![None; contexts])
    }

    fn count(&mut self, context: usize, byte: usize) {
        let empty = || Box::new(Followers { counts: [0; VOCABULARY], total: 0, distinct: 0 });
        let followers = self.0[context].get_or_insert_with(empty);
        followers.distinct += u32::from(followers.counts[byte] == 0);
        followers.counts[byte] += 1;
        followers.total += 1;
    }

    /// The more kinds of byte have followed a context, the more is left to the probability under a `shorter` one.
    fn probability(&self, context: usize, byte: usize, shorter: f64) -> f64 {
        let Some(followers) = &self.0[context] else { return shorter };
        let distinct = f64::from(followers.distinct);
        (f64::from(followers.counts[byte]) + distinct * shorter) / (f64::from(followers.total) + distinct)
    }
}

/// Every three bytes in a row, in a sample of at most about `most` bytes.
fn triples(text: &[u8], most: usize) -> impl Iterator<Item = [usize; 3]> {
    let runs = even_runs(text, RUN, most);
    runs.flat_map(|run| run.windows(3)).map(|three| [three[0], three[1], three[2]].map(usize::from))
}

impl NgramLosses {
    /// Counts up to 16 MiB of `train`, and scores up to 4 MiB of `held_out`. That must have three bytes.
    pub fn of(train: &[u8], held_out: &[u8]) -> Option<Self> {
        let [mut unigrams, mut bigrams, mut trigrams] = [1, VOCABULARY, VOCABULARY * VOCABULARY].map(Table::new);
        for [first, second, byte] in triples(train, MAX_COUNTED) {
            unigrams.count(0, byte);
            bigrams.count(second, byte);
            trigrams.count(first * VOCABULARY + second, byte);
        }
        let (mut bits, mut bytes) = (Self { bigram: 0.0, trigram: 0.0 }, 0.0);
        for [first, second, byte] in triples(held_out, MAX_SCORED) {
            let unigram = unigrams.probability(0, byte, 1.0 / VOCABULARY as f64);
            let bigram = bigrams.probability(second, byte, unigram);
            bits.bigram -= bigram.log2();
            bits.trigram -= trigrams.probability(first * VOCABULARY + second, byte, bigram).log2();
            bytes += 1.0;
        }
        (bytes > 0.0).then(|| Self { bigram: bits.bigram / bytes, trigram: bits.trigram / bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_needs_two_bytes_of_context_costs_bigrams_one_bit_and_trigrams_none() {
        let text = b"aabb".repeat(5000);
        let losses = NgramLosses::of(&text, &text[..1002]).unwrap();
        assert!((losses.bigram - 1.0).abs() < 0.01 && losses.trigram < 0.01, "{losses:?}");
    }

    #[test]
    fn unseen_bytes_have_a_cost_and_too_short_a_text_has_no_loss() {
        assert_eq!(NgramLosses::of(b"", b"xyz"), Some(NgramLosses { bigram: 8.0, trigram: 8.0 }));
        assert!(NgramLosses::of(&[0; 99], b"xyz").unwrap().trigram.is_finite());
        assert_eq!(NgramLosses::of(b"abcd", b"ab"), None);
    }
}
