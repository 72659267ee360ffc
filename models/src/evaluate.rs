//! How well a model with a tokenizer predicts a text, in a unit that does not depend on the tokenizer.

use crate::engine::{Feed, Output, Want};
use crate::error::{Error, Result};
use crate::generate::check_ids;
use crate::model::Model;

/// The tokens in a window, unless the caller chooses.
const WINDOW: usize = 2048;
/// The bytes that are tokenized at once.
const PIECE: usize = 256 << 10;

/// A model's loss on a text.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Evaluation {
    /// The summed cost of the tokens.
    pub bits: f64,
    /// The tokens predicted.
    pub tokens: u64,
    /// The bytes that they spell: at the end the whole text's, and until then an estimate.
    pub bytes: u64,
}

impl Evaluation {
    /// The mean loss.
    pub fn bits_per_byte(self) -> f64 {
        self.bits / self.bytes as f64
    }
}

/// Scores every token of `text` once, in windows that each start from an empty slot 0. A window first reads BOS, if
/// the tokenizer adds that to every text, and otherwise the token before it. `progress` is called after each.
pub fn evaluate(
    model: &mut Model,
    text: &[u8],
    window: Option<usize>,
    mut progress: impl FnMut(Evaluation),
) -> Result<Evaluation> {
    let mut rest = str::from_utf8(text).map_err(|cause| {
        Error::Input(format!(
            "the text is not UTF-8 at byte {}, so it cannot be tokenized; convert it",
            cause.valid_up_to()
        ))
    })?;
    let (vocabulary, limits) = (model.vocabulary.clone(), model.decoder.limits());
    vocabulary.require_text()?;
    let window = window.unwrap_or(WINDOW).clamp(1, limits.context);
    let (bos, mut before) = (vocabulary.bos(), vocabulary.start()?);
    let (mut total, mut unscored) = (Evaluation::default(), Vec::new());
    while !rest.is_empty() {
        let piece;
        (piece, rest) = rest.split_at(piece_len(rest));
        unscored.extend(vocabulary.tokenize(piece, false)?);
        check_ids("the tokenizer's id", &unscored, limits)?;
        let ready = unscored.len() - if rest.is_empty() { 0 } else { unscored.len() % window };
        for targets in unscored[..ready].chunks(window) {
            total.bits += bits(model, bos.unwrap_or(before), targets)?;
            total.tokens += targets.len() as u64;
            total.bytes += targets.iter().map(|&id| vocabulary.token_bytes(id, true).len() as u64).sum::<u64>();
            before = targets[targets.len() - 1];
            progress(Evaluation { bytes: total.bytes.clamp(1, text.len() as u64), ..total });
        }
        unscored.drain(..ready);
    }
    Ok(Evaluation { bytes: text.len() as u64, ..total })
}

/// A piece ends between a word and a space, where tokenizers cut anyway.
fn piece_len(text: &str) -> usize {
    if text.len() <= PIECE {
        return text.len();
    }
    let gap = text.as_bytes()[..PIECE].windows(2).rposition(|pair| !pair[0].is_ascii_whitespace() && pair[1] == b' ');
    gap.map_or_else(|| text.floor_char_boundary(PIECE), |at| at + 1)
}

fn bits(model: &mut Model, first: u32, targets: &[u32]) -> Result<f64> {
    let ids = [&[first], &targets[..targets.len() - 1]].concat();
    model.decoder.clear(0);
    match model.decoder.step(&[Feed { slot: 0, ids: &ids, want: Want::Logprobs(targets) }])?.pop() {
        Some(Output::Logprobs(all)) => Ok(-all.into_iter().map(f64::from).sum::<f64>() / std::f64::consts::LN_2),
        _ => Err(Error::Device("the decoder gave no log-probabilities".into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piece_splits_no_word_and_no_character() {
        assert_eq!(piece_len(&"ab  ".repeat(PIECE)), PIECE - 2);
        assert_eq!(piece_len(&"€".repeat(PIECE)), PIECE / 3 * 3);
    }
}
