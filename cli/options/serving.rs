//! The flags that say which models to serve, and those of the commands that only serve.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brood_coordinator::FleetOptions;
use brood_models::Options;
use brood_proto::Server;
use brood_proto::wire::check_model_name;
use clap::Args;

use super::fleet::{ApiKeyFlag, ListenFlags};
use super::groups::{ConfigFlag, DeviceFlags, JsonFlag};
use super::values;
use crate::failure::{Failure, Result};
use crate::tasks::is_pretrained;

#[derive(Args, Debug)]
#[command(next_help_heading = "Served models")]
pub struct ServedFlags {
    /// A model to serve: an EGG file, a run folder, a folder in the Hugging Face layout, or a hub id
    #[arg(long = "model", value_name = "[NAME=]MODEL", num_args = 1..)]
    pub models: Vec<String>,
    /// f32, f16, bf16 or int8. This and the next three are for the model NAME, or else for every pretrained one
    #[arg(long, value_name = "[NAME=]DTYPE")]
    dtype: Vec<String>,
    /// A tokenizer.json, a folder or a hub id, to use in place of the model's own tokenizer
    #[arg(long, value_name = "[NAME=]TOKENIZER")]
    tokenizer: Vec<String>,
    /// The most tokens in a sequence's cache [default: the model's limit]
    #[arg(long, value_name = "[NAME=]N")]
    context: Vec<String>,
    /// Go on past the context: keep the first K tokens, and forget the oldest of the rest
    #[arg(long, value_name = "[NAME=]K")]
    sinks: Vec<String>,
    /// The sequences of each model that a worker decodes together. More wait in the coordinator's queue
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = Options::default().slots as u32)]
    batch: u32,
    /// For benchmarks: draw the weights, and read only the config. MODEL may then be the path of the config itself
    #[arg(long)]
    random_weights: bool,
}

/// A model to serve.
#[derive(Clone, Debug)]
pub struct ServedModel {
    pub name: String,
    pub path: PathBuf,
    pub options: Options,
}

/// A `NAME=VALUE` or a bare value. A file whose own name has `=` is bare.
fn split(given: &str) -> (Option<&str>, &str) {
    match given.split_once('=') {
        Some((name, value)) if !Path::new(given).exists() => (Some(name), value),
        _ => (None, given),
    }
}

impl ServedFlags {
    /// Whether a flag was given that means nothing without a model.
    pub fn has_settings(&self) -> bool {
        self.random_weights
            || [&self.dtype, &self.tokenizer, &self.context, &self.sinks].iter().any(|it| !it.is_empty())
    }

    /// For a worker that tunes: its own copies of the run's base and tokenizer.
    pub fn local_copies(&self) -> Result<[Option<PathBuf>; 2]> {
        if self.models.len() > 1 || self.tokenizer.len() > 1 {
            return Err(Failure::Usage("with --reward, --model is this worker's copy of the base; give one".into()));
        }
        Ok([&self.models, &self.tokenizer].map(|given| given.first().map(PathBuf::from)))
    }

    pub fn served_models(&self, device: &DeviceFlags) -> Result<Vec<ServedModel>> {
        let mut options = device.model_options();
        options.slots = self.batch as usize;
        options.random_weights = self.random_weights;
        let mut served_models = Vec::new();
        let mut names = BTreeSet::new();
        for (name, path) in self.models.iter().map(|given| split(given)) {
            let name = name.unwrap_or(path.trim_end_matches('/'));
            check_model_name(name).map_err(|problem| Failure::Usage(format!("{problem}; write NAME=MODEL")))?;
            if !names.insert(name) {
                return Err(Failure::Usage(format!("two models are named {name:?}; tell them apart with NAME=MODEL")));
            }
            served_models.push(ServedModel { name: name.into(), path: path.into(), options: options.clone() });
        }
        let text = |value: &str| Ok(value.to_owned());
        assign(&mut served_models, "dtype", &self.dtype, text, |options| &mut options.dtype)?;
        assign(
            &mut served_models,
            "tokenizer",
            &self.tokenizer,
            |path| Ok(path.into()),
            |options| &mut options.tokenizer,
        )?;
        assign(&mut served_models, "context", &self.context, values::size, |options| &mut options.context)?;
        assign(&mut served_models, "sinks", &self.sinks, values::size, |options| &mut options.sinks)?;
        Ok(served_models)
    }
}

