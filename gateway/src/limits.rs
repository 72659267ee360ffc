//! The limits on a request, which `docs/serving.md` states, and the checks that need no model.

use std::time::Duration;

use brood_proto::wire::{GenerateRequest, MAX_CHOICES, MAX_PROMPT_BYTES, Prompt, prompt};

use crate::error::ApiError;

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

fn text_bytes(prompt: &Prompt) -> Result<usize, ApiError> {
    match &prompt.kind {
        Some(prompt::Kind::Text(text)) => Ok(text.len()),
        Some(prompt::Kind::Tokens(_)) => Ok(0),
        Some(prompt::Kind::Chat(chat)) if (1..=MAX_MESSAGES).contains(&chat.messages.len()) => {
            Ok(chat.messages.iter().map(|message| message.role.len() + message.content.len()).sum())
        }
        Some(prompt::Kind::Chat(_)) => {
            Err(ApiError::invalid_parameter("messages", format!("must number 1 to {MAX_MESSAGES}")))
        }
        None => Err(ApiError::invalid_parameter("prompt", "must have text, tokens or a chat")),
    }
}

pub fn check(request: &GenerateRequest) -> Result<(), ApiError> {
    let bytes = request.prompts.iter().map(text_bytes).sum::<Result<usize, _>>()?;
    let is_chat = request.prompts.iter().any(|prompt| matches!(prompt.kind, Some(prompt::Kind::Chat(_))));
    let (name, problem) = if request.prompts.is_empty() {
        ("prompt", "is missing".into())
    } else if bytes > MAX_PROMPT_BYTES {
        let name = if is_chat { "messages" } else { "prompt" };
        (name, format!("may have {MAX_PROMPT_BYTES} bytes of text, not {bytes}"))
    } else if !(1..=MAX_CHOICES).contains(&request.choices()) {
        let name = if request.prompts.len() > MAX_CHOICES { "prompt" } else { "n" };
        (name, format!("must give from 1 to {MAX_CHOICES} choices in all, not {}", request.choices()))
    } else if request.temperature.is_some_and(|temperature| !(0.0..f64::INFINITY).contains(&temperature)) {
        ("temperature", "must be a finite number, 0 or more".into())
    } else if request.top_p.is_some_and(|share| !(0.0..=1.0).contains(&share)) {
        ("top_p", "must be from 0 to 1".into())
    } else {
        return check_top_logprobs("top_logprobs", request.top_logprobs());
    };
    Err(ApiError::invalid_parameter(name, problem))
}

/// Each of the two HTTP endpoints has its own `name` for it.
pub fn check_top_logprobs(name: &str, count: u32) -> Result<(), ApiError> {
    if count > MAX_TOP_LOGPROBS {
        Err(ApiError::invalid_parameter(name, format!("must be from 0 to {MAX_TOP_LOGPROBS}")))
    } else {
        Ok(())
    }
}
