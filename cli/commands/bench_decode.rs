//! `brood bench decode`.

use brood_kernels::llm::Traffic;
use brood_models::Model;
use brood_models::internal::{Timing, Workload, check_for_egg, device_name, is_pretrained, load_for_bench, time_round};
use serde::Serialize;

use super::load;
use super::roofline::{Roofline, speed};
use crate::failure::Result;
use crate::options::BenchDecode;
use crate::screen::downloads::downloads;
use crate::screen::output;
use crate::screen::units::{counted, short, time};

#[derive(Serialize)]
struct Report {
    /// Of the whole batch, in the median round.
    tokens_per_second: f64,
    prompt_tokens_per_second: f64,
    device: String,
    batch: usize,
    prompt_tokens: usize,
    /// Of each sequence, after its first.
    new_tokens: usize,
    #[serde(flatten)]
    memory: Option<Memory>,
    rounds: Vec<Round>,
}

#[derive(Serialize)]
struct Round {
    tokens_per_second: f64,
    prompt_tokens_per_second: f64,
}

/// The least that must be read and written. A batch shares the weights, so each token has its part of them.
#[derive(Serialize)]
struct Memory {
    bytes_per_token: f64,
    weight_bytes_per_token: f64,
    cache_bytes_per_token: f64,
    state_bytes_per_token: f64,
    bytes_per_second: f64,
    bandwidth: f64,
    share_of_bandwidth: f64,
    /// What the bandwidth and the arithmetic would allow.
    limit_tokens_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit_prompt_tokens_per_second: Option<f64>,
}

pub fn run(flags: &BenchDecode) -> Result<()> {
    let (workload, batch) = (flags.workload(), flags.batch as usize);
    let mut model = open(flags, &workload)?;
    // A whole round warms up, so that no kernel is compiled and no page first read while it is timed.
    let Timing { steps, traffic, .. } = time_round(&mut model, &workload)?;
    let round = |timing: Timing| Round {
        tokens_per_second: (batch * timing.steps) as f64 / timing.decode_seconds,
        prompt_tokens_per_second: (batch * workload.prompt_tokens) as f64 / timing.prompt_seconds,
    };
    let rounds: Vec<_> =
        (0..flags.rounds).map(|_| Ok(round(time_round(&mut model, &workload)?))).collect::<Result<_>>()?;
    let (device, tokens_per_second) =
        (device_name(&model).to_owned(), median(&rounds, |round| round.tokens_per_second));
    drop(model);
    let memory = traffic.map(|traffic| Memory::measure(flags, &traffic, tokens_per_second));
    let report = Report {
        tokens_per_second,
        prompt_tokens_per_second: median(&rounds, |round| round.prompt_tokens_per_second),
        device,
        batch,
        prompt_tokens: workload.prompt_tokens,
        new_tokens: steps,
        memory: memory.transpose()?,
        rounds,
    };
    output::result(&flags.output, &report, &report.text())
}

fn open(flags: &BenchDecode, workload: &Workload) -> Result<Model> {
    let (name, mut options) = (&flags.model.name, flags.model.options(&flags.device, flags.context));
    (options.slots, options.random_weights) = (flags.batch as usize, flags.random_weights);
    if !is_pretrained(name) {
        check_for_egg(&options)?;
        return load::model(name, &options, &flags.device);
    }
    Ok(load_for_bench(name, &options, workload.context(), &mut downloads())?)
}

/// Of two in the middle, the slower.
fn median(rounds: &[Round], speed: fn(&Round) -> f64) -> f64 {
    let mut speeds: Vec<_> = rounds.iter().map(speed).collect();
    speeds.sort_by(f64::total_cmp);
    speeds[(speeds.len() - 1) / 2]
}

impl Memory {
    fn measure(flags: &BenchDecode, traffic: &Traffic, tokens_per_second: f64) -> Result<Self> {
        let roofline = Roofline::measure(&flags.device)?;
        let bandwidth = roofline.bandwidth;
        let [weights, cache, state] =
            [traffic.weights as f64 / f64::from(flags.batch), traffic.cache as f64, traffic.state as f64];
        let bytes_per_token = weights + cache + state;
        Ok(Self {
            bytes_per_token,
            weight_bytes_per_token: weights,
            cache_bytes_per_token: cache,
            state_bytes_per_token: state,
            bytes_per_second: bytes_per_token * tokens_per_second,
            bandwidth,
            share_of_bandwidth: bytes_per_token * tokens_per_second / bandwidth,
            limit_tokens_per_second: roofline.decode_seconds(traffic, flags.batch as usize).recip(),
            limit_prompt_tokens_per_second: roofline.prefill_seconds(traffic).map(f64::recip),
        })
    }

    fn fields(&self) -> [(&'static str, String); 3] {
        let prompts = self.limit_prompt_tokens_per_second.map(|limit| format!(", and {} for prompts", speed(limit)));
        let [all, weights, cache, state] =
            [self.bytes_per_token, self.weight_bytes_per_token, self.cache_bytes_per_token, self.state_bytes_per_token]
                .map(short);
        let (moved, share, limit) =
            (short(self.bytes_per_second), 100.0 * self.share_of_bandwidth, short(self.bandwidth));
        [
            ("bytes", format!("{all}B per token: {weights}B of weights, {cache}B of cache and {state}B of state")),
            ("memory", format!("{moved}B/s, {share:.1}% of the measured bandwidth of {limit}B/s")),
            (
                "limit",
                format!("{} tokens/s for decoding{}", speed(self.limit_tokens_per_second), prompts.unwrap_or_default()),
            ),
        ]
    }
}

impl Report {
    fn text(&self) -> String {
        let [batch, prompt, new, rounds] =
            [self.batch, self.prompt_tokens, self.new_tokens, self.rounds.len()].map(|count| count as u64);
        let step = time(self.batch as f64 / self.tokens_per_second);
        let timed = [
            ("device", self.device.clone()),
            (
                "work",
                format!(
                    "{} of {} and {}",
                    counted(batch, "sequence"),
                    counted(prompt, "prompt token"),
                    counted(new, "new token")
                ),
            ),
            ("timing", format!("the median of {}, after one to warm up", counted(rounds, "round"))),
            ("prompt", format!("{} tokens/s", speed(self.prompt_tokens_per_second))),
            ("decoding", format!("{} tokens/s, {step} a step", speed(self.tokens_per_second))),
        ];
        output::fields(timed.into_iter().chain(self.memory.iter().flat_map(Memory::fields)))
    }
}
