//! A step's metrics, and the one table that names them for every sink.
//!
//! `metrics.jsonl`, TensorBoard, Prometheus and JSON logs all go through [`MetricsTable`], so a new metric is a field
//! of [`Metrics`] and a line in [`MetricsTable::new`]. The terminal and the dashboard chart the profile's objective.

use brood_es::{Objective, Profile, Schedule, Total};
use brood_proto::wire::RolloutStats;
use serde::Serialize;
use serde::ser::SerializeMap;
use serde_json::Value;

use crate::machine::Entry;

/// What is known of one training step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metrics {
    /// Counted from 1.
    pub step: u64,
    /// The steps of the whole run, as they are now reckoned.
    pub steps: u64,
    /// Processed so far. Of rollouts, only new tokens count.
    pub tokens: u64,
    /// Wall time so far, summed over resumes.
    pub seconds: f64,
    /// The objective: the population's mean in this step.
    pub train: f64,
    /// The objective: the model's score on held-out data after this step, if it was taken.
    pub valid: Option<f64>,
    /// In the first step: the score of the state that it started from, if that was taken.
    pub base_valid: Option<f64>,
    /// The terms, such as bytes, that this score is the mean of.
    pub valid_terms: Option<u64>,
    /// Over `step_seconds`.
    pub tokens_per_second: f64,
    /// The time of this step. If it waited for a worker to join or a group to form, only that of the busiest worker.
    pub step_seconds: f64,
    /// The workers that evaluated pairs.
    pub workers: u64,
    /// The weights that rose, unless the step is known only from the journal.
    pub moved_up: Option<u64>,
    /// The weights that fell.
    pub moved_down: Option<u64>,
    /// The share of pairs whose fitness is not 0.
    pub non_zero_fitness: f64,
    /// The value of the profile's schedule: a learning rate or a threshold.
    pub schedule: f64,
    /// The forward pass of the worker that was busiest in this step.
    pub forward_seconds: f64,
    /// The rest of the step: the wire, the coordinator, held-out scoring and snapshots.
    pub wait_seconds: f64,
    /// The busiest worker's update.
    pub update_seconds: f64,
    /// Those of this step, if the task has any.
    pub rollouts: Option<RolloutStats>,
    /// Those that gave `valid`.
    pub valid_rollouts: Option<RolloutStats>,
    /// With `valid`, how far the model's predictions on unrelated text are from the first state's, in nats a token.
    pub kl_from_base: Option<f64>,
}

/// The objective's terms in some `pairs` of a step. Of rollouts, only those that got a reward are terms.
pub(crate) fn total_of(profile: &Profile, sum: f64, pairs: u32, rollouts: Option<&RolloutStats>) -> Total {
    match rollouts.filter(|_| profile.has_rollouts) {
        Some(stats) => Total { sum, count: stats.scored },
        None => profile.objective.total_of_pairs(sum, pairs.into()),
    }
}

impl Metrics {
    /// All that the journal knows of a step. `rollout_tokens` are those of the run up to its end, if it has rollouts.
    pub(crate) fn of_entry(profile: &Profile, entry: &Entry, rollout_tokens: u64) -> Self {
        let cost = entry.cost;
        let steps = entry.steps.unwrap_or(profile.steps);
        let total = total_of(profile, entry.objective_sum, entry.pairs, entry.rollouts.as_ref());
        let step_tokens = entry.rollouts.as_ref().map_or(profile.tokens_per_step(), |stats| stats.tokens);
        Self {
            step: entry.to.step,
            steps,
            tokens: if profile.has_rollouts { rollout_tokens } else { entry.to.step * step_tokens },
            seconds: cost.total,
            train: profile.objective.mean(total),
            base_valid: entry.base_score,
            tokens_per_second: step_tokens as f64 / cost.step.max(1e-9),
            step_seconds: cost.step,
            workers: cost.workers.into(),
            non_zero_fitness: entry.non_zero as f64 / f64::from(entry.pairs),
            schedule: profile.schedule.at(entry.from.step, steps).into(),
            forward_seconds: cost.forward,
            wait_seconds: (cost.step - cost.forward - cost.update).max(0.0),
            update_seconds: cost.update,
            rollouts: entry.rollouts.clone(),
            ..Self::default()
        }
    }

