//! Writes a worker's responses as OpenAI's objects: one for a whole answer, or one for each token of a stream.

use std::time::SystemTime;

use brood_proto::wire::generate_response::Kind;
use brood_proto::wire::{FinishReason, GenerateResponse, Start, Token};
use serde::Serialize;

use super::Endpoint;
use super::errors::error_object;
use super::logprobs::Logprobs;
use super::request::ApiRequest;
use crate::error::ApiError;
use crate::router::Delivery;

pub(super) struct ResponseWriter {
    endpoint: Endpoint,
    envelope: Envelope,
    streams: bool,
    logprobs: bool,
    token_ids: bool,
    include_usage: bool,
    usage: Usage,
    choices_each: usize,
    /// Under `echo`, each prompt's text.
    prompt_texts: Option<Vec<String>>,
    /// For each choice that has begun, the characters that its tokens spell so far.
    offsets: Vec<Option<usize>>,
}

#[derive(Serialize)]
struct Envelope {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    /// The step of a run's model. The fingerprint repeats it, for clients that keep only OpenAI's fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<u64>,
    /// Set once the weights of a later step have written some of the answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    system_fingerprint: Option<String>,
}

impl Envelope {
    fn note_step(&mut self, step: Option<u64>) {
        if let (Some(first), Some(last)) = (self.step, step)
            && last > self.last_step.unwrap_or(first)
        {
            self.last_step = step;
            self.system_fingerprint = Some(format!("step-{first}-to-{last}"));
        }
    }
}

#[derive(Clone, Copy, Default, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

#[derive(Serialize)]
struct Object<'a> {
    #[serde(flatten)]
    envelope: &'a Envelope,
    choices: &'a [Choice<'a>],
    /// Under `include_usage`, a chunk that is not the last has it as null.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Usage>>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Message(Message),
    Delta(Message),
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

/// Some of a choice's responses.
#[derive(Clone, Copy)]
struct Piece<'a> {
    tokens: &'a [Token],
    /// How many of them, at the start, echo the prompt.
    echoed: usize,
    finish_reason: Option<&'static str>,
}

pub(super) fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn write_event(out: &mut Vec<u8>, data: &impl Serialize) {
    out.extend(b"data: ");
    serde_json::to_writer(&mut *out, data).expect("an answer's keys are strings");
    out.extend(b"\n\n");
}

impl ResponseWriter {
    pub fn new(parsed: &ApiRequest, endpoint: Endpoint) -> Self {
        let streams = parsed.delivery == Delivery::Stream;
        let (prefix, object) = match endpoint {
            Endpoint::Completions => ("cmpl", "text_completion"),
            Endpoint::Chat => ("chatcmpl", if streams { "chat.completion.chunk" } else { "chat.completion" }),
        };
        let id = format!("{prefix}-{:016x}", brood_proto::random_u64());
        let model = parsed.request.model.clone();
        Self {
            endpoint,
            envelope: Envelope {
                id,
                object,
                created: unix_seconds(),
                model,
                step: None,
                last_step: None,
                system_fingerprint: None,
            },
            streams,
            logprobs: parsed.request.top_logprobs.is_some(),
            token_ids: parsed.return_token_ids,
            include_usage: parsed.include_usage,
            usage: Usage::default(),
            choices_each: parsed.request.choices_each().max(1) as usize,
            prompt_texts: parsed.request.echo.then(|| vec![String::new(); parsed.request.prompts.len()]),
            offsets: Vec::new(),
        }
    }

    /// The object that holds all of a request's responses.
    pub fn whole(mut self, responses: Vec<GenerateResponse>) -> String {
        let count = responses.iter().map(|response| response.choice as usize + 1).max().unwrap_or(0);
        let mut tokens = vec![Vec::new(); count];
        let mut pieces = vec![Piece { tokens: &[], echoed: 0, finish_reason: None }; count];
        for GenerateResponse { choice, kind } in responses {
            let choice = choice as usize;
            match kind {
                Some(Kind::Start(start)) => self.start(choice, &start),
                Some(Kind::Token(token)) => tokens[choice].push(token),
                Some(Kind::PromptToken(token)) => {
                    tokens[choice].push(token);
                    pieces[choice].echoed += 1;
                }
                Some(Kind::FinishReason(reason)) => pieces[choice].finish_reason = Some(FinishReason::word_for(reason)),
                None => {}
            }
        }
        let choice = |(index, piece)| self.choice(index, Piece { tokens: &tokens[index], ..piece });
        let choices: Vec<_> = pieces.into_iter().enumerate().map(choice).collect();
        let object = Object { envelope: &self.envelope, choices: &choices, usage: Some(Some(self.usage)) };
        serde_json::to_string(&object).expect("an answer's keys are strings")
    }

