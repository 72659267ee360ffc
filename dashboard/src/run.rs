//! A run folder as the dashboard knows it. It is only read, so the run may be this process's, another's, or over.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use brood_coordinator::Manifest;
use brood_coordinator::folder::{self, EVENTS_FILE, EventKind, METRICS_FILE};
use brood_es::{Direction, Objective, Profile};
use brood_proto::{Error, WorkerStatus};
use serde::Serialize;

use super::curves::{self, Curves, LineParser, Points, Window};
use super::tail::Tail;
use super::timeline::Timeline;
use super::tuning::{Series, TuningMetrics, TuningOverview};
use super::{Describe, RunDescription};

/// An unfinished run that has given no sign of life for this long is taken for stopped.
const STALE_AFTER: Duration = Duration::from_secs(60);

pub(super) struct WatchedRun {
    /// Names it in routes, and gives it its colour.
    pub number: usize,
    pub name: String,
    dir: PathBuf,
    describe: Describe,
    curves: Tail<Curves>,
    timeline: Tail<Timeline>,
    /// Of a run with rollouts.
    tuning: Option<Tail<TuningMetrics>>,
}

/// Where a run stands.
#[derive(Debug, Default, Serialize)]
pub(super) struct Overview {
    number: usize,
    /// Differs for another run, even one with the same number, folder or server address.
    id: String,
    name: String,
    /// waiting, training, stopped, finished or unreadable.
    pub phase: &'static str,
    /// As [`RunDescription::scored_on`].
    scored_on: Option<String>,
    /// As text, since JavaScript's numbers would round a seed.
    settings: Vec<(&'static str, String)>,
    step: u64,
    steps: u64,
    tokens: u64,
    seconds: f64,
    /// Unknown until the run has started.
    objective: Option<ObjectiveLabel>,
    train: Option<f64>,
    valid: Option<f64>,
    tokens_per_second: Option<f64>,
    seconds_left: Option<f64>,
    weights_hash: Option<String>,
    tuning: Option<TuningOverview>,
    /// Those at the end of a finished run.
    workers: Vec<WorkerStatus>,
    /// The share of the metrics that is read so far.
    pub read: f64,
    curves_revision: String,
    timeline_revision: String,
    problem: Option<String>,
}

/// What the page calls a run's `train` and `valid`, and how it ranks them.
#[derive(Debug, Serialize)]
struct ObjectiveLabel {
    name: &'static str,
    unit: &'static str,
    direction: Direction,
}

impl WatchedRun {
    pub fn new(number: usize, name: String, dir: &Path, describe: Describe) -> Self {
        let curves = Tail::new(dir.join(METRICS_FILE), Curves::new(LineParser::default()));
        let timeline = Tail::new(dir.join(EVENTS_FILE), Timeline::default());
        Self { number, name, dir: dir.to_owned(), describe, curves, timeline, tuning: None }
    }

    /// Reads what is new until `deadline`. A folder that cannot be read is shown with its problem, beside the others.
    pub fn overview(&mut self, deadline: Instant) -> Overview {
        self.read_overview(deadline).unwrap_or_else(|error| Overview {
            phase: "unreadable",
            problem: Some(error.to_string()),
            ..self.waiting()
        })
    }

    pub fn points(&self, window: Window) -> Result<Points, Error> {
        curves::points(&self.curves, window)
    }

    pub fn timeline(&mut self, deadline: Instant) -> Result<&Timeline, Error> {
        self.timeline.catch_up(deadline)?;
        Ok(&self.timeline.lines)
    }

