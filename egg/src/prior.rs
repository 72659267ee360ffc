//! A text's byte frequencies, which a new model's head starts from.
//!
//! The head has no biases. So the first channels of the embedding start alike for every byte, and the head's weights on
//! them stand in. Without that, a population spends much of a short run on ruling out bytes that never come.

use brood_es::fixed::log2;
use serde::{Deserialize, Serialize};

use crate::sample::even_runs;
use crate::shape::{Shape, VOCABULARY};

/// The channels that stand in for biases, and the embedding's value in them.
const CHANNELS: usize = 4;
const LEVEL: i32 = 127;

/// A sample is this many evenly spread runs of [`RUN`] bytes.
const RUNS: usize = 512;
const RUN: usize = 512;

/// The most that a byte is said to cost, in 1/8 bit.
const MAX_COST: u8 = 17 * 8;

/// What each byte costs under the frequencies of a sample of the text, in 1/8 bit. It is stored in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Prior(Box<[u8; VOCABULARY]>);

impl Prior {
    /// Counts all of a short text, and a sample of a long one.
    pub fn of(text: &[u8]) -> Self {
        let mut counts = [0_u64; VOCABULARY];
        even_runs(text, RUN, RUNS * RUN).flatten().for_each(|&byte| counts[usize::from(byte)] += 1);
        let total = counts.iter().sum();
        let cost = |count| ((log2(total) - log2(count)) >> 13).min(MAX_COST.into()) as u8;
        Self(Box::new(counts.map(|count| if count == 0 { MAX_COST } else { cost(count) })))
    }

    /// A byte that costs 10 bits gets weights of 0, and each bit less adds 16: they stay from −112 to 127.
    pub(crate) fn write(&self, shape: Shape, master: &mut [i32]) {
        for (byte, &cost) in self.0.iter().enumerate() {
            let row = byte * shape.hidden();
            let weight = ((80 - i32::from(cost.min(MAX_COST))) * 2).min(127);
            master[shape.embedding().at + row..][..CHANNELS].fill(LEVEL << 16);
            master[shape.head().at + row..][..CHANNELS].fill(weight << 16);
        }
    }
}

impl TryFrom<String> for Prior {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let cost =
            |two: &[u8]| Some((16 * char::from(two[0]).to_digit(16)? + char::from(*two.get(1)?).to_digit(16)?) as u8);
        let costs: Option<Vec<u8>> = text.as_bytes().chunks(2).map(cost).collect();
        costs.and_then(|costs| costs.try_into().ok()).map(Self).ok_or("the prior is not 512 hexadecimal digits")
    }
}

impl From<Prior> for String {
    fn from(prior: Prior) -> String {
        prior.0.iter().map(|cost| format!("{cost:02x}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::State;

    #[test]
    fn costs_follow_the_whole_of_a_long_text() {
        let text = [vec![b'a'; 3 << 20], vec![b'b'; 1 << 20]].concat();
        assert_eq!([b'a', b'b', b'c'].map(|byte| Prior::of(&text).0[usize::from(byte)]), [3, 16, MAX_COST]);
    }

    #[test]
    fn any_costs_give_weights_in_range() {
        let shape = Shape::new(32, 1).unwrap();
        for prior in [Prior::of(b""), Prior::of(b"a"), Prior(Box::new(std::array::from_fn(|byte| byte as u8)))] {
            let mut master = vec![0; shape.parameters()];
            prior.write(shape, &mut master);
            assert!(State::new(shape, master).is_ok());
        }
    }

    #[test]
    fn it_reads_back_and_other_text_is_refused() {
        let prior = Prior::of(b"one for sorrow");
        assert_eq!(String::from(prior.clone()).try_into(), Ok(prior));
        for text in ["0".repeat(511), "0".repeat(514), "g".repeat(512), "é".repeat(256)] {
            assert!(Prior::try_from(text).is_err());
        }
    }
}
