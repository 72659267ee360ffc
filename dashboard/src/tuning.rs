//! The metrics that only a run with rollouts has, such as each reward's mean and the answers' length.

use std::collections::BTreeMap;

use brood_es::{JsonObject, Objective};
use serde::Serialize;
use serde_json::Value;

use crate::tail::LineSink;

/// The keys of `metrics.jsonl` that are charted, besides those that start with [`EACH_REWARD`].
const CHARTED: [&str; 3] = ["non_zero_fitness", "completion_tokens", "kl_from_base"];
const EACH_REWARD: &str = "rewards/";

const MAX_SERIES: usize = 64;
const MAX_POINTS: usize = 256;

/// The latest step has this weight in the time that a step is expected to take.
const STEP_TIME_WEIGHT: f64 = 0.2;

/// One key's values along the run. Each point is the mean of `values_per_point` of them, and the last of up to so many.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Series {
    /// That of each point's last value.
    step: Vec<u64>,
    mean: Vec<f64>,
    #[serde(skip)]
    values_per_point: u64,
    #[serde(skip)]
    values_in_last: u64,
}

impl Series {
    fn new() -> Self {
        Self { step: Vec::new(), mean: Vec::new(), values_per_point: 1, values_in_last: 1 }
    }

    fn push(&mut self, step: u64, value: f64) {
        if self.values_in_last == self.values_per_point {
            if self.step.len() == MAX_POINTS {
                self.halve();
            }
            self.step.push(step);
            self.mean.push(0.0);
            self.values_in_last = 0;
        }
        let last = self.step.len() - 1;
        self.values_in_last += 1;
        self.step[last] = step;
        self.mean[last] += (value - self.mean[last]) / self.values_in_last as f64;
    }

    fn halve(&mut self) {
        self.step = self.step.as_chunks().0.iter().map(|&[_, later]| later).collect();
        self.mean = self.mean.as_chunks().0.iter().map(|&[one, other]| f64::midpoint(one, other)).collect();
        self.values_per_point *= 2;
    }
}

/// Where a tuning run stands. A figure is absent until a step has given it.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct TuningOverview {
    base_valid: Option<f64>,
    rollouts_per_second: Option<f64>,
    /// The share of the latest step's answers that were cut off.
    truncated: Option<f64>,
    /// The latest value of each series.
    latest: BTreeMap<String, f64>,
}

#[derive(Clone, Default)]
pub(super) struct TuningMetrics {
    base_key: String,
    pub overview: TuningOverview,
    pub series: BTreeMap<String, Series>,
    /// The run's steps, which under a time budget are reckoned anew at each one.
    pub steps: Option<u64>,
    /// What a step has taken of late.
    pub step_seconds: Option<f64>,
    /// The time of all steps so far.
    seconds: f64,
}

impl TuningMetrics {
    pub fn new(objective: &Objective) -> Self {
        Self { base_key: objective.base_key(), ..Self::default() }
    }
}

impl LineSink for TuningMetrics {
    fn add(&mut self, line: &[u8], _: u64) -> bool {
        let Ok(line) = serde_json::from_slice::<JsonObject>(line) else { return false };
        let number = |key: &str| line.get(key).and_then(Value::as_f64);
        let count = |key: &str| line.get(key).and_then(Value::as_u64);
        let (Some(step), Some(seconds)) = (count("step"), number("seconds")) else { return false };
        let took = seconds - std::mem::replace(&mut self.seconds, seconds);
        let usual = self.step_seconds.unwrap_or(took);
        self.step_seconds = Some(usual + STEP_TIME_WEIGHT * (took - usual));
        self.steps = count("steps");
        self.overview.base_valid = self.overview.base_valid.or(number(&self.base_key));
        self.overview.rollouts_per_second = number("rollouts_per_second");
        self.overview.truncated = number("truncated");
        for (key, value) in &line {
            let is_charted = CHARTED.contains(&key.as_str()) || key.starts_with(EACH_REWARD);
            let has_room = self.series.len() < MAX_SERIES || self.series.contains_key(key);
            if let Some(value) = value.as_f64().filter(|_| is_charted && has_room) {
                self.series.entry(key.clone()).or_insert_with(Series::new).push(step, value);
                self.overview.latest.insert(key.clone(), value);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_keeps_the_means_of_equal_stretches() {
        let mut series = Series::new();
        (1..=1002).for_each(|step| series.push(step, step as f64));
        assert_eq!((series.step.len(), series.values_per_point), (251, 4));
        assert_eq!((&series.step[..2], &series.mean[..2]), (&[4, 8][..], &[2.5, 6.5][..]));
        assert_eq!((series.step[250], series.mean[250]), (1002, 1001.5));
    }
}
