//! `brood generate --server`. It prints what a local run would.

use std::path::Path;

use brood_models::internal::{ChatEnd, ChatOptions};
use brood_models::{Message, Prompt};
use brood_proto::wire::generate_response::Kind;
use brood_proto::wire::{self, FinishReason, GenerateRequest, GenerateResponse, MAX_CHOICES, prompt};
use brood_proto::{Generator, Server};
use serde::Serialize;

use super::generate::{CompletionWriter, Printer};
use crate::failure::{Failure, Result};
use crate::options::Generate;
use crate::prompts;
use crate::screen::units::grouped;
use crate::screen::{log, output};

/// Prompts share a request up to about this many bytes or ids, which is well within a server's limits.
const GROUP_SIZE: usize = 64 << 10;

/// The keys of a local completion, and for a run's model its step.
#[derive(Clone, Default, Serialize)]
struct Completion {
    text: String,
    prompt_ids: Vec<u32>,
    token_ids: Vec<u32>,
    logprobs: Vec<f64>,
    finish_reason: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    prompt_logprobs: Vec<Option<f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<u64>,
    /// Set if the weights of later steps, up to this one, wrote some of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    last_step: Option<u64>,
}

pub fn run(flags: &Generate, server: &Server) -> Result<()> {
    if let Some(flag) = flags.local_only() {
        return Err(Failure::Usage(format!("--{flag} is set where a model is served, so it cannot go with --server")));
    }
    let connect = || Ok::<_, Failure>(Generator::connect(server, &flags.dial.credentials(flags.api_key.secret()?)?)?);
    if let Some(path) = &flags.start.prompts {
        return many(flags, path, connect);
    }
    let mut generator = connect()?;
    let request = request(flags, vec![flags.start.prompt()]);
    if flags.output.json {
        return output::json_line(&complete(&mut generator, request)?[0]);
    }
    let mut printer = Printer::new(true);
    let (mut first_step, mut last_step) = (None, None);
    for response in generator.generate(request)? {
        match response?.kind {
            Some(Kind::Start(start)) => {
                start.step.inspect(|&step| log::line(&format!("the run's model after step {}", grouped(step))));
                first_step = start.step;
                printer = Printer::new(!start.ids_only);
                if flags.sampling.echo {
                    printer.print_prompt(&start.prompt_ids, &start.prompt_text)?;
                }
            }
            Some(Kind::Token(token)) => {
                last_step = token.step;
                printer.print(token.id, &token.text)?;
            }
            Some(Kind::FinishReason(_)) => {
                printer.finish()?;
                if let Some(step) = last_step.filter(|_| last_step > first_step) {
                    log::line(&format!("the run went on meanwhile, up to step {}", grouped(step)));
                }
                return Ok(());
            }
            Some(Kind::PromptToken(_)) | None => {}
        }
    }
    Err(cut_short())
}

fn cut_short() -> Failure {
    Failure::Other("the server ended the answer before it was complete".into())
}

fn many(flags: &Generate, path: &Path, connect: impl FnOnce() -> Result<Generator>) -> Result<()> {
    let entries = prompts::read(path, flags.start.prompt_field.as_deref())?;
    let mut generator = connect()?;
    let mut answers = CompletionWriter::new(entries.len());
    let mut entries = entries.into_iter().peekable();
    let most = MAX_CHOICES.min(flags.start.batch as usize);
    while let Some(first) = entries.next() {
        let mut size = size_of(&first.prompt);
        let mut group = vec![first];
        while group.len() < most
            && let Some(next) = entries.next_if(|next| size + size_of(&next.prompt) <= GROUP_SIZE)
        {
            size += size_of(&next.prompt);
            group.push(next);
        }
        let prompts = group.iter().map(|entry| flags.start.with_chat_options(entry.prompt.clone())).collect();
        let completions = complete(&mut generator, request(flags, prompts)).map_err(|failure| match failure {
            Failure::Usage(cause) if group.len() == 1 => group[0].place.error(cause).into(),
            Failure::Usage(cause) => {
                group[0].place.error(format!("among the next {} prompts: {cause}", group.len())).into()
            }
            other => other,
        })?;
        group.into_iter().zip(completions).try_for_each(|(entry, completion)| answers.print(entry.id, completion))?;
    }
    Ok(())
}

