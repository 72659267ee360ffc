//! The limits on a request, which `docs/serving.md` states, and the checks that need no model.

use std::time::Duration;

use brood_proto::wire::{GenerateRequest, MAX_CHOICES, MAX_PROMPT_BYTES, MAX_PROMPT_TOKENS, Prompt, lookup, prompt};

use crate::error::{ApiError, ErrorKind};

/// Of an HTTP body, and of a gRPC request.
pub const MAX_BODY_BYTES: usize = 2 << 20;

/// The most requests that wait for a slot, and their bytes.
pub const MAX_QUEUED_REQUESTS: usize = 1024;
pub const MAX_QUEUED_BYTES: usize = 128 << 20;

/// The most tokens, each of their candidates counting as one more, in an answer that is not streamed.
pub const MAX_UNSTREAMED_TOKENS: u32 = 1 << 18;

/// How many such tokens a stream's reader may fall behind.
pub const MAX_UNREAD_TOKENS: usize = 1 << 16;

/// A request is given to this many workers at most, in case it is what ends them.
pub const MAX_ATTEMPTS: u32 = 3;

/// How long a request waits for a model whose workers are all gone, as they are for a moment in a restart.
pub const WORKER_GRACE: Duration = Duration::from_secs(5);

const MAX_TOP_LOGPROBS: u32 = 20;
const MAX_MESSAGES: usize = 4096;
const MAX_BIASED_TOKENS: usize = 1 << 14;
const MAX_SCHEMA_BYTES: usize = 256 << 10;

fn check_prompts(prompts: &[Prompt]) -> Result<(), ApiError> {
    let mut name = "prompt";
    for prompt in prompts {
        let kind =
            prompt.kind.as_ref().ok_or(ApiError::invalid_parameter("prompt", "must have text, tokens or a chat"))?;
        let prompt::Kind::Chat(chat) = kind else { continue };
        name = "messages";
        if !(1..=MAX_MESSAGES).contains(&chat.messages.len()) {
            return Err(ApiError::invalid_parameter(name, format!("must number 1 to {MAX_MESSAGES}")));
        }
        if chat.continue_final_message && chat.add_generation_prompt == Some(true) {
            return Err(ApiError::invalid_parameter("continue_final_message", "cannot go with add_generation_prompt"));
        }
    }
    let bytes: usize = prompts.iter().map(Prompt::text_bytes).sum();
    if prompts.is_empty() {
        return Err(ApiError::invalid_parameter(name, "is missing"));
    }
    if bytes > MAX_PROMPT_BYTES {
        let error =
            ApiError::invalid_parameter(name, format!("may have {MAX_PROMPT_BYTES} bytes of text, not {bytes}"));
        let is_one_prompt = prompts.len() == 1;
        return Err(if is_one_prompt { ApiError { kind: ErrorKind::PromptTooLong, ..error } } else { error });
    }
    Ok(())
}

pub fn check(request: &GenerateRequest) -> Result<(), ApiError> {
    check_prompts(&request.prompts)?;
    let is_penalty = |penalty: f64| (-2.0..=2.0).contains(&penalty);
    let (name, problem) = if !(1..=MAX_CHOICES).contains(&request.choices()) {
        let name = if request.prompts.len() > MAX_CHOICES { "prompt" } else { "n" };
        (name, format!("must give from 1 to {MAX_CHOICES} choices in all, not {}", request.choices()))
    } else if request.temperature.is_some_and(|temperature| !(0.0..f64::INFINITY).contains(&temperature)) {
        ("temperature", "must be a finite number, 0 or more".into())
    } else if request.top_p.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
        ("top_p", "must be from 0 to 1".into())
    } else if !(0.0..=1.0).contains(&request.min_p) {
        ("min_p", "must be from 0 to 1".into())
    } else if !is_penalty(request.presence_penalty) {
        ("presence_penalty", "must be from -2 to 2".into())
    } else if !is_penalty(request.frequency_penalty) {
        ("frequency_penalty", "must be from -2 to 2".into())
    } else if request.repetition_penalty.is_some_and(|penalty| !(0.001..=1000.0).contains(&penalty)) {
        ("repetition_penalty", "must be from 0.001 to 1000".into())
    } else if request.logit_bias.len() > MAX_BIASED_TOKENS {
        ("logit_bias", format!("may name {MAX_BIASED_TOKENS} tokens at most"))
    } else if request.logit_bias.values().any(|bias| !(-100.0..=100.0).contains(bias)) {
        ("logit_bias", "must have numbers from -100 to 100".into())
    } else if let Some(max_tokens) = request.max_tokens.filter(|&max_tokens| max_tokens < request.min_tokens) {
        ("min_tokens", format!("must not be above max_tokens, which is {max_tokens}"))
    } else if request.json_schema.as_ref().is_some_and(|schema| schema.len() > MAX_SCHEMA_BYTES) {
        ("response_format", format!("is too large: a schema may have {MAX_SCHEMA_BYTES} bytes"))
    } else {
        return check_top_logprobs("top_logprobs", request.top_logprobs());
    };
    Err(ApiError::invalid_parameter(name, problem))
}

pub fn check_lookup(lookup: &lookup::Kind) -> Result<(), ApiError> {
    match lookup {
        lookup::Kind::Tokenize(request) => check_prompts(request.prompt.as_slice()),
        lookup::Kind::Detokenize(request) if request.ids.len() > MAX_PROMPT_TOKENS => {
            Err(ApiError::invalid_parameter("tokens", format!("may number {MAX_PROMPT_TOKENS} at most")))
        }
        lookup::Kind::Detokenize(_) | lookup::Kind::Info(_) => Ok(()),
    }
}

/// Each of the two HTTP endpoints has its own `name` for it.
pub fn check_top_logprobs(name: &str, count: u32) -> Result<(), ApiError> {
    if count > MAX_TOP_LOGPROBS {
        Err(ApiError::invalid_parameter(name, format!("must be from 0 to {MAX_TOP_LOGPROBS}")))
    } else {
        Ok(())
    }
}