/// Gives each model the value under its name, or else the bare one. Where the flags stand plays no part.
fn assign<T: Clone>(
    served_models: &mut [ServedModel],
    flag: &str,
    given: &[String],
    parse: impl Fn(&str) -> std::result::Result<T, String>,
    field: impl Fn(&mut Options) -> &mut Option<T>,
) -> Result<()> {
    let mut given: Vec<_> = given.iter().map(|given| split(given)).collect();
    given.sort_by_key(|&(name, _)| name);
    if given.windows(2).any(|two| two[0].0 == two[1].0) {
        return Err(Failure::Usage(format!("--{flag} is given twice; give each model its own as --{flag} NAME=VALUE")));
    }
    // With nothing but EGG models a bare value goes to them, and they say why it does not apply.
    let any_pretrained = served_models.iter().any(|model| is_pretrained(&model.path));
    let names = served_models.iter().map(|model| model.name.as_str()).collect::<Vec<_>>().join(", ");
    for (name, value) in given {
        let value = parse(value).map_err(|cause| Failure::Usage(format!("invalid --{flag} {value:?}: {cause}")))?;
        let is_meant =
            |it: &ServedModel| name.map_or(!any_pretrained || is_pretrained(&it.path), |name| name == it.name);
        if let Some(name) = name.filter(|_| !served_models.iter().any(is_meant)) {
            return Err(Failure::Usage(format!("--{flag} is for the model {name:?}, but the models are: {names}")));
        }
        served_models.iter_mut().filter(|it| is_meant(it)).for_each(|it| *field(&mut it.options) = Some(value.clone()));
    }
    Ok(())
}

#[derive(Args, Debug)]
pub struct DrainFlag {
    /// After SIGTERM or Ctrl-C, the time that requests for text have to finish [default: 25]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = "Network")]
    drain_timeout: Option<Duration>,
}

impl DrainFlag {
    pub fn timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(FleetOptions::default().drain_timeout)
    }
}

#[derive(Args, Debug)]
#[command(mut_arg("models", |models| models.required(true)))]
pub struct Serve {
    /// Local workers, which take the devices in turn and each hold every model [default: one for each GPU, else one]
    #[arg(long, value_name = "N", value_parser = values::workers)]
    pub workers: Option<u32>,
    #[command(flatten)]
    pub served: ServedFlags,
    #[command(flatten)]
    pub listen: ListenFlags,
    #[command(flatten)]
    pub drain: DrainFlag,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    config: ConfigFlag,
}

#[derive(Args, Debug)]
pub struct BenchServe {
    /// HOST:PORT, its URL, or the path of the run folder's address file. It must not use TLS
    #[arg(long, value_name = "SERVER")]
    pub server: Server,
    /// A served name [default: the only one]
    #[arg(long, value_name = "NAME")]
    pub model: Option<String>,
    /// Clients that stream at once, each on a connection of its own
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = 1)]
    pub streams: u32,
    /// Requests that each client makes, one after another, after a short one to warm up
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = 3)]
    pub rounds: u32,
    /// Random tokens in each prompt
    #[arg(long, value_name = "N", value_parser = values::tokens, default_value_t = 128)]
    pub prompt_tokens: usize,
    /// New tokens in each answer
    #[arg(long, value_name = "N", value_parser = values::tokens, default_value_t = 128)]
    pub max_tokens: usize,
    /// Divides the logits; 0 is greedy
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    pub temperature: f64,
    #[command(flatten)]
    pub api_key: ApiKeyFlag,
    #[command(flatten)]
    pub output: JsonFlag,
}