fn size_of(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Text(text) => text.len(),
        Prompt::Ids(ids) => ids.len(),
        Prompt::Chat(messages) => messages
            .iter()
            .map(|message| message.role.len() + message.content.len() + message.extra.as_str().len())
            .sum(),
        _ => 0,
    }
}

/// One for each prompt.
fn complete(generator: &mut Generator, request: GenerateRequest) -> Result<Vec<Completion>> {
    let mut completions = vec![Completion::default(); request.prompts.len()];
    for response in generator.generate(request)? {
        let GenerateResponse { choice, kind } = response?;
        let Some((completion, kind)) = completions.get_mut(choice as usize).zip(kind) else { continue };
        match kind {
            Kind::Start(start) => (completion.prompt_ids, completion.step) = (start.prompt_ids, start.step),
            Kind::Token(token) => {
                completion.last_step = token.step.filter(|_| token.step > completion.step);
                completion.text += &token.text;
                completion.token_ids.push(token.id);
                completion.logprobs.push(token.logprob);
            }
            Kind::PromptToken(token) => {
                let is_first = completion.prompt_logprobs.is_empty();
                completion.prompt_logprobs.push(Some(token.logprob).filter(|_| !is_first));
            }
            Kind::FinishReason(reason) => completion.finish_reason = FinishReason::word_for(reason),
        }
    }
    if completions.iter().any(|it| it.finish_reason.is_empty()) { Err(cut_short()) } else { Ok(completions) }
}

fn chat(messages: Vec<Message>, options: ChatOptions) -> wire::Chat {
    let convert = |message: Message| wire::ChatMessage {
        extra: message.extra.as_str().into(),
        role: message.role,
        content: message.content,
    };
    wire::Chat {
        messages: messages.into_iter().map(convert).collect(),
        template_kwargs: options.template_kwargs.as_str().into(),
        reasoning_effort: options.reasoning_effort,
        add_generation_prompt: Some(options.end == ChatEnd::GenerationPrompt),
        continue_final_message: options.end == ChatEnd::WithinFinalMessage,
    }
}

fn request(flags: &Generate, prompts: Vec<Prompt>) -> GenerateRequest {
    let convert = |prompt| match prompt {
        Prompt::Text(text) => prompt::Kind::Text(text).into(),
        Prompt::Ids(ids) => prompt::Kind::Tokens(wire::TokenIds { ids }).into(),
        Prompt::ChatWith(messages, options) => prompt::Kind::Chat(chat(messages, options)).into(),
        _ => wire::Prompt::default(),
    };
    let sampling = flags.sampling.sampling();
    GenerateRequest {
        model: flags.model.name.to_string_lossy().into(),
        prompts: prompts.into_iter().map(convert).collect(),
        max_tokens: Some(sampling.max_tokens as u32),
        temperature: Some(sampling.temperature),
        top_k: sampling.top_k as u32,
        top_p: Some(sampling.top_p),
        seed: sampling.seed,
        stop: sampling.stop,
        stop_ids: sampling.stop_ids,
        ignore_eos: sampling.ignore_eos,
        top_logprobs: flags.scores_prompt().then_some(0),
        echo: flags.sampling.echo,
        presence_penalty: sampling.extra.presence_penalty,
        frequency_penalty: sampling.extra.frequency_penalty,
        repetition_penalty: Some(sampling.extra.repetition_penalty),
        min_p: sampling.extra.min_p,
        logit_bias: sampling.extra.logit_bias.iter().copied().collect(),
        min_tokens: sampling.extra.min_tokens as u32,
        json_schema: flags.sampling.json_schema.clone(),
        skip_special_tokens: Some(sampling.extra.skip_special_tokens),
        n: None,
    }
}
