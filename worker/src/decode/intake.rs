//! Turns a request into sequences that the device can take as they are.

use std::sync::Arc;

use brood_models::{Message, Prompt, Sampling};
use brood_proto::wire::{self, GenerateRequest, MAX_PROMPT_TOKENS, Start, prompt};

use super::weights::{Sources, Version};

/// A request that has been tokenized and checked.
pub(super) struct PreparedRequest {
    pub id: u64,
    pub version: Version,
    /// One for each prompt.
    pub starts: Vec<Start>,
    /// The choices for each prompt.
    pub n: u32,
    pub sampling: Arc<Sampling>,
    pub top_logprobs: Option<u32>,
}

/// Tokenizes and checks a request. An error is what the client is told.
pub(super) fn prepare(id: u64, request: GenerateRequest, sources: &Sources) -> Result<PreparedRequest, String> {
    let version = sources.get(&request.model).ok_or("the worker does not hold the model")?.version();
    let sampling = sampling(&request);
    let n = request.choices_each();
    let top_logprobs = request.top_logprobs;
    version.reader.check(&sampling).map_err(|error| error.to_string())?;
    let step = version.step;
    let ids_only = !version.reader.has_text();
    let mut starts = Vec::new();
    let mut tokens = 0;
    for given in request.prompts {
        let prompt_ids = version.reader.prompt_ids(&prompt(given)).map_err(|error| error.to_string())?;
        tokens += prompt_ids.len();
        if tokens > MAX_PROMPT_TOKENS {
            return Err(format!("the prompts have {tokens} tokens, but a request may have {MAX_PROMPT_TOKENS}"));
        }
        starts.push(Start { prompt_ids, step, ids_only });
    }
    Ok(PreparedRequest { id, version, starts, n, sampling: sampling.into(), top_logprobs })
}

fn prompt(given: wire::Prompt) -> Prompt {
    let message = |said: wire::ChatMessage| Message::new(said.role, said.content);
    match given.kind {
        Some(prompt::Kind::Text(text)) => Prompt::Text(text),
        Some(prompt::Kind::Tokens(tokens)) => Prompt::Ids(tokens.ids),
        Some(prompt::Kind::Chat(chat)) => Prompt::Chat(chat.messages.into_iter().map(message).collect()),
        None => Prompt::Ids(Vec::new()),
    }
}

fn sampling(request: &GenerateRequest) -> Sampling {
    let mut sampling = Sampling::default();
    sampling.max_tokens = request.max_tokens.map_or(sampling.max_tokens, |most| most as usize);
    sampling.temperature = request.temperature.unwrap_or(sampling.temperature);
    sampling.top_p = request.top_p.unwrap_or(sampling.top_p);
    sampling.top_k = request.top_k as usize;
    sampling.seed = request.seed;
    sampling.ignore_eos = request.ignore_eos;
    sampling.stop = request.stop.clone();
    sampling.stop_ids = request.stop_ids.clone();
    sampling
}
