//! How far tuning has moved a model on text that has nothing to do with its task, so that forgetting shows.

use brood_kernels::llm::{Engine, kl_divergence};

use crate::engine::{Decoder, Feed, Output, Want};
use crate::error::{Error, Result};
use crate::text::{Prompt, Vocabulary};

/// Every run is measured on this, so changing it changes what the figure means.
const TEXT: &str = "The ferry left an hour late, and by the time it cleared the breakwater the light had nearly gone. \
    A woman in a green coat stood at the rail, holding a letter that she had read twice and still did not believe. \
    \"You will find the house much as it was,\" her brother had written, \"only colder.\"\n\n\
    Rivers shape the land in three ways. They wear rock away, they carry what they have loosened, and they set it \
    down where the current slows. Over thousands of years this builds the wide, flat plains on which most of the \
    world's grain is grown.\n\n\
    To make the dough, rub the butter into the flour until it looks like coarse sand. Add cold water a spoonful at a \
    time, and stop as soon as it holds together. It should rest in a cool place before you roll it out.\n\n\
    The council met again on Tuesday, but the members could not agree on who should pay for the new bridge. Those \
    from the northern villages argued that they would seldom use it, and the vote was put off until the spring.";

/// The base's logits on the fixed text.
pub(super) struct Probe {
    ids: Vec<u32>,
    base_logits: Vec<f32>,
}

fn all_logits(engine: &mut Engine, slot: usize, ids: &[u32]) -> Result<Vec<f32>> {
    let outputs = Decoder::step(engine, &[Feed { slot, ids, want: Want::AllLogits }]);
    engine.clear(slot);
    match outputs?.pop() {
        Some(Output::Logits(logits)) => Ok(logits),
        _ => Err(Error::Device("the decoder gave no logits".into())),
    }
}

impl Probe {
    /// The deltas must be 0, and `slot` empty. A model without a tokenizer has no probe.
    pub(super) fn new(engine: &mut Engine, vocabulary: &Vocabulary, slot: usize) -> Result<Option<Self>> {
        if vocabulary.require_text().is_err() {
            return Ok(None);
        }
        let limits = engine.limits();
        let mut ids = vocabulary.encode(&Prompt::Text(TEXT.into()))?;
        ids.truncate(limits.fitting_tokens().min(256));
        Ok(Some(Self { base_logits: all_logits(engine, slot, &ids)?, ids }))
    }

    /// In nats a token.
    pub(super) fn divergence(&self, engine: &mut Engine, slot: usize) -> Result<f64> {
        let logits = all_logits(engine, slot, &self.ids)?;
        let width = logits.len() / self.ids.len();
        let rows = self.base_logits.chunks(width).zip(logits.chunks(width));
        Ok(rows.map(|(base, tuned)| kl_divergence(base, tuned)).sum::<f64>() / self.ids.len() as f64)
    }
}
