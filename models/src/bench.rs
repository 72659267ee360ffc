//! Times generation, through the batcher that generates for everyone else.

use std::time::Instant;

use brood_es::noise::split_mix;
use brood_kernels::llm::Traffic;

use crate::engine::Decoder;
use crate::error::{Error, Result};
use crate::generate::{Batcher, Event, Sampling};
use crate::model::Model;

/// The most tokens in all the prompts of a round, which are held in memory together.
const MAX_PROMPT_TOKENS: usize = 1 << 26;

/// What each slot of a model does in a round.
#[derive(Clone, Debug)]
pub struct Workload {
    /// It reads this many random ids, and draws its first token.
    pub prompt_tokens: usize,
    /// Then it makes this many more.
    pub new_tokens: usize,
    /// How they are drawn. Its length and its EOS are not heeded.
    pub sampling: Sampling,
}

impl Workload {
    /// The context that one sequence needs.
    pub fn context(&self) -> usize {
        self.prompt_tokens + 1 + self.new_tokens
    }
}

/// How long a round took.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Until every sequence had its first token.
    pub prompt_seconds: f64,
    /// For all of `steps`.
    pub decode_seconds: f64,
    /// The later steps, in each of which every sequence made a token. They are too few only if the context filled.
    pub steps: usize,
    /// That of the middle step. EGG has none: its weights stay in the processor's cache.
    pub traffic: Option<Traffic>,
}

/// Runs a workload in all of a model's slots, which must be empty, and empties them again.
pub fn time_round(model: &mut Model, workload: &Workload) -> Result<Timing> {
    let decoder = model.decoder.as_mut();
    let mut batcher = Batcher::new(decoder, model.vocabulary.clone());
    let timing = join_all(&mut batcher, decoder, workload).and_then(|()| time(&mut batcher, decoder, workload));
    batcher.dismiss(decoder);
    timing
}

fn join_all(batcher: &mut Batcher, decoder: &dyn Decoder, workload: &Workload) -> Result<()> {
    let limits = decoder.limits();
    if workload.context() > limits.context {
        let (needed, context) = (workload.context(), limits.context);
        return Err(Error::Input(format!(
            "a sequence of {needed} tokens exceeds the context of {context}; raise --context"
        )));
    }
    if limits.slots * workload.prompt_tokens > MAX_PROMPT_TOKENS {
        let advice = "lower --batch or --prompt-tokens";
        return Err(Error::Input(format!("the prompts may have {MAX_PROMPT_TOKENS} tokens in all; {advice}")));
    }
    let sampling = Sampling { max_tokens: usize::MAX, ignore_eos: true, ..workload.sampling.clone() };
    for seed in 0..limits.slots as u64 {
        let id = |at: usize| (split_mix(seed, at as u64) % limits.vocabulary as u64) as u32;
        batcher
            .join((0..workload.prompt_tokens).map(id).collect(), &Sampling { seed: Some(seed), ..sampling.clone() })?;
    }
    Ok(())
}

fn time(batcher: &mut Batcher, decoder: &mut dyn Decoder, workload: &Workload) -> Result<Timing> {
    let (batch, start) = (decoder.limits().slots, Instant::now());
    // A sequence that has read its prompt goes on while the others read theirs, so it may fill its context early.
    let too_short =
        || Error::Input("a sequence filled its context before all prompts were read; raise --context".into());
    while step(batcher, decoder)? < batch {
        if batcher.room() > 0 {
            return Err(too_short());
        }
    }
    let prompt_seconds = start.elapsed().as_secs_f64();
    let position = (0..batch).map(|slot| decoder.position(slot)).sum::<usize>() / batch;
    let (start, mut steps) = (Instant::now(), 0);
    while steps < workload.new_tokens && batcher.room() == 0 {
        step(batcher, decoder)?;
        steps += 1;
    }
    let (decode_seconds, traffic) = (start.elapsed().as_secs_f64(), decoder.traffic(position + steps / 2));
    if steps == 0 { Err(too_short()) } else { Ok(Timing { prompt_seconds, decode_seconds, steps, traffic }) }
}

/// Says how many sequences made a token.
fn step(batcher: &mut Batcher, decoder: &mut dyn Decoder) -> Result<usize> {
    Ok(batcher.step(decoder)?.iter().filter(|(_, event)| matches!(event, Event::Token(_))).count())
}
