//! The flags that say which model to decode with, from which prompts, and how to sample.

use std::collections::BTreeMap;
use std::path::PathBuf;

use brood_models::internal::{ChatEnd, ChatOptions, JsonObject};
use brood_models::{Message, Options, Prompt, Sampling};
use brood_proto::Server;
use brood_proto::wire::REASONING_EFFORTS;
use clap::{ArgGroup, Args};

use super::fleet::{ApiKeyFlag, DialFlags};
use super::groups::{DeviceFlags, JsonFlag};
use super::values;

#[derive(Args, Debug)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// An EGG .safetensors file, a run folder, a folder in the Hugging Face layout, or a hub id: OWNER/NAME[@REVISION]
    #[arg(long = "model", value_name = "MODEL")]
    pub name: PathBuf,
    /// Convert a pretrained model's weights and cache to f32, f16 or bf16, or quantise its weights to int8
    #[arg(long, value_name = "NAME")]
    pub dtype: Option<String>,
    /// A tokenizer.json, a folder or a hub id, to use in place of the model's own tokenizer
    #[arg(long, value_name = "TOKENIZER")]
    pub tokenizer: Option<PathBuf>,
}

impl ModelFlags {
    /// For one sequence at a time.
    pub fn options(&self, device: &DeviceFlags, context: Option<usize>) -> Options {
        let mut options = device.model_options();
        options.dtype = self.dtype.clone();
        options.tokenizer = self.tokenizer.clone();
        options.context = context;
        options.slots = 1;
        options
    }
}

#[derive(Args, Debug)]
pub struct Generate {
    #[command(flatten)]
    pub model: ModelFlags,
    /// The most tokens in a sequence's cache [default: the model's limit]
    #[arg(long, value_name = "N", value_parser = values::size, help_heading = "Model")]
    pub context: Option<usize>,
    /// Go on past the context: keep the first K tokens, and forget the oldest of the rest
    #[arg(long, value_name = "K", value_parser = values::size, help_heading = "Model")]
    pub sinks: Option<usize>,
    #[command(flatten)]
    pub start: PromptFlags,
    #[command(flatten)]
    pub sampling: SamplingFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    /// Ask a fleet, at HOST:PORT, at its URL or by its run folder's address file. MODEL is then a served name
    #[arg(long, value_name = "SERVER", help_heading = "Network")]
    pub server: Option<Server>,
    #[command(flatten)]
    pub dial: DialFlags,
    #[command(flatten)]
    pub api_key: ApiKeyFlag,
    #[command(flatten)]
    pub output: JsonFlag,
}

impl Generate {
    /// Whether the output has a place for the prompt's log-probabilities, and they are wanted.
    pub fn scores_prompt(&self) -> bool {
        self.sampling.echo && (self.output.json || self.start.prompts.is_some())
    }

    /// A flag that was given, and that only a model in this process could follow.
    pub fn local_only(&self) -> Option<&'static str> {
        let given = [
            ("dtype", self.model.dtype.is_some()),
            ("tokenizer", self.model.tokenizer.is_some()),
            ("context", self.context.is_some()),
            ("sinks", self.sinks.is_some()),
        ];
        given.into_iter().find_map(|(name, given)| given.then_some(name))
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Prompt", group(ArgGroup::new("start").required(true)))]
pub struct PromptFlags {
    /// The text to continue
    #[arg(long, value_name = "TEXT", group = "start", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The tokens to continue, such as 73,116, taken as they are. An EGG model's tokens are bytes
    #[arg(long, value_name = "IDS", group = "start", value_delimiter = ',', value_parser = values::token_id)]
    prompt_ids: Vec<u32>,
    /// A user's message, to lay out with the model's chat template
    #[arg(long, value_name = "TEXT", group = "start", allow_hyphen_values = true)]
    chat: Option<String>,
    /// Many prompts, one to a line or as records in JSON, CSV or Parquet; - is standard input. Writes JSON lines in the same order
    #[arg(long, value_name = "FILE", group = "start")]
    pub prompts: Option<PathBuf>,
    /// A system message, to put before that of --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["prompt", "prompt_ids", "prompts"])]
    system: Option<String>,
    /// Variables for the chat template, such as {"enable_thinking": false}
    #[arg(long, value_name = "JSON")]
    #[arg(conflicts_with_all = ["prompt", "prompt_ids"])]
    chat_template_kwargs: Option<JsonObject>,
    /// How much the model is to think, where its chat template has a say
    #[arg(long, value_name = "NAME", value_parser = REASONING_EFFORTS)]
    #[arg(conflicts_with_all = ["prompt", "prompt_ids"])]
    reasoning_effort: Option<String>,
    /// Go on with a chat's last message instead of starting the assistant's turn
    #[arg(long)]
    #[arg(conflicts_with_all = ["prompt", "prompt_ids"])]
    continue_final_message: bool,
    /// End a chat's prompt after its last message, without starting the assistant's turn
    #[arg(long, conflicts_with = "continue_final_message")]
    #[arg(conflicts_with_all = ["prompt", "prompt_ids"])]
    no_generation_prompt: bool,
    /// The field that holds each of --prompts [default: prompt, text, prompt_ids, input_ids, ids, messages or chat]
    #[arg(long, value_name = "NAME")]
    pub prompt_field: Option<String>,
    /// How many of --prompts are decoded together
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = Options::default().slots as u32)]
    pub batch: u32,
}

