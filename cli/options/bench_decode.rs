//! The flags of `brood bench decode`.

use brood_models::internal::Workload;
use clap::Args;

use super::decoding::{DistributionFlags, ModelFlags};
use super::groups::{DeviceFlags, JsonFlag};
use super::values;

#[derive(Args, Debug)]
pub struct BenchDecode {
    /// Sequences that are decoded together
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = 1)]
    pub batch: u32,
    /// Random tokens in each prompt
    #[arg(long, value_name = "N", value_parser = values::tokens, default_value_t = 128)]
    prompt_tokens: usize,
    /// Steps to time in each round, after the prompts
    #[arg(long, value_name = "N", value_parser = values::tokens, default_value_t = 128)]
    max_tokens: usize,
    /// Rounds to time, after one to warm up. The median is reported
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = 3)]
    pub rounds: u32,
    #[command(flatten)]
    draw: DistributionFlags,
    #[command(flatten)]
    pub model: ModelFlags,
    /// Draw the weights, and read only the config. MODEL may then be the path of the config itself
    #[arg(long, help_heading = "Model")]
    pub random_weights: bool,
    /// The most tokens in a sequence's cache [default: the model's limit, or what a sequence needs if that is more]
    #[arg(long, value_name = "N", value_parser = values::size, help_heading = "Model")]
    pub context: Option<usize>,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub output: JsonFlag,
}

impl BenchDecode {
    pub fn workload(&self) -> Workload {
        Workload { prompt_tokens: self.prompt_tokens, new_tokens: self.max_tokens, sampling: self.draw.sampling() }
    }
}
