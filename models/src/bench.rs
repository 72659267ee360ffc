//! Times generation, through the scheduler that generates for everyone else.

use std::time::Instant;

use brood_es::noise::split_mix;
use brood_kernels::llm::Traffic;

use crate::engine::Decoder;
use crate::error::{Error, Result};
use crate::generate::{Request, Sampling, Scheduler};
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
    /// The later steps, in each of which every sequence made a token.
    pub steps: usize,
    /// That of the middle step. EGG has none: its weights stay in the processor's cache.
    pub traffic: Option<Traffic>,
}

/// Runs a workload in all of a model's slots, which must be empty, and empties them again.
pub fn time_round(model: &mut Model, workload: &Workload) -> Result<Timing> {
    let decoder = model.decoder.as_mut();
    // One step reads all the prompts, and none is skipped for being like another.
    let mut scheduler =
        Scheduler::new(decoder, model.vocabulary.clone()).with_prefill_budget(usize::MAX).without_shared_prefixes();
    let timing = join_all(&mut scheduler, decoder, workload).and_then(|()| time(&mut scheduler, decoder, workload));
    scheduler.cancel_all(decoder);
    timing
}

fn join_all(scheduler: &mut Scheduler, decoder: &dyn Decoder, workload: &Workload) -> Result<()> {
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
    if decoder.sequence_bytes(workload.context() - 1).saturating_mul(limits.slots) > decoder.pool_usage().budget {
        let advice = "lower --batch, or raise --kv-cache-bytes";
        return Err(Error::Input(format!("the KV pool cannot hold {} such sequences at once; {advice}", limits.slots)));
    }
    let sampling = Sampling { max_tokens: usize::MAX, ignore_eos: true, ..workload.sampling.clone() };
    for seed in 0..limits.slots as u64 {
        let prompt = random_prompt(seed, workload.prompt_tokens, limits.vocabulary);
        scheduler.add(Request::new(&prompt, &Sampling { seed: Some(seed), ..sampling.clone() }))?;
    }
    Ok(())
}

pub(crate) fn random_prompt(seed: u64, tokens: usize, vocabulary: usize) -> Vec<u32> {
    (0..tokens as u64).map(|at| (split_mix(seed, at) % vocabulary as u64) as u32).collect()
}

fn time(scheduler: &mut Scheduler, decoder: &mut dyn Decoder, workload: &Workload) -> Result<Timing> {
    let start = Instant::now();
    scheduler.step(decoder)?;
    let prompt_seconds = start.elapsed().as_secs_f64();
    let start = Instant::now();
    for _ in 0..workload.new_tokens {
        scheduler.step(decoder)?;
    }
    let decode_seconds = start.elapsed().as_secs_f64();
    let traffic = decoder.traffic(workload.prompt_tokens + workload.new_tokens / 2);
    Ok(Timing { prompt_seconds, decode_seconds, steps: workload.new_tokens, traffic })
}