    fn of_rollouts<T: Into<Value>>(&self, value: impl Fn(&RolloutStats) -> T) -> Value {
        self.rollouts.as_ref().map(value).into()
    }

    /// The means that the user's rewards give a name to, such as `rewards/correct` and `valid_rewards/correct`.
    pub fn named_means(&self) -> impl Iterator<Item = (String, f64)> {
        let parts = [("", &self.rollouts), ("valid_", &self.valid_rollouts)];
        parts.into_iter().flat_map(|(prefix, stats)| {
            let means = stats.iter().flat_map(RolloutStats::mean_values);
            means.map(move |(key, mean)| (format!("{prefix}{key}"), mean))
        })
    }
}

/// One metric, and its name in each sink.
#[derive(Clone, Debug)]
pub struct Column {
    /// In `metrics.jsonl` and JSON logs.
    pub key: String,
    /// Its scalar's tag, if TensorBoard shows it.
    pub tensorboard: Option<String>,
    /// Its series, if Prometheus shows it.
    pub prometheus: Option<Series>,
    /// A number, or null where a step has none.
    value: fn(&Metrics) -> Value,
}

/// A column in Prometheus's terms.
#[derive(Clone, Debug)]
pub struct Series {
    /// Of its family, after `brood_`.
    pub name: String,
    /// Of its family.
    pub help: String,
    /// The name and the value of the label that tells it from the rest of its family.
    pub label: Option<(&'static str, &'static str)>,
}

impl Column {
    fn new(key: impl Into<String>, value: fn(&Metrics) -> Value) -> Self {
        Self { key: key.into(), tensorboard: None, prometheus: None, value }
    }

    fn in_tensorboard(self, group: &str) -> Self {
        Self { tensorboard: Some(format!("{group}/{}", self.key)), ..self }
    }

    fn in_prometheus(self, name: impl Into<String>, help: impl Into<String>) -> Self {
        Self { prometheus: Some(Series { name: name.into(), help: help.into(), label: None }), ..self }
    }

    /// One of the parts that a step's time is divided into.
    fn time_of(part: &'static str, value: fn(&Metrics) -> Value) -> Self {
        let help = "Where the latest step's time went.".into();
        let series = Series { name: "run_step_seconds".into(), help, label: Some(("part", part)) };
        Self { prometheus: Some(series), ..Self::new(format!("{part}_seconds"), value).in_tensorboard("speed") }
    }
}

fn rollout_columns(objective: &Objective) -> [Column; 9] {
    [
        Column::new("steps", |it| it.steps.into()),
        Column::new(objective.base_key(), |it| it.base_valid.into()),
        Column::new("kl_from_base", |it| it.kl_from_base.into()).in_tensorboard(objective.name),
        Column::new("rollouts_per_second", |it| it.of_rollouts(|all| all.rollouts as f64 / it.step_seconds.max(1e-9)))
            .in_tensorboard("speed")
            .in_prometheus("run_rollouts_per_second", "The rollouts of the latest step, over its time."),
        Column::new("completion_tokens", |it| it.of_rollouts(RolloutStats::mean_tokens))
            .in_tensorboard("completions")
            .in_prometheus("run_completion_tokens", "The mean length of the latest step's answers."),
        Column::new("valid_completion_tokens", |it| it.valid_rollouts.as_ref().map(RolloutStats::mean_tokens).into())
            .in_tensorboard("completions"),
        Column::new("truncated", |it| it.of_rollouts(RolloutStats::truncated_share))
            .in_tensorboard("completions")
            .in_prometheus("run_truncated_share", "The share of the latest step's answers that were cut off."),
        Column::new("scored", |it| it.of_rollouts(|all| all.scored)),
        Column::new("skipped", |it| it.of_rollouts(|all| all.skipped))
            .in_tensorboard("completions")
            .in_prometheus("run_skipped_answers", "The latest step's answers on which the reward failed."),
    ]
}

/// The metrics that a run reports.
#[derive(Clone, Debug)]
pub struct MetricsTable {
    objective: Objective,
    columns: Vec<Column>,
}

