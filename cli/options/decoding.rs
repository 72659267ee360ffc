//! The flags that say which model to decode with, from which prompts, and how to sample.

use std::path::PathBuf;

use brood_models::{Message, Options, Prompt, Sampling};
use brood_proto::Server;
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
            (_, Some(text)) => Prompt::Chat(system.chain([Message::new("user", text)]).collect()),
            _ => Prompt::Ids(self.prompt_ids.clone()),
        }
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
}

impl SamplingFlags {
    pub fn sampling(&self) -> Sampling {
        let mut sampling = self.distribution.sampling();
        sampling.max_tokens = self.max_tokens;
        sampling.seed = self.seed;
        sampling.stop = self.stop.clone();
        sampling.stop_ids = self.stop_ids.clone();
        sampling.ignore_eos = self.ignore_eos;
        sampling
    }
}
