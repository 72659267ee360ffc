//! A data set's prompts as tokens.

use std::sync::Arc;

use brood_corpus::{Dataset, Example};
use brood_es::noise::split_mix;
use brood_models::internal::{ChatOptions, JsonObject, Reader};
use brood_models::tune::{Rollout, common_prefix};
use brood_models::{Message, Prompt};

use super::settings::{Generation, Settings};

/// Starting a thread is worth it for this many prompts.
const MIN_PROMPTS_PER_THREAD: usize = 64;

/// A record, and the tokens that the model reads for it.
#[derive(Clone, Debug)]
pub struct TokenizedPrompt {
    /// What a reward is given.
    pub example: Arc<Example>,
    /// With the chat template, where it has one.
    pub ids: Arc<[u32]>,
}

impl TokenizedPrompt {
    /// A rollout of the model itself, with no noise.
    pub(super) fn unperturbed(&self) -> Rollout {
        Rollout { prompt: self.ids.clone(), member: None, seed: 0 }
    }
}

/// Those of a run. Any that are held out come first.
#[derive(Debug)]
pub struct Prompts {
    /// At least one.
    pub all: Vec<TokenizedPrompt>,
    /// The tokens that all of them start with.
    pub prefix_tokens: usize,
}

impl Prompts {
    /// Tokenizes `examples` on all cores. The error names the first that the model cannot read, with its line.
    pub fn tokenize(examples: &[Arc<Example>], reader: &Reader, generation: &Generation) -> Result<Self, String> {
        let kwargs = generation.chat_template_kwargs.as_deref().unwrap_or_default();
        let template_kwargs = kwargs.parse().map_err(|error| format!("--chat-template-kwargs: {error}"))?;
        let options = ChatOptions { template_kwargs, ..ChatOptions::default() };
        reader.check(&generation.sampling(generation.temperature)).map_err(|error| error.to_string())?;
        let tokenize = |example: &Arc<Example>| {
            let prompt = model_prompt(example, generation.system.as_deref(), &options);
            match prompt.and_then(|prompt| reader.rollout_ids(&prompt)) {
                Ok(ids) => Ok(TokenizedPrompt { example: example.clone(), ids: ids.into() }),
                Err(cause) => Err(example.place().error(cause).to_string()),
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let parts = examples.chunks(examples.len().div_ceil(threads).max(MIN_PROMPTS_PER_THREAD));
        let mut all = Vec::with_capacity(examples.len());
        std::thread::scope(|scope| {
            let start = |part: &'_ [Arc<Example>]| {
                let part = part.to_vec();
                scope.spawn(move || part.iter().map(tokenize).collect::<Result<Vec<_>, _>>())
            };
            for thread in parts.map(start).collect::<Vec<_>>() {
                all.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok::<(), String>(())
        })?;
        Ok(Self { prefix_tokens: common_prefix(all.iter().map(|prompt| &prompt.ids[..])), all })
    }

    /// Those of `valid` and then those of `data`. Without `valid` they are shuffled, in the same way in every run, so
    /// that the first few are a fair sample of a sorted file.
    pub fn of_run(
        data: &Dataset,
        valid: Option<&Dataset>,
        reader: &Reader,
        generation: &Generation,
    ) -> Result<Self, String> {
        let examples = [valid.map_or(&[][..], Dataset::examples), data.examples()].concat();
        let mut prompts = Self::tokenize(&examples, reader, generation)?;
        if valid.is_none() {
            let mut keyed: Vec<_> = (1..).map(|index| split_mix(0, index)).zip(prompts.all).collect();
            keyed.sort_unstable_by_key(|(key, _)| *key);
            prompts.all = keyed.into_iter().map(|(_, prompt)| prompt).collect();
        }
        Ok(prompts)
    }

    /// Those that a run trains on.
    pub(super) fn training(&self, settings: &Settings) -> &[TokenizedPrompt] {
        &self.all[settings.held_out as usize..]
    }

    /// With the common prefix.
    pub fn mean_tokens(&self) -> usize {
        self.all.iter().map(|prompt| prompt.ids.len()).sum::<usize>().div_ceil(self.all.len())
    }
}

fn model_prompt(example: &Example, system: Option<&str>, options: &ChatOptions) -> brood_models::Result<Prompt> {
    let mut messages = Vec::new();
    match example.prompt() {
        brood_corpus::Prompt::Text(text) if system.is_none() => return Ok(Prompt::Text(text)),
        brood_corpus::Prompt::Text(text) => messages.push(Message::new("user", text)),
        brood_corpus::Prompt::Chat(chat) => {
            for said in chat {
                messages.push(Message::with_extra(said.role, said.content, JsonObject::of(&said.extra)?));
            }
        }
    }
    if let Some(system) = system.filter(|_| messages[0].role != "system") {
        messages.insert(0, Message::new("system", system));
    }
    Ok(Prompt::ChatWith(messages, options.clone()))
}
