//! Turns a request into sequences that the device can take as they are, and answers questions for the tokenizer.

use std::sync::Arc;

use brood_models::internal::{ChatEnd, ChatOptions, JsonObject, PromptError, Reader};
use brood_models::{Message, Prompt, Sampling};
use brood_proto::wire::{
    self, DetokenizeResponse, GenerateRequest, Lookup, LookupResult, MAX_ECHOED_TOKENS, MAX_PROMPT_BYTES,
    MAX_PROMPT_TOKENS, Start, TokenizeRequest, TokenizeResponse, TokenizerInfo, lookup, lookup_result, progress_entry,
    prompt,
};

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

/// What the client is told in place of an answer.
pub(super) enum Refusal {
    Invalid(String),
    TooLong(String),
    BadSchema(String),
}

impl From<Refusal> for progress_entry::Kind {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(problem) => Self::Refused(problem),
            Refusal::TooLong(problem) => Self::TooLong(problem),
            Refusal::BadSchema(problem) => Self::BadSchema(problem),
        }
    }
}

impl Refusal {
    pub fn new(problem: impl ToString) -> Self {
        Self::Invalid(problem.to_string())
    }
}

impl From<brood_models::Error> for Refusal {
    fn from(error: brood_models::Error) -> Self {
        Self::new(error)
    }
}

impl From<PromptError> for Refusal {
    fn from(error: PromptError) -> Self {
        match error {
            PromptError::TooLong(error) => Self::TooLong(error.to_string()),
            PromptError::Invalid(error) => Self::new(error),
        }
    }
}

fn version(sources: &Sources, model: &str) -> Result<Version, Refusal> {
    Ok(sources.get(model).ok_or_else(|| Refusal::new("the worker does not hold the model"))?.version())
}

/// Tokenizes and checks a request, and compiles its JSON schema.
pub(super) fn prepare(id: u64, request: GenerateRequest, sources: &Sources) -> Result<PreparedRequest, Refusal> {
    let version = version(sources, &request.model)?;
    let reader = &version.reader;
    let sampling = sampling(&request, reader)?;
    let n = request.choices_each();
    let top_logprobs = request.top_logprobs;
    let step = version.step;
    let ids_only = !reader.has_text();
    let mut starts = Vec::new();
    let mut tokens = 0;
    for given in request.prompts {
        let prompt = prompt(given)?;
        let prompt_ids = reader.prompt_ids_within(&prompt, MAX_PROMPT_TOKENS)?;
        tokens += prompt_ids.len();
        if tokens > MAX_PROMPT_TOKENS {
            return Err(Refusal::new(format!(
                "the prompts have {tokens} tokens, but a request may have {MAX_PROMPT_TOKENS}"
            )));
        }
        let prompt_text =
            if request.echo { within_limit(reader.prompt_text(&prompt, &prompt_ids)?)? } else { String::new() };
        starts.push(Start { prompt_ids, step, ids_only, prompt_text });
    }
    let echoed = tokens * n as usize * (1 + top_logprobs.unwrap_or(0) as usize);
    if sampling.extra.scores_prompt && echoed > MAX_ECHOED_TOKENS {
        let limit = format!("a request may have {MAX_ECHOED_TOKENS}; send fewer prompts at once");
        return Err(Refusal::new(format!("echo would give {echoed} log-probabilities, but {limit}")));
    }
    Ok(PreparedRequest { id, version, starts, n, sampling: sampling.into(), top_logprobs })
}

/// A text must fit a report.
fn within_limit(text: String) -> Result<String, Refusal> {
    match text.len() {
        ..=MAX_PROMPT_BYTES => Ok(text),
        bytes => Err(Refusal::new(format!("the text has {bytes} bytes, but at most {MAX_PROMPT_BYTES} are given"))),
    }
}

