//! `brood bench tune`.

use brood_models::tune::{StepTiming, Tuner, TunerSettings};
use serde::Serialize;

use super::roofline::{Roofline, speed};
use crate::failure::{Failure, Result};
use crate::options::BenchTune;
use crate::screen::downloads::downloads;
use crate::screen::output;
use crate::screen::units::{counted, short, time};

#[derive(Serialize)]
struct Report {
    /// New tokens over the whole time of the median step.
    tokens_per_second: f64,
    rollouts_per_second: f64,
    device: String,
    population: usize,
    prompt_tokens: usize,
    new_tokens: usize,
    waves: usize,
    /// Of the running weights, the base and the deltas.
    weight_bytes: usize,
    rounds: u32,
    step_seconds: f64,
    update_seconds: f64,
    /// The same batch with no noise and no update.
    #[serde(skip_serializing_if = "Option::is_none")]
    plain_tokens_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit_tokens_per_second: Option<f64>,
}

fn seconds(timing: &StepTiming) -> f64 {
    timing.rollout_seconds + timing.update_seconds
}

/// Of two in the middle, the slower.
fn median(mut timings: Vec<StepTiming>) -> Option<StepTiming> {
    timings.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
    timings.get(timings.len() / 2).copied()
}

pub fn run(flags: &BenchTune) -> Result<()> {
    let workload = flags.workload();
    let (population, tokens) = (2 * workload.pairs as usize, workload.prompt_tokens + workload.new_tokens);
    let mut options = flags.model.options(&flags.device, None);
    options.random_weights = flags.random_weights;
    let settings = TunerSettings { least_context: tokens, ..TunerSettings::default() };
    let mut tuner = Tuner::open(&flags.model.name, &options, settings, &mut downloads())?;
    if tokens > tuner.engine().max_tokens() {
        return Err(Failure::Usage(format!(
            "the KV pool cannot hold a rollout of {tokens} tokens; lower --max-tokens"
        )));
    }
    tuner.time_step(workload, 0, true)?;
    // The two kinds take turns, so that both meet the same clock speeds.
    let (mut tuning, mut plain) = (Vec::new(), Vec::new());
    for step in 1..=flags.rounds.into() {
        tuning.push(tuner.time_step(workload, step, true)?);
        if !flags.no_plain {
            plain.push(tuner.time_step(workload, step, false)?);
        }
    }
    let step = median(tuning).expect("there is at least one round");
    let new_tokens = (population * workload.new_tokens) as f64;
    let waves = population.div_ceil(tuner.rollouts_at_once(tokens));
    let (device, weight_bytes) = (tuner.device().to_owned(), tuner.engine().weight_bytes());
    drop(tuner);
    let roofline = Roofline::measure(&flags.device)?;
    let least_seconds = roofline.prefill_seconds(&step.traffic).map(|prefill| {
        let decode = roofline.decode_seconds(&step.traffic, population.div_ceil(waves));
        prefill * workload.prompt_tokens as f64 + decode * (workload.new_tokens - 1) as f64
    });
    let report = Report {
        tokens_per_second: new_tokens / seconds(&step),
        rollouts_per_second: population as f64 / seconds(&step),
        device,
        population,
        prompt_tokens: workload.prompt_tokens,
        new_tokens: workload.new_tokens,
        waves,
        weight_bytes,
        rounds: flags.rounds,
        step_seconds: seconds(&step),
        update_seconds: step.update_seconds,
        plain_tokens_per_second: median(plain).map(|plain| new_tokens / seconds(&plain)),
        limit_tokens_per_second: least_seconds.map(|seconds| workload.new_tokens as f64 / seconds),
    };
    output::result(&flags.output, &report, &report.text())
}

impl Report {
    fn text(&self) -> String {
        let [rollouts, prompt, new, waves] = [
            (self.population, "rollout"),
            (self.prompt_tokens, "prompt token"),
            (self.new_tokens, "new token"),
            (self.waves, "wave"),
        ]
        .map(|(count, noun)| counted(count as u64, noun));
        let share = |other: f64| 100.0 * self.tokens_per_second / other;
        let mut fields = vec![
            ("device", self.device.clone()),
            ("work", format!("{rollouts} of {prompt} and {new}, in {waves}")),
            ("weights", format!("{}B with the base and the deltas", short(self.weight_bytes as f64))),
            ("timing", format!("the median of {}, after one to warm up", counted(self.rounds.into(), "step"))),
            ("step", format!("{}, of which {} is the update", time(self.step_seconds), time(self.update_seconds))),
            (
                "tuning",
                format!(
                    "{} new tokens/s, {} rollouts/s",
                    speed(self.tokens_per_second),
                    speed(self.rollouts_per_second)
                ),
            ),
        ];
        if let Some(plain) = self.plain_tokens_per_second {
            fields
                .push(("plain", format!("{} new tokens/s, of which tuning keeps {:.1}%", speed(plain), share(plain))));
        }
        if let Some(limit) = self.limit_tokens_per_second {
            fields.push((
                "limit",
                format!("{} new tokens/s, of which tuning reaches {:.1}%", speed(limit), share(limit)),
            ));
        }
        output::fields(fields)
    }
}
