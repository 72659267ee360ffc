//! The flags that say which model to tune on which prompts and reward, and those of `brood export`.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use brood_es::Q16;
use brood_models::Sampling;
use brood_models::internal::JsonObject;
use brood_reward::OnError;
use brood_worker::tune::{Generation, RewardPolicy, Rewards};
use clap::Args;

use super::commands::TYPED_ONLY;
use super::decoding::ModelFlags;
use super::groups::{DeviceFlags, JsonFlag};
use super::values;
use crate::failure::Result;

#[derive(Args, Debug)]
#[command(next_help_heading = "Reward")]
pub struct RewardFlags {
    /// FILE.py:FUNCTION, MODULE:FUNCTION or a URL, written as for TRL or verl. The values of several are added up
    #[arg(long, value_name = "REWARD", num_args = 1.., required = true)]
    reward: Vec<String>,
    /// The interpreter that runs reward functions [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

impl RewardFlags {
    pub fn rewards(&self) -> Result<Rewards> {
        Ok(Rewards::new(&self.reward, self.python.clone())?)
    }
}

/// How prompts are answered, and the answers scored.
#[derive(Args, Debug)]
#[command(next_help_heading = "Reward")]
pub struct ScoringFlags {
    #[command(flatten)]
    pub rewards: RewardFlags,
    /// What each reward is multiplied by, such as 1,0.1 [default: 1 for each]
    #[arg(long, value_name = "X,...", value_delimiter = ',', allow_hyphen_values = true, value_parser = values::number)]
    reward_weights: Vec<f64>,
    /// The time that a reward may take over one answer [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    reward_timeout: Option<Duration>,
    /// When a reward fails on an answer: stop, or skip that answer and count it [default: stop]
    #[arg(long, value_name = "MODE", value_parser = on_error)]
    on_reward_error: Option<OnError>,
    /// The field that holds each prompt, as text or as messages
    #[arg(long, value_name = "NAME", default_value = "prompt", help_heading = "Answers")]
    pub prompt_field: String,
    /// A system message for every prompt that has none. A prompt of plain text then becomes a user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Answers")]
    system: Option<String>,
    /// Variables for the chat template, such as {"enable_thinking": false}
    #[arg(long, value_name = "JSON", help_heading = "Answers")]
    chat_template_kwargs: Option<JsonObject>,
    /// The most new tokens in an answer
    #[arg(long, value_name = "N", value_parser = values::tokens, help_heading = "Answers")]
    #[arg(default_value_t = Sampling::default().max_tokens)]
    max_tokens: usize,
    /// End an answer before this text; may be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Answers")]
    stop: Vec<String>,
}

fn on_error(text: &str) -> std::result::Result<OnError, &'static str> {
    match text {
        "stop" => Ok(OnError::Stop),
        "skip" => Ok(OnError::Skip),
        _ => Err("expected stop or skip"),
    }
}

impl ScoringFlags {
    pub fn policy(&self) -> RewardPolicy {
        let usual = brood_reward::Options::default();
        RewardPolicy {
            reward_weights: self.reward_weights.clone(),
            reward_timeout: self.reward_timeout.unwrap_or(usual.timeout).as_secs_f64(),
            on_reward_error: self.on_reward_error.unwrap_or(usual.on_error),
        }
    }

    pub fn generation(&self, temperature: f64) -> Generation {
        let kwargs = self.chat_template_kwargs.as_ref().map(JsonObject::as_str).filter(|json| !json.is_empty());
        Generation {
            system: self.system.clone(),
            chat_template_kwargs: kwargs.map(String::from),
            max_tokens: self.max_tokens,
            temperature,
            stop: self.stop.clone(),
        }
    }
}