fn prompt(given: wire::Prompt) -> Result<Prompt, Refusal> {
    let json =
        |name: &str, text: &str| text.parse::<JsonObject>().map_err(|error| Refusal::new(format!("{name}: {error}")));
    let chat = match given.kind {
        Some(prompt::Kind::Text(text)) => return Ok(Prompt::Text(text)),
        Some(prompt::Kind::Tokens(tokens)) => return Ok(Prompt::Ids(tokens.ids)),
        None => return Ok(Prompt::Ids(Vec::new())),
        Some(prompt::Kind::Chat(chat)) => chat,
    };
    let end = match (chat.continue_final_message, chat.add_generation_prompt) {
        (true, _) => ChatEnd::WithinFinalMessage,
        (false, Some(false)) => ChatEnd::AfterFinalMessage,
        (false, _) => ChatEnd::GenerationPrompt,
    };
    let template_kwargs = json("template_kwargs", &chat.template_kwargs)?;
    let mut messages = Vec::with_capacity(chat.messages.len());
    for message in chat.messages {
        messages.push(Message::with_extra(message.role, message.content, json("a message's extra", &message.extra)?));
    }
    Ok(Prompt::ChatWith(messages, ChatOptions { template_kwargs, reasoning_effort: chat.reasoning_effort, end }))
}

fn sampling(request: &GenerateRequest, reader: &Reader) -> Result<Sampling, Refusal> {
    let mut sampling = Sampling::default();
    sampling.max_tokens = request.max_tokens.map_or(sampling.max_tokens, |most| most as usize);
    sampling.temperature = request.temperature.unwrap_or(sampling.temperature);
    sampling.top_p = request.top_p.unwrap_or(sampling.top_p);
    sampling.top_k = request.top_k as usize;
    sampling.seed = request.seed;
    sampling.ignore_eos = request.ignore_eos;
    sampling.stop = request.stop.clone();
    sampling.stop_ids = request.stop_ids.clone();
    let extra = &mut sampling.extra;
    extra.presence_penalty = request.presence_penalty;
    extra.frequency_penalty = request.frequency_penalty;
    extra.repetition_penalty = request.repetition_penalty.unwrap_or(1.0);
    extra.min_p = request.min_p;
    extra.logit_bias = request.logit_bias.iter().map(|(&id, &bias)| (id, bias)).collect();
    extra.min_tokens = request.min_tokens as usize;
    extra.skip_special_tokens = request.skip_special_tokens.unwrap_or(true);
    extra.scores_prompt = request.echo && request.top_logprobs.is_some();
    if let Some(schema) = &request.json_schema {
        let unusable = |error: brood_models::Error| Refusal::BadSchema(error.to_string());
        extra.grammar = Some(reader.grammar(schema).map_err(unusable)?);
    }
    reader.check(&sampling)?;
    Ok(sampling)
}

pub(super) fn look_up(lookup: Lookup, sources: &Sources) -> Result<LookupResult, Refusal> {
    let reader = version(sources, &lookup.model)?.reader;
    let kind = match lookup.kind.ok_or_else(|| Refusal::new("a question of no known kind"))? {
        lookup::Kind::Tokenize(request) => lookup_result::Kind::Tokens(tokenize(request, &reader)?),
        lookup::Kind::Detokenize(request) => {
            let text = within_limit(reader.detokenize(&request.ids, request.skip_special_tokens)?)?;
            lookup_result::Kind::Text(DetokenizeResponse { text })
        }
        lookup::Kind::Info(_) => {
            let vocabulary = reader.vocabulary();
            let [bos_token, eos_token, pad_token] =
                ["bos_token", "eos_token", "pad_token"].map(|name| vocabulary.named_token(name).map(String::from));
            let chat_template = vocabulary.chat_template().map(|source| within_limit(source.into())).transpose()?;
            lookup_result::Kind::Info(TokenizerInfo { bos_token, eos_token, pad_token, chat_template })
        }
    };
    Ok(LookupResult { kind: Some(kind) })
}

/// A text need not fit the context, since clients tokenize one to learn whether it does.
fn tokenize(request: TokenizeRequest, reader: &Reader) -> Result<TokenizeResponse, Refusal> {
    let vocabulary = reader.vocabulary();
    let ids = match prompt(request.prompt.unwrap_or_default())? {
        Prompt::Text(text) => vocabulary.tokenize(&text, request.add_special_tokens.unwrap_or(true))?,
        Prompt::ChatWith(messages, options) => {
            let text = within_limit(vocabulary.render_chat(&messages, &options)?)?;
            vocabulary.tokenize(&text, request.add_special_tokens.unwrap_or(false))?
        }
        ids => vocabulary.encode(&ids)?,
    };
    if ids.len() > MAX_PROMPT_TOKENS {
        let problem = format!("the prompt has {} tokens, but a request may have {MAX_PROMPT_TOKENS}", ids.len());
        return Err(Refusal::TooLong(problem));
    }
    Ok(TokenizeResponse { ids, context: reader.max_prompt_len().map(|tokens| tokens as u64) })
}
