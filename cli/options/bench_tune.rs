//! The flags of `brood bench tune`.

use brood_models::tune::{MAX_PAIRS, StepWorkload};
use clap::Args;

use super::decoding::ModelFlags;
use super::groups::{DeviceFlags, JsonFlag};
use super::values;

#[derive(Args, Debug)]
pub struct BenchTune {
    /// Members in a step, each of which answers one prompt
    #[arg(long, value_name = "N", value_parser = population, default_value_t = 32)]
    population: u32,
    /// Random tokens in each prompt
    #[arg(long, value_name = "N", value_parser = values::tokens, default_value_t = 64)]
    prompt_tokens: usize,
    /// New tokens in each answer
    #[arg(long, value_name = "N", value_parser = values::tokens, default_value_t = 32)]
    max_tokens: usize,
    /// Steps to time, after one to warm up. The median is reported
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = 3)]
    pub rounds: u32,
    /// Do not also time plain generation of the same batch
    #[arg(long)]
    pub no_plain: bool,
    #[command(flatten)]
    pub model: ModelFlags,
    /// Draw the weights, and read only the config. MODEL may then be the path of the config itself
    #[arg(long, help_heading = "Model")]
    pub random_weights: bool,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub output: JsonFlag,
}

fn population(text: &str) -> Result<u32, String> {
    let most = 2 * MAX_PAIRS;
    match u32::try_from(values::count(text)?) {
        Ok(members) if (2..=most).contains(&members) && members.is_multiple_of(2) => Ok(members),
        _ => Err(format!("it must be an even number from 2 to {most}, since members come in pairs")),
    }
}

impl BenchTune {
    pub fn workload(&self) -> StepWorkload {
        StepWorkload { pairs: self.population / 2, prompt_tokens: self.prompt_tokens, new_tokens: self.max_tokens }
    }
}
