//! A run's events, as a live panel on a terminal and as plain lines in a log.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use brood_coordinator::{Event, Metrics, MetricsTable, Start};
use brood_es::Profile;
use brood_proto::wire::{RolloutStats, RoundStatus};
use serde_json::json;

use super::curve::Curve;
use super::log;
use super::panel::{self, Bar, Sample};
use super::units::{counted, grouped, rate, short};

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
    /// The latest step. Before the first, it has only what the run started with.
    latest: Metrics,
    /// Exponentially decaying sums, of steps and of their seconds.
    recent_steps: f64,
    recent_seconds: f64,
    /// The estimate that the run started with.
    first_step_seconds: f64,
    base_valid: Option<f64>,
    latest_valid: Option<f64>,
    latest_kl: Option<f64>,
    curve: Curve,
    /// When a step was last shown.
    shown: Option<Instant>,
    /// When a log last got a step or the progress within one.
    logged: Instant,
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
                        json!({ "step": start.step, "steps": start.steps, "settings": start.profile.settings }),
                    );
                }
                self.run = Some(RunProgress::new(*start));
            }
            Event::BaseScored { score, rollouts } => self.base_scored(score, &rollouts),
            Event::Progress { step, round } => self.round(step, &round),
            Event::Step(metrics) => self.step(*metrics),
            Event::Sample { prompt, text, truth, .. } => {
                let is_tuning = self.run.as_ref().is_some_and(|run| run.profile.has_rollouts);
                self.sample = Some(Sample { is_tuning, prompt, text, truth });
            }
            Event::Notice(text) => log::line(&text),
            Event::Warning(text) => log::warning(&text),
            Event::Finished(_) => log::clear_panel(),
            Event::Saved { .. } => {}
        }
    }

    fn base_scored(&mut self, score: f64, rollouts: &RolloutStats) {
        let Some(run) = &mut self.run else { return };
        run.base_valid = Some(score);
        let text = format!("the base scores {score:.4}, with answers of {:.1} tokens", rollouts.mean_tokens());
        let mut facts = json!({ "step": 0, run.profile.objective.valid_key(): score });
        rollouts.mean_values().for_each(|(key, mean)| facts[format!("valid_{key}")] = mean.into());
        log::event("base", &text, facts);
    }

    /// Shows how far a step or a scoring is, where that takes a while.
    fn round(&mut self, step: u64, round: &RoundStatus) {
        let Some(run) = &mut self.run else { return };
        let text = describe_round(round, step);
        if self.terminal {
            let done = if round.scoring { 0.0 } else { round.finished as f64 / round.rollouts as f64 };
            let mut bar = run.bar(done, true);
            bar.status = format!("{}\n{text}", bar.status).trim_start().into();
            log::show_panel(panel::draw(Some(&run.curve), self.sample.as_ref(), &bar, log::size()));
        } else if log::is_json() || run.logged.elapsed() >= LOG_EVERY {
            run.logged = Instant::now();
            let &RoundStatus { scoring, finished, rollouts, tokens } = round;
            log::event(
                "progress",
                &text,
                json!({ "step": step, "scoring": scoring, "finished": finished, "rollouts": rollouts, "tokens": tokens }),
            );
        }
    }

    fn step(&mut self, metrics: Metrics) {
        let Some(run) = &mut self.run else { return };
        let is_first = run.recent_steps == 0.0;
        run.add(metrics);
        // Steps of rollouts are few enough for a program to hear of each.
        let is_due = is_first || run.latest.valid.is_some() || (log::is_json() && run.profile.has_rollouts);
        let every = if self.terminal { REDRAW_EVERY } else { LOG_EVERY };
        if !is_due && run.shown.is_some_and(|at| at.elapsed() < every) {
            return;
        }
        run.logged = Instant::now();
        run.shown = Some(run.logged);
        let bar = run.bar(0.0, self.terminal);
        if self.terminal {
            log::show_panel(panel::draw(Some(&run.curve), self.sample.as_ref(), &bar, log::size()));
        } else {
            let mut facts = json!(run.table.row(&run.latest));
            facts["steps"] = run.latest.steps.into();
            facts["seconds_left"] = bar.seconds_left.into();
            log::event("step", &bar.line(), facts);
        }
    }
}