    /// The server-sent events for some of a stream's responses, to be written at once.
    pub fn events(&mut self, responses: &[GenerateResponse]) -> Vec<u8> {
        let mut out = Vec::with_capacity(256 * responses.len());
        for response in responses {
            let index = response.choice as usize;
            let empty = Piece { tokens: &[], echoed: 0, finish_reason: None };
            let piece = match &response.kind {
                Some(Kind::Token(token)) => Piece { tokens: std::slice::from_ref(token), ..empty },
                Some(Kind::PromptToken(token)) => Piece { tokens: std::slice::from_ref(token), echoed: 1, ..empty },
                Some(Kind::FinishReason(reason)) => {
                    Piece { finish_reason: Some(FinishReason::word_for(*reason)), ..empty }
                }
                Some(Kind::Start(start)) => {
                    self.start(index, start);
                    continue;
                }
                None => continue,
            };
            let choices = &[self.choice(index, piece)];
            write_event(
                &mut out,
                &Object { envelope: &self.envelope, choices, usage: self.include_usage.then_some(None) },
            );
        }
        out
    }

    /// A stream's last events. One that has failed ends with its error, and without `[DONE]`.
    pub fn last_events(&self, failure: Option<&ApiError>) -> Vec<u8> {
        let mut out = Vec::new();
        if let Some(error) = failure {
            write_event(&mut out, &error_object(error));
            return out;
        }
        if self.include_usage {
            write_event(&mut out, &Object { envelope: &self.envelope, choices: &[], usage: Some(Some(self.usage)) });
        }
        out.extend(b"data: [DONE]\n\n");
        out
    }

    fn start(&mut self, choice: usize, start: &Start) {
        if let Some(text) = self.prompt_texts.as_mut().and_then(|texts| texts.get_mut(choice / self.choices_each)) {
            text.clone_from(&start.prompt_text);
        }
        self.usage.prompt_tokens += start.prompt_ids.len();
        self.usage.total_tokens += start.prompt_ids.len();
        self.envelope.step = start.step;
        self.envelope.system_fingerprint = start.step.map(|step| format!("step-{step}"));
        self.token_ids |= start.ids_only;
    }

    fn choice<'a>(&mut self, index: usize, Piece { tokens, echoed, finish_reason }: Piece<'a>) -> Choice<'a> {
        let new_tokens = &tokens[echoed..];
        self.usage.completion_tokens += new_tokens.len();
        self.usage.total_tokens += new_tokens.len();
        // A prompt counts once, so it is its first choice that says how much of it was cached.
        if let Some(first) = new_tokens.first().filter(|_| index.is_multiple_of(self.choices_each)) {
            self.usage.prompt_tokens_details.cached_tokens += first.cached_tokens as usize;
        }
        self.envelope.note_step(new_tokens.last().and_then(|token| token.step));
        self.offsets.resize(self.offsets.len().max(index + 1), None);
        let is_first = self.offsets[index].is_none();
        let role = is_first.then_some("assistant");
        let offset = self.offsets[index].get_or_insert(0);
        let prompt_text =
            self.prompt_texts.as_ref().filter(|_| is_first).map(|texts| &*texts[index / self.choices_each]);
        let content = prompt_text.into_iter().chain(new_tokens.iter().map(|token| token.text.as_str())).collect();
        let content = match self.endpoint {
            Endpoint::Completions => Content::Text(content),
            Endpoint::Chat if self.streams => Content::Delta(Message { role, content }),
            Endpoint::Chat => Content::Message(Message { role, content }),
        };
        let logprobs = self.logprobs.then(|| Logprobs::new(self.endpoint, tokens, is_first && echoed > 0, offset));
        let token_ids = self.token_ids.then(|| new_tokens.iter().map(|token| token.id).collect());
        Choice { index, content, logprobs, finish_reason, token_ids }
    }
}
