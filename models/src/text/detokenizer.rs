//! The bytes of one token.
//!
//! A tokenizer's own decoder gives strings, so it cannot give part of a character, and it strips the space before a
//! text's first word, which a continuation needs.

use tokenizers::{Decoder, DecoderWrapper};

/// Stands before a token, so that the decoder does not take it for the start of a text.
const ANCHOR: &str = "a";

pub(super) struct Detokenizer {
    /// Each character of a token stands for a byte, as in GPT-2.
    byte_level: bool,
    /// `<0x0A>` stands for a byte, as in SentencePiece.
    byte_fallback: bool,
    decoder: Option<DecoderWrapper>,
}

impl Detokenizer {
    pub(super) fn new(decoder: Option<&DecoderWrapper>) -> Self {
        let has = |test| decoder.is_some_and(|decoder| any_step(decoder, test));
        Self {
            byte_level: has(|step| matches!(step, DecoderWrapper::ByteLevel(_))),
            byte_fallback: has(|step| matches!(step, DecoderWrapper::ByteFallback(_))),
            decoder: decoder.cloned(),
        }
    }

    /// Whether the decoder takes away the space before a text's first word.
    pub(super) fn strips_first_space(&self) -> bool {
        let decoded = |decoder: &DecoderWrapper| decoder.decode(vec![format!("▁{ANCHOR}")]).unwrap_or_default();
        self.decoder.as_ref().is_none_or(|decoder| decoded(decoder) == ANCHOR)
    }

    /// A token that was `added` to a byte-level vocabulary is plain text.
    pub(super) fn bytes(&self, token: String, added: bool) -> Vec<u8> {
        if self.byte_level {
            let bytes = token.chars().map(byte_of).collect::<Option<_>>().filter(|_| !added);
            return bytes.unwrap_or_else(|| token.into());
        }
        let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')).filter(|_| self.byte_fallback);
        if let Some(byte) = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            return vec![byte];
        }
        let Some(decoder) = &self.decoder else { return format!(" {token}").into() };
        let text = decoder.decode(vec![ANCHOR.into(), token.clone()]).unwrap_or_default();
        text.strip_prefix(ANCHOR).unwrap_or(&token).into()
    }
}

fn any_step(decoder: &DecoderWrapper, test: fn(&DecoderWrapper) -> bool) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(|step| any_step(step, test)),
        step => test(step),
    }
}

/// The printable bytes of Latin-1 stand for themselves, and the others follow in order from U+0100.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}