/// What a fleet is doing after so many `steps`.
pub fn describe_round(round: &RoundStatus, steps: u64) -> String {
    let work = match (round.scoring, steps) {
        (true, 0) => "scoring the base".to_owned(),
        (true, _) => "scoring held-out prompts".to_owned(),
        (false, _) => format!("in step {}", grouped(steps + 1)),
    };
    let answers = counted(round.rollouts, "answer");
    format!("{work}: {} of {answers}, {}", grouped(round.finished), counted(round.tokens, "token"))
}

impl RunProgress {
    fn new(Start { profile, step, steps, seconds, base_score, tokens_per_second, .. }: Start) -> Self {
        Self {
            table: MetricsTable::new(&profile),
            curve: Curve::new(profile.objective.direction),
            latest: Metrics { step, steps, seconds, ..Metrics::default() },
            recent_steps: 0.0,
            recent_seconds: 0.0,
            first_step_seconds: profile.tokens_per_step() as f64 / tokens_per_second,
            base_valid: base_score,
            latest_valid: None,
            latest_kl: None,
            shown: None,
            logged: Instant::now(),
            profile,
        }
    }

    fn add(&mut self, metrics: Metrics) {
        let seconds = metrics.step_seconds.max(1e-9);
        let kept = (-seconds / MEMORY_SECONDS).exp();
        self.recent_steps = self.recent_steps * kept + 1.0;
        self.recent_seconds = self.recent_seconds * kept + seconds;
        self.latest_valid = metrics.valid.or(self.latest_valid);
        self.latest_kl = metrics.kl_from_base.or(self.latest_kl);
        self.curve.push(metrics.train);
        self.latest = metrics;
    }

    /// `of_next_step` is the share of it that is done. A panel `remembers` the last scoring, which a log has in its place.
    fn bar(&self, of_next_step: f64, remembers: bool) -> Bar {
        let has_steps = self.recent_steps > 0.0;
        let step_seconds = if has_steps { self.recent_seconds / self.recent_steps } else { self.first_step_seconds };
        let steps_done = self.latest.step as f64 + of_next_step;
        let steps = self.latest.steps.max(1) as f64;
        let status = if has_steps { self.status(step_seconds, remembers) } else { String::new() };
        Bar { done: steps_done / steps, seconds_left: (steps - steps_done).max(0.0) * step_seconds, status }
    }

    fn status(&self, step_seconds: f64, remembers: bool) -> String {
        let latest = &self.latest;
        let is_shown = |_: &f64| remembers || latest.valid.is_some();
        let labelled = |label: &str, value: Option<f64>| {
            value.filter(is_shown).map(|value| format!("  {label} {value:.3}")).unwrap_or_default()
        };
        let step = format!("step {}/{}", grouped(latest.step), grouped(latest.steps));
        let scores =
            format!("{} {:.3}{}", self.table.objective().name, latest.train, labelled("held-out", self.latest_valid));
        let Some(rollouts) = &latest.rollouts else {
            return format!(
                "{step}  {scores}  {} tokens/s",
                short(self.profile.tokens_per_step() as f64 / step_seconds)
            );
        };
        let mut status = format!(
            "{step}  {scores}{}{}\n{:.0}% of pairs differ  answers of {:.1} tokens  {} rollouts/s",
            labelled("base", self.base_valid),
            labelled("KL", self.latest_kl),
            100.0 * latest.non_zero_fitness,
            rollouts.mean_tokens(),
            rate(rollouts.rollouts as f64 / step_seconds),
        );
        if rollouts.skipped > 0 {
            status += &format!("  {} skipped", grouped(rollouts.skipped));
        }
        let each = rollouts
            .mean_values()
            .filter_map(|(key, mean)| Some(format!("{} {mean:.3}", key.strip_prefix("rewards/")?)));
        let each: Vec<String> = each.collect();
        if each.len() > 1 {
            status += &format!("\n{}", each.join("  "));
        }
        status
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
