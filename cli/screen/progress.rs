//! A run's events, as a live panel on a terminal and as plain lines in a log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use brood_coordinator::{Event, Metrics};
use brood_egg::{Rule, Settings};
use serde_json::json;

use super::advice::{self, Start};
use super::curve::Curve;
use super::log;
use super::panel::{self, Bar, Sample};
use super::units::{counted, grouped, short, time};

const REDRAW_EVERY: Duration = Duration::from_millis(100);
const LOG_EVERY: Duration = Duration::from_secs(10);
/// The speed that is shown forgets a step over about this long.
const MEMORY_SECONDS: f64 = 10.0;

pub struct Progress {
    terminal: bool,
    /// The workers are this process's own, so their first joining is no news.
    local: bool,
    settings: Option<Settings>,
    /// Fading sums of steps and of their seconds.
    recent: (f64, f64),
    held_out: Option<f64>,
    curve: Curve,
    sample: Option<Sample>,
    shown: Option<Instant>,
}

/// A line of the banner that a run starts with.
pub fn banner(name: &str, value: &str) {
    log::line(&if log::is_json() { format!("{name}: {value}") } else { format!("{name:<10}{value}") });
}

impl Progress {
    pub fn new(local: bool) -> Self {
        let (terminal, curve) = (log::is_terminal(), Curve::default());
        Self { terminal, local, settings: None, recent: (0.0, 0.0), held_out: None, curve, sample: None, shown: None }
    }

    /// How often a new sample is wanted. Without a terminal only the dashboard shows them.
    pub fn sample_every(&self) -> Option<Duration> {
        Some(Duration::from_secs(if self.terminal { 3 } else { 15 }))
    }

    pub fn show(&mut self, event: Event) {
        let starting_locally = self.local && self.settings.is_none();
        match event {
            Event::Waiting { .. } | Event::Joined { .. } if starting_locally => {}
            Event::Waiting { workers, needed } => {
                let text = format!("waiting for workers: {workers} of {needed} are here");
                log::event("waiting", &text, json!({ "workers": workers, "needed": needed }));
            }
            Event::Joined { name, device } => {
                let text = format!("worker {name} joined, on {device}");
                log::event("joined", &text, json!({ "worker": name, "device": device, "role": "train" }));
            }
            Event::Left { name, reason } => {
                log::event(
                    "left",
                    &format!("worker {name} left: {reason}"),
                    json!({ "worker": name, "reason": reason, "role": "train" }),
                );
            }
            Event::Measuring => log::line("measuring the speed, to choose the steps for --minutes"),
            Event::Started { settings, step, devices, tokens_per_second, granule } => {
                let expected_seconds =
                    ((settings.steps - step) * settings.tokens_per_step()) as f64 / tokens_per_second;
                let start = Start { workers: devices.len() as u64, granule, expected_seconds };
                announce(&settings, step, &devices, tokens_per_second, &start);
                if log::is_json() {
                    log::event("started", "training", json!({ "step": step, "settings": settings }));
                }
                self.settings = Some(settings);
            }
            Event::Step(metrics) => self.step(&metrics),
            Event::Sample { prompt, text, truth, .. } => self.sample = Some(Sample { prompt, text, truth }),
            Event::Notice(text) => log::line(&text),
            Event::Warning(text) => log::warning(&text),
            Event::Finished(_) => log::clear_panel(),
            Event::Saved { .. } => {}
        }
    }

    fn step(&mut self, metrics: &Metrics) {
        let Some(settings) = &self.settings else { return };
        let (steps, tokens) = (settings.steps, settings.tokens_per_step() as f64);
        let seconds = tokens / metrics.tokens_per_second;
        let kept = (-seconds / MEMORY_SECONDS).exp();
        self.recent = (self.recent.0 * kept + 1.0, self.recent.1 * kept + seconds);
        self.held_out = metrics.valid_bits_per_byte.or(self.held_out);
        self.curve.push(metrics.train_bits_per_byte);

        let every = if self.terminal { REDRAW_EVERY } else { LOG_EVERY };
        if self.shown.is_some_and(|at| at.elapsed() < every) && metrics.valid_bits_per_byte.is_none() {
            return;
        }
        self.shown = Some(Instant::now());
        let step_seconds = self.recent.1 / self.recent.0;
        let held_out = if self.terminal { self.held_out } else { metrics.valid_bits_per_byte };
        let status = format!(
            "step {}/{}  loss {:.3}{}  {} tokens/s",
            grouped(metrics.step),
            grouped(steps),
            metrics.train_bits_per_byte,
            held_out.map_or_else(String::new, |loss| format!("  held-out {loss:.3}")),
            short(tokens / step_seconds),
        );
        let seconds_left = steps.saturating_sub(metrics.step) as f64 * step_seconds;
        let bar = Bar { done: metrics.step as f64 / steps as f64, seconds_left, status };
        if self.terminal {
            log::show_panel(panel::draw(Some(&self.curve), self.sample.as_ref(), &bar, log::size()));
        } else {
            let mut facts = json!(metrics);
            (facts["steps"], facts["seconds_left"]) = (steps.into(), seconds_left.into());
            log::event("step", &bar.line(), facts);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        log::clear_panel();
    }
}

/// The model's size, and the size of a step.
pub fn describe(settings: &Settings) -> [(&'static str, String); 2] {
    let Settings { shape, population, seq_len, .. } = *settings;
    let (layers, parameters) = (counted(shape.layers() as u64, "layer"), grouped(shape.parameters() as u64));
    let (population, tokens) = (grouped(population.into()), grouped(settings.tokens_per_step()));
    [
        ("model", format!("EGG, {layers} × {} hidden, {parameters} parameters", shape.hidden())),
        ("step", format!("population {population} × seq-len {seq_len} = {tokens} tokens")),
    ]
}

/// Each kind of device once, with its number.
pub fn tally(devices: &[String]) -> String {
    let mut counts = BTreeMap::new();
    devices.iter().for_each(|name| *counts.entry(name).or_insert(0) += 1);
    let kinds = counts.iter().map(|(name, count)| format!("{} on {name}", counted(*count, "worker")));
    kinds.collect::<Vec<_>>().join("; ")
}

fn announce(settings: &Settings, step: u64, devices: &[String], tokens_per_second: f64, start: &Start) {
    let Settings { steps, recipe, rule, rate, noise_scale, weight_decay, seed, .. } = *settings;
    describe(settings).iter().for_each(|(name, value)| banner(name, value));
    let tokens = short((steps * settings.tokens_per_step()) as f64);
    let resumed = if step > 0 { format!("; resuming after step {}", grouped(step)) } else { String::new() };
    banner("budget", &format!("{}, {tokens} tokens{resumed}", counted(steps, "step")));
    let rate = if rule == Rule::Accumulate { format!(", rate {rate}, weight-decay {weight_decay}") } else { "".into() };
    banner("recipe", &format!("{recipe}, rule {rule}{rate}, noise-scale {noise_scale}, seed {seed}"));
    banner("devices", &tally(devices));
    if start.expected_seconds.is_finite() {
        let speed = short(tokens_per_second);
        banner("expected", &format!("about {} at {speed} tokens/s", time(start.expected_seconds)));
    }
    advice::warnings(settings, start).iter().for_each(|warning| log::warning(warning));
}