impl PromptFlags {
    /// The one prompt, where there is no file of them.
    pub fn prompt(&self) -> Prompt {
        let system = self.system.iter().map(|text| Message::new("system", text));
        match (&self.prompt, &self.chat) {
            (Some(text), _) => Prompt::Text(text.clone()),
            (_, Some(text)) => {
                self.with_chat_options(Prompt::Chat(system.chain([Message::new("user", text)]).collect()))
            }
            _ => Prompt::Ids(self.prompt_ids.clone()),
        }
    }

    /// A chat with the flags for its template. Other prompts stay as they are.
    pub fn with_chat_options(&self, prompt: Prompt) -> Prompt {
        let Prompt::Chat(messages) = prompt else { return prompt };
        let end = match (self.continue_final_message, self.no_generation_prompt) {
            (true, _) => ChatEnd::WithinFinalMessage,
            (false, true) => ChatEnd::AfterFinalMessage,
            (false, false) => ChatEnd::GenerationPrompt,
        };
        let template_kwargs = self.chat_template_kwargs.clone().unwrap_or_default();
        Prompt::ChatWith(
            messages,
            ChatOptions { template_kwargs, reasoning_effort: self.reasoning_effort.clone(), end },
        )
    }
}

#[derive(Args, Debug)]
pub(super) struct DistributionFlags {
    /// Divides the logits; 0 is greedy
    #[arg(long, value_name = "X", default_value_t = Sampling::default().temperature)]
    temperature: f64,
    /// Choose among the N most probable tokens; 0 is all
    #[arg(long, value_name = "N", value_parser = values::size, default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Choose among the most probable tokens that together have this probability
    #[arg(long, value_name = "X", default_value_t = Sampling::default().top_p)]
    top_p: f64,
}

impl DistributionFlags {
    pub(super) fn sampling(&self) -> Sampling {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temperature;
        sampling.top_k = self.top_k;
        sampling.top_p = self.top_p;
        sampling
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The most new tokens
    #[arg(long, value_name = "N", value_parser = values::size, default_value_t = Sampling::default().max_tokens)]
    max_tokens: usize,
    #[command(flatten)]
    distribution: DistributionFlags,
    /// Makes the choices repeatable [default: a random one]
    #[arg(long, value_name = "N", value_parser = values::count)]
    seed: Option<u64>,
    /// End before this text; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// End at any of these tokens, such as 2,198
    #[arg(long, value_name = "IDS", value_delimiter = ',', value_parser = values::token_id)]
    stop_ids: Vec<u32>,
    /// Go on past an end-of-text token; EGG has none
    #[arg(long)]
    ignore_eos: bool,
    /// Let nothing but a full context end the text before this many tokens
    #[arg(long, value_name = "N", value_parser = values::size, default_value_t = 0)]
    min_tokens: usize,
    /// Leave out tokens whose probability is below this share of the greatest
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    min_p: f64,
    /// Taken from the logit of each token that has been made
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    presence_penalty: f64,
    /// Taken from a token's logit for each time that it has been made
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    frequency_penalty: f64,
    /// Above 1, makes the tokens of the prompt and of the text so far less probable
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    repetition_penalty: f64,
    /// What to add to some tokens' logits, such as {"198": -100}
    #[arg(long, value_name = "JSON", value_parser = logit_bias)]
    logit_bias: Option<BTreeMap<u32, f64>>,
    /// Write JSON that follows this schema; {"type": "object"} allows any object
    #[arg(long, value_name = "JSON")]
    pub json_schema: Option<String>,
    /// Show special tokens in the text
    #[arg(long)]
    keep_special_tokens: bool,
    /// Print the prompt before the text, or in JSON give its prompt_logprobs
    #[arg(long)]
    pub echo: bool,
}

fn logit_bias(text: &str) -> Result<BTreeMap<u32, f64>, String> {
    serde_json::from_str(text).map_err(|_| r#"expected token ids with numbers, such as {"198": -100}"#.into())
}

impl SamplingFlags {
    /// All but the JSON schema, which needs the model, and --echo.
    pub fn sampling(&self) -> Sampling {
        let mut sampling = self.distribution.sampling();
        sampling.max_tokens = self.max_tokens;
        sampling.seed = self.seed;
        sampling.stop = self.stop.clone();
        sampling.stop_ids = self.stop_ids.clone();
        sampling.ignore_eos = self.ignore_eos;
        sampling.extra.min_tokens = self.min_tokens;
        sampling.extra.min_p = self.min_p;
        sampling.extra.presence_penalty = self.presence_penalty;
        sampling.extra.frequency_penalty = self.frequency_penalty;
        sampling.extra.repetition_penalty = self.repetition_penalty;
        sampling.extra.logit_bias = self.logit_bias.iter().flatten().map(|(&id, &bias)| (id, bias)).collect();
        sampling.extra.skip_special_tokens = !self.keep_special_tokens;
        sampling
    }
}