/// A flag that `brood train` has too keeps its id and its type here, since `brood coordinator` reads both from one.
#[derive(Args, Debug)]
#[command(next_help_heading = "Run")]
#[command(mut_arg("name", |flag| flag.help(Self::MODEL)))]
#[command(mut_arg("dtype", |flag| flag.help(Self::DTYPE)))]
pub struct TuneFlags {
    /// The run folder. The same command again resumes the run in it
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Tune for this many steps [default: 100]
    #[arg(long, value_name = "N", value_parser = values::count, group = "budget")]
    pub steps: Option<u64>,
    /// Tune until the steps have taken this long. Loading and held-out scoring come on top
    #[arg(long, value_name = "X", group = "budget")]
    pub minutes: Option<Q16>,
    /// Members in a step, two to a pair [default: up to 4096 for each GPU, or 32 on CPUs]
    #[arg(long, value_name = "N", value_parser = values::count, group = "members")]
    pub population: Option<u64>,
    /// A new run's population is this times its workers
    #[arg(long, value_name = "N", value_parser = values::count, group = "members")]
    pub population_per_worker: Option<u64>,
    /// The first step's learning rate, which falls to 0 [default: one that suits the steps and population]
    #[arg(long, value_name = "X")]
    pub rate: Option<Q16>,
    /// The size of perturbations, relative to the recipe's [default: 1]
    #[arg(long, value_name = "X")]
    pub noise_scale: Option<Q16>,
    /// Times the learning rate, the share of its distance from the base that a weight loses [default: the recipe's]
    #[arg(long, value_name = "X")]
    pub weight_decay: Option<Q16>,
    /// Decides the noise, and each pair's prompt [default: 0]
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub seed: Option<u64>,
    /// Score the held-out prompts every N steps [default: at both ends, and up to 9 times between where that is cheap]
    #[arg(long, value_name = "N", value_parser = values::positive)]
    pub eval_every: Option<NonZeroU64>,
    /// Check the data, the model and the reward, print the plan, and stop. It needs no GPU, and writes no run folder
    #[arg(long)]
    pub dry_run: bool,
    /// Records with a prompt each, in JSON, CSV, Parquet or Arrow, compressed or not: files, folders, or - for standard input
    #[arg(long, value_name = "PATH", num_args = 1.., required = true, help_heading = "Data")]
    pub data: Vec<PathBuf>,
    /// Prompts to score on, read like --data [default: a tenth of the data, up to 512, is held out]
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Data")]
    pub valid: Vec<PathBuf>,
    #[command(flatten)]
    pub model: ModelFlags,
    #[command(flatten)]
    pub scoring: ScoringFlags,
    /// Divides the members' logits; 0 is greedy. Held-out prompts are always answered greedily
    #[arg(long, value_name = "X", value_parser = values::non_negative, default_value_t = 0.0, help_heading = "Answers")]
    pub temperature: f64,
}

impl TuneFlags {
    const MODEL: &str = "The base to tune: a folder in the Hugging Face layout, a hub id (OWNER/NAME[@REVISION]) or a tuning run's folder";
    const DTYPE: &str = "Run the members in f32, f16, bf16 or int8. The tuned model keeps the base's own format";
}

/// The step of a run to take.
#[derive(Clone, Copy, Debug)]
pub enum StepChoice {
    Number(u64),
    Best,
}

fn step_choice(text: &str) -> std::result::Result<StepChoice, &'static str> {
    if text == "best" {
        return Ok(StepChoice::Best);
    }
    values::count(text).map(StepChoice::Number).map_err(|_| "expected a number of steps, or best")
}

#[derive(Args, Debug)]
pub struct Export {
    /// A tuning run's folder. The run may still be going
    #[arg(long, value_name = "RUN")]
    pub model: PathBuf,
    /// The folder to write
    #[arg(long, value_name = "FOLDER")]
    pub out: PathBuf,
    /// The model after this many steps, or with best the one with the highest held-out reward [default: the latest]
    #[arg(id = TYPED_ONLY, long = "step", value_name = "N", value_parser = step_choice)]
    pub step: Option<StepChoice>,
    /// A copy of the run's base, if that is no longer where the run found it
    #[arg(long, value_name = "MODEL")]
    pub base: Option<PathBuf>,
    /// Replace the model that the folder holds
    #[arg(long)]
    pub overwrite: bool,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub output: JsonFlag,
}