impl MetricsTable {
    /// Programs read these names, so those that a release has given stay.
    pub fn new(profile: &Profile) -> Self {
        let objective = &profile.objective;
        let name = objective.name;
        let in_unit = if objective.unit.is_empty() { String::new() } else { format!(", in {}", objective.unit) };
        let schedule_key = match profile.schedule {
            Schedule::LinearDecay(_) => "rate",
            Schedule::RisingThreshold => "threshold",
        };
        let mut columns = vec![
            Column::new("step", |it| it.step.into()).in_prometheus("run_step", "The steps done."),
            Column::new("tokens", |it| it.tokens.into()).in_prometheus("run_tokens_total", "The tokens trained on."),
            Column::new("seconds", |it| it.seconds.into()),
            Column::new(objective.train_key(), |it| it.train.into()).in_tensorboard(name).in_prometheus(
                format!("run_train_{name}"),
                format!("The population's mean {name} in the latest step{in_unit}."),
            ),
            Column::new(objective.valid_key(), |it| it.valid.into())
                .in_tensorboard(name)
                .in_prometheus(format!("run_valid_{name}"), format!("The latest held-out {name}{in_unit}.")),
            Column::new(format!("valid_{}", profile.held_out.count_key), |it| it.valid_terms.into()),
            Column::new("tokens_per_second", |it| it.tokens_per_second.into())
                .in_tensorboard("speed")
                .in_prometheus("run_tokens_per_second", "The speed of the latest steps."),
            Column::new("workers", |it| it.workers.into()).in_tensorboard("speed"),
        ];
        if profile.has_rollouts {
            columns.extend(rollout_columns(objective));
        } else {
            columns.push(Column::new("moved_up", |it| it.moved_up.into()).in_tensorboard("update"));
            columns.push(Column::new("moved_down", |it| it.moved_down.into()).in_tensorboard("update"));
        }
        columns.extend([
            Column::new("non_zero_fitness", |it| it.non_zero_fitness.into()).in_tensorboard("update"),
            Column::new(schedule_key, |it| it.schedule.into()).in_tensorboard("update"),
            Column::time_of("forward", |it| it.forward_seconds.into()),
            Column::time_of("wait", |it| it.wait_seconds.into()),
            Column::time_of("update", |it| it.update_seconds.into()),
        ]);
        Self { objective: objective.clone(), columns }
    }

    /// What the columns of [`Metrics::train`] and [`Metrics::valid`] measure.
    pub fn objective(&self) -> &Objective {
        &self.objective
    }

    /// In the order of `metrics.jsonl`.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// A step's values under their columns.
    pub fn row<'a>(&'a self, metrics: &'a Metrics) -> Row<'a> {
        Row { table: self, metrics }
    }
}

/// One step of a [`MetricsTable`]. It serializes as a line of `metrics.jsonl`.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    table: &'a MetricsTable,
    metrics: &'a Metrics,
}

impl<'a> Row<'a> {
    /// The columns that this step has a value for.
    pub fn cells(self) -> impl Iterator<Item = (&'a Column, Value)> {
        let cells = self.table.columns.iter().map(|column| (column, (column.value)(self.metrics)));
        cells.filter(|(_, value)| !value.is_null())
    }
}

impl Serialize for Row<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        self.cells().try_for_each(|(column, value)| map.serialize_entry(&column.key, &value))?;
        self.metrics.named_means().try_for_each(|(key, mean)| map.serialize_entry(&key, &mean))?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::toy;

    #[test]
    fn every_sink_names_the_profiles_objective() {
        let table = MetricsTable::new(&toy::reward_profile(1, 1));
        let line = |valid| {
            let metrics = Metrics { step: 2, train: -0.5, valid, valid_terms: valid.map(|_| 7), ..Metrics::default() };
            serde_json::to_string(&table.row(&metrics)).unwrap()
        };
        assert!(line(Some(-3.0)).contains(r#","train_reward":-0.5,"valid_reward":-3.0,"valid_prompts":7,"#));
        assert!(line(None).starts_with(r#"{"step":2,"#) && !line(None).contains("valid"));
        let valid = table.columns().iter().find(|column| column.key == "valid_reward").unwrap();
        let series = valid.prometheus.as_ref().unwrap();
        assert_eq!(valid.tensorboard.as_deref(), Some("reward/valid_reward"));
        assert_eq!((&*series.name, &*series.help), ("run_valid_reward", "The latest held-out reward."));
    }
}
