//! Turns a request into sequences that the device can take as they are.

use std::sync::Arc;

use brood_models::{Message, Prompt, Sampling};
use brood_proto::wire::{self, GenerateRequest, MAX_PROMPT_TOKENS, Start, prompt};

use super::shelf::{Edition, Sources};

/// A request that has been tokenized and checked.
pub(super) struct Job {
    pub id: u64,
    pub edition: Edition,
    /// One for each prompt.
    pub starts: Vec<Start>,
    /// The choices for each prompt.
    pub n: u32,
    pub sampling: Arc<Sampling>,
    pub top_logprobs: Option<u32>,
}

/// The error is for the client.
pub(super) fn prepare(id: u64, request: GenerateRequest, sources: &Sources) -> Result<Job, String> {
    let edition = sources.get(&request.model).ok_or("the worker does not hold the model")?.edition();
    let (sampling, n, top_logprobs) = (sampling(&request), request.choices_each(), request.top_logprobs);
    edition.reader.check(&sampling).map_err(|error| error.to_string())?;
    let (step, ids_only) = (edition.copy.as_ref().map(|(step, _)| *step), !edition.reader.has_text());
    let (mut starts, mut tokens) = (Vec::new(), 0);
    for given in request.prompts {
        let prompt_ids = edition.reader.prompt_ids(&prompt(given)).map_err(|error| error.to_string())?;
        tokens += prompt_ids.len();
        if tokens > MAX_PROMPT_TOKENS {
            return Err(format!("the prompts have {tokens} tokens, but a request may have {MAX_PROMPT_TOKENS}"));
        }
        starts.push(Start { prompt_ids, step, ids_only });
    }
    Ok(Job { id, edition, starts, n, sampling: sampling.into(), top_logprobs })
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
    (sampling.top_k, sampling.seed, sampling.ignore_eos) = (request.top_k as usize, request.seed, request.ignore_eos);
    (sampling.stop, sampling.stop_ids) = (request.stop.clone(), request.stop_ids.clone());
    sampling
}
