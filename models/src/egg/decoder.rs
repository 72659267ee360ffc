//! EGG as a decoder: its tokens are bytes, and none of them ends a text.

use brood_es::member::Member;
use brood_es::{Model, VOCABULARY};

use crate::error::{Error, Result};
use crate::generate::{Decoder, Generation, Prompt, Sampling};

/// A logit is worth 1/16 bit.
const NATS_PER_LOGIT: f32 = std::f32::consts::LN_2 / 16.0;

/// Stands in for an empty prompt, since the model predicts nothing before it has read a byte.
const LINE_START: u32 = b'\n' as u32;

struct EggDecoder<'a>(Member<'a>);

impl Decoder for EggDecoder<'_> {
    fn read(&mut self, tokens: &[u32], logits: &mut Vec<f32>) -> Result<()> {
        let last = tokens.iter().fold([0; VOCABULARY], |_, &token| self.0.step(token as u8));
        logits.clear();
        logits.extend(last.map(|logit| f32::from(logit) * NATS_PER_LOGIT));
        Ok(())
    }

    fn spell(&mut self, token: u32) -> Vec<u8> {
        vec![token as u8]
    }

    fn ends_text(&self, _: u32) -> bool {
        false
    }
}

/// Starts to continue `prompt` on the CPU. An empty prompt is read as one newline.
pub fn generate<'a>(model: &'a Model, prompt: &Prompt, sampling: &Sampling) -> Result<Generation<'a>> {
    let mut ids = match prompt {
        Prompt::Text(text) => text.bytes().map(u32::from).collect(),
        Prompt::Ids(ids) => ids.clone(),
    };
    if let Some(id) = ids.iter().find(|&&id| id as usize >= VOCABULARY) {
        return Err(Error::Input(format!("prompt id {id} is out of range: EGG's tokens are the bytes 0 to 255")));
    }
    if ids.is_empty() {
        ids.push(LINE_START);
    }
    Generation::new(Box::new(EggDecoder(Member::new(model, None))), ids, sampling)
}
