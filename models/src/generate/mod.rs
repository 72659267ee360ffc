//! Turns any model's logits into a stream of tokens and text.

mod sampling;
mod text;

use serde::{Deserialize, Serialize};

use self::sampling::Sampler;
pub use self::sampling::Sampling;
use self::text::TextStream;
use crate::error::Result;

/// One model reading one sequence.
pub(crate) trait Decoder: Send {
    /// Reads at least one token, and sets `logits` to those of the next, in nats.
    fn read(&mut self, tokens: &[u32], logits: &mut Vec<f32>) -> Result<()>;

    /// The bytes that a new token adds to the text. They may be part of a character.
    fn spell(&mut self, token: u32) -> Vec<u8>;

    /// Whether the model ends its text with this token.
    fn ends_text(&self, token: u32) -> bool;
}

/// What a model is to continue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Prompt {
    /// Text, to be cut into the model's tokens.
    Text(String),
    /// Tokens, taken as they are.
    Ids(Vec<u32>),
}

/// Why a generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// It reached [`Sampling::max_tokens`].
    Length,
    /// It made a stop string, or the model ended its text.
    Stop,
}

/// One new token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its place in the model's vocabulary.
    pub id: u32,
    /// The natural logarithm of its probability, before temperature, top-k and top-p.
    pub logprob: f64,
    /// The text that is now certain. Part of a character, or what may begin a stop string, comes with a later token.
    pub text: String,
}

/// A whole generation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, without its stop string. Bytes that are not UTF-8 become U+FFFD.
    pub text: String,
    /// The tokens that the model read first.
    pub prompt_ids: Vec<u32>,
    /// The new tokens, with those of a stop string.
    pub token_ids: Vec<u32>,
    /// The [`Token::logprob`] of each.
    pub logprobs: Vec<f64>,
    /// Why it ended.
    pub finish_reason: FinishReason,
}

/// A generation under way. Iterate it to stream tokens, or [`complete`](Self::complete) it.
pub struct Generation<'a> {
    decoder: Box<dyn Decoder + 'a>,
    sampler: Sampler,
    stream: TextStream,
    logits: Vec<f32>,
    ignore_eos: bool,
    /// Tokens that may still be made.
    left: usize,
    so_far: Completion,
}

impl<'a> Generation<'a> {
    pub(crate) fn new(decoder: Box<dyn Decoder + 'a>, prompt_ids: Vec<u32>, sampling: &Sampling) -> Result<Self> {
        sampling.check()?;
        Ok(Self {
            decoder,
            sampler: Sampler::new(sampling),
            stream: TextStream::new(sampling.stop.clone()),
            logits: Vec::new(),
            ignore_eos: sampling.ignore_eos,
            left: sampling.max_tokens,
            so_far: Completion {
                text: String::new(),
                prompt_ids,
                token_ids: Vec::new(),
                logprobs: Vec::new(),
                finish_reason: FinishReason::Length,
            },
        })
    }

    /// Makes the remaining tokens, and gives them with those already streamed.
    pub fn complete(mut self) -> Result<Completion> {
        self.try_for_each(|token| token.map(drop))?;
        Ok(self.so_far)
    }

    fn advance(&mut self) -> Result<Token> {
        let unread = self.so_far.token_ids.last().map_or(&self.so_far.prompt_ids[..], std::slice::from_ref);
        self.decoder.read(unread, &mut self.logits)?;
        let (id, logprob) = self.sampler.draw(&self.logits);
        let ended = !self.ignore_eos && self.decoder.ends_text(id);
        let bytes = if ended { Vec::new() } else { self.decoder.spell(id) };
        let (text, stopped) = self.stream.push(&bytes, ended || self.left == 0);
        if ended || stopped {
            (self.left, self.so_far.finish_reason) = (0, FinishReason::Stop);
        }
        self.so_far.text += &text;
        self.so_far.token_ids.push(id);
        self.so_far.logprobs.push(logprob);
        Ok(Token { id, logprob, text })
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Result<Token>> {
        self.left = self.left.checked_sub(1)?;
        Some(self.advance().inspect_err(|_| self.left = 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts on from the last token read, and spells each as two letters. Token 3 ends its text.
    struct Counter;

    impl Decoder for Counter {
        fn read(&mut self, tokens: &[u32], logits: &mut Vec<f32>) -> Result<()> {
            *logits = (0..8).map(|id| f32::from(id == tokens[tokens.len() - 1] + 1)).collect();
            Ok(())
        }

        fn spell(&mut self, token: u32) -> Vec<u8> {
            vec![b'a' + token as u8, b'A' + token as u8]
        }

        fn ends_text(&self, token: u32) -> bool {
            token == 3
        }
    }

    fn count(max_tokens: usize, stop: &str, ignore_eos: bool) -> (String, Vec<u32>, FinishReason) {
        let sampling =
            Sampling { max_tokens, temperature: 0.0, stop: vec![stop.into()], ignore_eos, ..Sampling::default() };
        let done = Generation::new(Box::new(Counter), vec![5, 0], &sampling).unwrap().complete().unwrap();
        (done.text, done.token_ids, done.finish_reason)
    }

    #[test]
    fn it_ends_at_the_length_the_end_token_or_a_stop_string() {
        use FinishReason::{Length, Stop};
        assert_eq!(count(0, "x", false), (String::new(), vec![], Length));
        assert_eq!(count(2, "Cx", false), ("bBcC".into(), vec![1, 2], Length));
        assert_eq!(count(5, "Cx", false), ("bBcC".into(), vec![1, 2, 3], Stop));
        assert_eq!(count(4, "x", true), ("bBcCdDeE".into(), vec![1, 2, 3, 4], Length));
        assert_eq!(count(2, "Bc", false), ("b".into(), vec![1, 2], Stop));
    }
}
