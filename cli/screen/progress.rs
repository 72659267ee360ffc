//! A run's events, as a live panel on a terminal and as plain lines in a log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use brood_coordinator::{Event, Metrics, MetricsTable, Start};
use brood_es::Profile;
use serde_json::json;

use super::curve::Curve;
use super::log;
use super::panel::{self, Bar, Sample};
use super::units::{counted, grouped, short};

const REDRAW_EVERY: Duration = Duration::from_millis(100);
const LOG_EVERY: Duration = Duration::from_secs(10);
/// The speed that is shown forgets a step over about this long.
const MEMORY_SECONDS: f64 = 10.0;

pub struct Progress {
    terminal: bool,
    /// The workers are this process's own, so their first joining is no news.
    local: bool,
    announce: fn(&Start),
    /// Set once training has started.
    run: Option<RunProgress>,
    sample: Option<Sample>,
}

struct RunProgress {
    profile: Profile,
    table: MetricsTable,
    /// Exponentially decaying sums, of steps and of their seconds.
    recent_steps: f64,
    recent_seconds: f64,
    latest_valid: Option<f64>,
    curve: Curve,
    shown: Option<Instant>,
}

/// A line of the banner that a run starts with.
pub fn banner(name: &str, value: &str) {
    log::line(&if log::is_json() { format!("{name}: {value}") } else { format!("{name:<10}{value}") });
}

impl Progress {
    /// `announce` prints the task's own banner.
    pub fn new(local: bool, announce: fn(&Start)) -> Self {
        Self { terminal: log::is_terminal(), local, announce, run: None, sample: None }
    }

    /// How often a new sample is wanted. Without a terminal only the dashboard shows them.
    pub fn sample_every(&self) -> Option<Duration> {
        Some(Duration::from_secs(if self.terminal { 3 } else { 15 }))
    }

    pub fn show(&mut self, event: Event) {
        let starting_locally = self.local && self.run.is_none();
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
            Event::Calibrating => log::line("measuring the speed, to choose the steps for --minutes"),
            Event::Started(start) => {
                (self.announce)(&start);
                if log::is_json() {
                    log::event(
                        "started",
                        "training",
                        json!({ "step": start.step, "settings": start.profile.settings }),
                    );
                }
                self.run = Some(RunProgress::new(start.profile));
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
        let Some(run) = &mut self.run else { return };
        run.add(metrics);
        let every = if self.terminal { REDRAW_EVERY } else { LOG_EVERY };
        if run.shown.is_some_and(|at| at.elapsed() < every) && metrics.valid.is_none() {
            return;
        }
        run.shown = Some(Instant::now());
        if self.terminal {
            let bar = run.bar(metrics, run.latest_valid);
            log::show_panel(panel::draw(Some(&run.curve), self.sample.as_ref(), &bar, log::size()));
        } else {
            let bar = run.bar(metrics, metrics.valid);
            let mut facts = json!(run.table.row(metrics));
            facts["steps"] = run.profile.steps.into();
            facts["seconds_left"] = bar.seconds_left.into();
            log::event("step", &bar.line(), facts);
        }
    }
}

impl RunProgress {
    fn new(profile: Profile) -> Self {
        Self {
            table: MetricsTable::new(&profile),
            curve: Curve::new(profile.objective.direction),
            profile,
            recent_steps: 0.0,
            recent_seconds: 0.0,
            latest_valid: None,
            shown: None,
        }
    }

    fn add(&mut self, metrics: &Metrics) {
        let seconds = self.profile.tokens_per_step() as f64 / metrics.tokens_per_second;
        let kept = (-seconds / MEMORY_SECONDS).exp();
        self.recent_steps = self.recent_steps * kept + 1.0;
        self.recent_seconds = self.recent_seconds * kept + seconds;
        self.latest_valid = metrics.valid.or(self.latest_valid);
        self.curve.push(metrics.train);
    }

    fn bar(&self, metrics: &Metrics, valid: Option<f64>) -> Bar {
        let steps = self.profile.steps;
        let step_seconds = self.recent_seconds / self.recent_steps;
        let status = format!(
            "step {}/{}  {} {:.3}{}  {} tokens/s",
            grouped(metrics.step),
            grouped(steps),
            self.table.objective().name,
            metrics.train,
            valid.map_or_else(String::new, |score| format!("  held-out {score:.3}")),
            short(self.profile.tokens_per_step() as f64 / step_seconds),
        );
        let seconds_left = steps.saturating_sub(metrics.step) as f64 * step_seconds;
        Bar { done: metrics.step as f64 / steps as f64, seconds_left, status }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        log::clear_panel();
    }
}

/// Each kind of device once, with its number.
pub fn count_devices(devices: &[String]) -> String {
    let mut counts = BTreeMap::new();
    devices.iter().for_each(|name| *counts.entry(name).or_insert(0) += 1);
    let kinds = counts.iter().map(|(name, count)| format!("{} on {name}", counted(*count, "worker")));
    kinds.collect::<Vec<_>>().join("; ")
}
