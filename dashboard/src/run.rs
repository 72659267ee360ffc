//! A run folder as the dashboard knows it. It is only read, so the run may be this process's, another's, or over.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brood_coordinator::folder::{self, EVENTS_FILE, Kind, METRICS_FILE};
use brood_egg::{Rule, Settings};
use brood_proto::{Error, WorkerStatus};
use serde::Serialize;

use super::curves::{self, Curves, Points, Window};
use super::tail::Tail;
use super::timeline::Timeline;

/// An unfinished run whose metrics have not grown for this long is taken for stopped.
const STALE: Duration = Duration::from_secs(60);

pub(super) struct WatchedRun {
    name: String,
    dir: PathBuf,
    curves: Tail<Curves>,
    story: Tail<Timeline>,
}

/// Where a run stands.
#[derive(Debug, Default, Serialize)]
pub(super) struct Overview {
    name: String,
    /// waiting, training, stopped or finished.
    phase: &'static str,
    /// As text, since JavaScript's numbers would round a seed.
    settings: Vec<(&'static str, String)>,
    step: u64,
    steps: u64,
    tokens: u64,
    seconds: f64,
    train_bits_per_byte: Option<f64>,
    valid_bits_per_byte: Option<f64>,
    tokens_per_second: Option<f64>,
    seconds_left: Option<f64>,
    weights_hash: Option<String>,
    /// Those at the end of a finished run.
    workers: Vec<WorkerStatus>,
    /// The share of the metrics that is read so far.
    pub read: f64,
    curves_revision: String,
    story_revision: String,
    problem: Option<String>,
}

impl WatchedRun {
    pub fn new(name: String, dir: &Path) -> Self {
        let (curves, story) = (Tail::new(dir.join(METRICS_FILE)), Tail::new(dir.join(EVENTS_FILE)));
        Self { name, dir: dir.to_owned(), curves, story }
    }

    /// Reads what is new until `deadline`. A folder that cannot be read is shown with its problem, beside the others.
    pub fn overview(&mut self, deadline: Instant) -> Overview {
        let blank = Overview { name: self.name.clone(), phase: "waiting", read: 1.0, ..Overview::default() };
        match self.catch_up(deadline).and_then(|read| self.describe(read)) {
            Ok(overview) => Overview { name: blank.name, ..overview },
            Err(error) => Overview { problem: Some(error.to_string()), ..blank },
        }
    }

    pub fn points(&self, window: Window) -> Result<Points, Error> {
        curves::points(&self.curves, window)
    }

    pub fn story(&mut self, deadline: Instant) -> Result<&Timeline, Error> {
        self.story.catch_up(deadline)?;
        Ok(&self.story.lines)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    fn catch_up(&mut self, deadline: Instant) -> Result<f64, Error> {
        Ok(self.story.catch_up(deadline)?.min(self.curves.catch_up(deadline)?))
    }

    fn describe(&self, read: f64) -> Result<Overview, Error> {
        let (settings, curves) = (folder::read_settings(&self.dir)?, &self.curves.lines);
        let (step, speed) = (curves.latest.map_or(0, |line| line.step), curves.recent_speed());
        let tokens_left =
            settings.as_ref().map(|it| it.steps.saturating_sub(step) as f64 * it.tokens_per_step() as f64);
        let overview = Overview {
            name: String::new(),
            phase: if settings.is_none() { "waiting" } else { self.unfinished_phase() },
            settings: settings.as_ref().map(list).unwrap_or_default(),
            step,
            steps: settings.map_or(0, |settings| settings.steps),
            tokens: curves.latest.map_or(0, |line| line.tokens),
            seconds: curves.latest.map_or(0.0, |line| line.seconds),
            train_bits_per_byte: curves.latest.map(|line| line.train_bits_per_byte),
            valid_bits_per_byte: curves.latest_score,
            tokens_per_second: speed,
            seconds_left: tokens_left.zip(speed).map(|(tokens, speed)| tokens / speed),
            weights_hash: None,
            workers: Vec::new(),
            read,
            curves_revision: self.curves.revision(),
            story_revision: self.story.revision(),
            problem: self.damage(),
        };
        let Some(summary) = folder::read_summary(&self.dir)? else { return Ok(overview) };
        Ok(Overview {
            phase: "finished",
            seconds: summary.seconds,
            valid_bits_per_byte: Some(summary.valid_bits_per_byte),
            tokens_per_second: Some(summary.tokens_per_second),
            seconds_left: None,
            weights_hash: Some(summary.weights_hash),
            workers: summary.workers.into_iter().take(super::MOST_WORKERS).collect(),
            ..overview
        })
    }

    fn unfinished_phase(&self) -> &'static str {
        let written = self.dir.join(METRICS_FILE).metadata().and_then(|file| file.modified());
        let fresh = written.is_ok_and(|time| time.elapsed().unwrap_or_default() < STALE);
        let stopped = self.story.lines.events.back().is_some_and(|last| last.kind == Kind::Stopped);
        if fresh && !stopped { "training" } else { "stopped" }
    }

    fn damage(&self) -> Option<String> {
        let files = [(METRICS_FILE, self.curves.damaged), (EVENTS_FILE, self.story.damaged)];
        let (file, lines) = files.into_iter().find(|&(_, lines)| lines > 0)?;
        Some(format!("{file} is damaged: {lines} of its lines are left out"))
    }
}

/// Named as their flags are.
fn list(settings: &Settings) -> Vec<(&'static str, String)> {
    let Settings { shape, population, seq_len, steps, recipe, rule, rate, noise_scale, weight_decay, seed, .. } =
        *settings;
    let mut list = vec![
        ("parameters", shape.parameters().to_string()),
        ("layers", shape.layers().to_string()),
        ("hidden", shape.hidden().to_string()),
        ("population", population.to_string()),
        ("seq-len", seq_len.to_string()),
        ("steps", steps.to_string()),
        ("recipe", recipe.to_string()),
        ("rule", rule.to_string()),
    ];
    if rule == Rule::Accumulate {
        list.extend([("rate", rate.to_string()), ("weight-decay", weight_decay.to_string())]);
    }
    list.extend([("noise-scale", noise_scale.to_string()), ("seed", seed.to_string())]);
    list
}