    pub fn tuning_series(&self) -> Option<&BTreeMap<String, Series>> {
        self.tuning.as_ref().map(|tail| &tail.lines.series)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    fn waiting(&self) -> Overview {
        let id = format!("{}-{}", self.number, self.timeline.lines.began.unwrap_or_default());
        Overview {
            number: self.number,
            id,
            name: self.name.clone(),
            phase: "waiting",
            read: 1.0,
            ..Overview::default()
        }
    }

    fn read_overview(&mut self, deadline: Instant) -> Result<Overview, Error> {
        let manifest = Manifest::read(&self.dir)?;
        let (profile, scored_on) = match manifest.as_ref().map(self.describe).transpose()? {
            Some(RunDescription { profile, scored_on }) => (Some(profile), scored_on),
            None => (None, None),
        };
        let mut read = self.timeline.catch_up(deadline)?;
        // Only the run's task knows the keys of its metrics, and another run may have taken the folder since.
        let parser = profile.as_ref().map(|profile| LineParser::new(&profile.objective)).unwrap_or_default();
        if parser != self.curves.lines.parser {
            self.curves = Tail::new(self.dir.join(METRICS_FILE), Curves::new(parser));
            let tuning = profile.as_ref().filter(|profile| profile.has_rollouts);
            self.tuning = tuning.map(|it| Tail::new(self.dir.join(METRICS_FILE), TuningMetrics::new(&it.objective)));
        }
        if let Some(tuning) = &mut self.tuning {
            read = read.min(tuning.catch_up(deadline)?);
        }
        if profile.is_some() {
            read = read.min(self.curves.catch_up(deadline)?);
        }
        let waiting = self.waiting();
        let files = Overview {
            id: format!("{}-{:x}", waiting.id, manifest.map_or(0, |manifest| manifest.id)),
            scored_on,
            read,
            curves_revision: self.curves.revision(),
            timeline_revision: self.timeline.revision(),
            problem: self.damage(),
            ..waiting
        };
        match profile {
            Some(profile) => self.add_progress(files, profile),
            None => Ok(files),
        }
    }

    fn add_progress(&self, overview: Overview, profile: Profile) -> Result<Overview, Error> {
        let curves = &self.curves.lines;
        let step = curves.latest.map_or(0, |line| line.step);
        let speed = curves.recent_speed();
        let tuning = self.tuning.as_ref().map(|tail| &tail.lines);
        let steps = tuning.and_then(|tuning| tuning.steps).unwrap_or(profile.steps);
        // The tokens of a step of rollouts vary.
        let step_seconds = match tuning {
            Some(tuning) => tuning.step_seconds,
            None => speed.map(|speed| profile.tokens_per_step() as f64 / speed),
        };
        let Objective { name, unit, direction, .. } = profile.objective;
        let overview = Overview {
            phase: self.unfinished_phase(),
            settings: profile.shown_settings,
            step,
            steps,
            tokens: curves.latest.map_or(0, |line| line.tokens),
            seconds: curves.latest.map_or(0.0, |line| line.seconds),
            objective: Some(ObjectiveLabel { name, unit, direction }),
            train: curves.latest.map(|line| line.train),
            valid: curves.latest_valid,
            tokens_per_second: speed,
            seconds_left: step_seconds.map(|seconds| steps.saturating_sub(step) as f64 * seconds),
            tuning: tuning.map(|tuning| tuning.overview.clone()),
            ..overview
        };
        let Some(summary) = folder::read_summary(&self.dir, &profile.objective)? else { return Ok(overview) };
        Ok(Overview {
            phase: "finished",
            seconds: summary.seconds,
            valid: Some(summary.valid),
            tokens_per_second: Some(summary.tokens_per_second),
            seconds_left: None,
            weights_hash: Some(summary.weights_hash),
            workers: summary.workers.into_iter().take(super::MAX_WORKERS).collect(),
            ..overview
        })
    }

    fn unfinished_phase(&self) -> &'static str {
        let fresh =
            folder::last_sign_of_life(&self.dir).is_some_and(|time| time.elapsed().unwrap_or_default() < STALE_AFTER);
        let stopped = self.timeline.lines.events.back().is_some_and(|last| last.kind == EventKind::Stopped);
        if fresh && !stopped { "training" } else { "stopped" }
    }

    fn damage(&self) -> Option<String> {
        let files = [(METRICS_FILE, self.curves.damaged), (EVENTS_FILE, self.timeline.damaged)];
        let (file, lines) = files.into_iter().find(|&(_, lines)| lines > 0)?;
        Some(format!("{file} is damaged: {lines} of its lines are left out"))
    }
}
