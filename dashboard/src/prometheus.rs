//! `/metrics`, in Prometheus's text format. Every value is known at the time of the scrape, so there is no registry.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use brood_coordinator::metrics::{MetricsTable, Series};
use brood_es::JsonObject;
use brood_gateway::{Histogram, Usage};
use brood_proto::{Status, WorkerStatus};
use serde_json::Value;

use super::MAX_WORKERS;
use super::fleet::FleetStatus;
use super::timeline::Timeline;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Every value is always listed, so that an alert finds a 0 and not a gap.
const PHASES: [&str; 4] = ["waiting", "measuring", "training", "finished"];
const DECODER_HEALTHS: &[&str] = &["healthy", "silent", "draining"];
const TRAINER_HEALTHS: &[&str] = &["preparing", "healthy", "behind", "overdue", "silent", "too slow"];

pub(super) struct Page(String);

/// `{name="value",...}`, with the values escaped.
fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    let pairs: Vec<String> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

/// The `latest` line of the file, with what the running coordinator knows better: its step is ahead of the file's, its
/// speed is smoothed, and it remembers the last held-out score.
fn present_values(table: &MetricsTable, status: &Status, mut latest: JsonObject) -> JsonObject {
    let objective = status.any_objective();
    latest.insert("step".into(), status.step.into());
    latest.insert("tokens_per_second".into(), status.tokens_per_second.into());
    latest.entry("tokens".into()).or_insert(0.into());
    latest.insert(table.objective().valid_key(), objective.valid.into());
    if let Some(train) = objective.train {
        latest.insert(table.objective().train_key(), train.into());
    }
    latest
}

impl Page {
    pub fn new() -> Self {
        let mut page = Self(String::new());
        let version = labels(&[("version", env!("CARGO_PKG_VERSION"))]);
        page.family("build_info", "The release of brood.", [(version, 1.0)]);
        page
    }

    pub fn finish(self) -> String {
        self.0
    }

    /// A name that ends in `_total` is a counter's. A family without a finite value is left out.
    fn family(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let mut heading = format!("# HELP brood_{name} {help}\n# TYPE brood_{name} {kind}\n");
        for (labels, value) in series.into_iter().filter(|(_, value)| value.is_finite()) {
            let _ = writeln!(self.0, "{}brood_{name}{labels} {value}", std::mem::take(&mut heading));
        }
    }

    fn single(&mut self, name: &str, help: &str, value: f64) {
        self.family(name, help, [(String::new(), value)]);
    }

    /// `latest` is the newest line of `metrics.jsonl`, or empty if there is none.
    pub fn run(&mut self, table: &MetricsTable, status: &Status, latest: JsonObject, timeline: &Timeline) {
        let phases = PHASES.map(|phase| (labels(&[("phase", phase)]), f64::from(phase == status.phase)));
        self.family("run_phase", "1 for the phase that the run is in.", phases);
        self.single("run_planned_steps", "The steps of the whole run.", status.steps as f64);
        let count = |key| latest.get(key).and_then(Value::as_u64);
        if let (Some(tokens), Some(step)) = (count("tokens"), count("step")) {
            let tokens_left = status.steps.saturating_sub(status.step) * (tokens / step.max(1));
            let seconds_left = tokens_left as f64 / status.tokens_per_second;
            self.single("run_remaining_seconds", "The time left at that speed.", seconds_left);
        }
        self.single("run_worker_joins_total", "The times that a worker joined the run.", timeline.joins as f64);
        self.single("run_worker_losses_total", "The times that a worker was lost to the run.", timeline.losses as f64);
        self.columns(table, &present_values(table, status, latest));
    }

    /// The table's series that have a value in `row`.
    fn columns(&mut self, table: &MetricsTable, row: &JsonObject) {
        let cells =
            table.columns().iter().filter_map(|it| Some((it.prometheus.as_ref()?, row.get(&it.key)?.as_f64()?)));
        let mut cells: Vec<(&Series, f64)> = cells.collect();
        cells.sort_by_key(|(series, _)| (&series.name, series.label));
        for family in cells.chunk_by(|(one, _), (other, _)| one.name == other.name) {
            let label = |series: &Series| series.label.map(|label| labels(&[label])).unwrap_or_default();
            let (first, _) = family[0];
            self.family(&first.name, &first.help, family.iter().map(|&(series, value)| (label(series), value)));
        }
    }

    pub fn worker_counts(&mut self, fleet: &FleetStatus) {
        let roles = [("train", &fleet.status.workers, TRAINER_HEALTHS), ("decode", &fleet.decoders, DECODER_HEALTHS)];
        let mut counts = BTreeMap::new();
        for (role, workers, healths) in roles {
            counts.extend(healths.iter().map(|&health| ((role, health), 0.0)));
            workers.iter().for_each(|worker| *counts.entry((role, &*worker.health)).or_default() += 1.0);
        }
        let counts = counts.iter().map(|(&(role, health), &n)| (labels(&[("role", role), ("health", health)]), n));
        self.family("workers", "The connected workers.", counts);
    }

    pub fn trainers(&mut self, workers: &[WorkerStatus]) {
        // Users choose the names, and Prometheus refuses a series that comes twice.
        let mut seen = HashSet::new();
        let mut unique = |name: &str| {
            let numbered = (seen.len() + 1..).map(|number| format!("{name} ({number})"));
            [name.to_owned()].into_iter().chain(numbered).find(|name| seen.insert(name.clone())).unwrap_or_default()
        };
        let training = workers.iter().take(MAX_WORKERS);
        let named: Vec<(String, &WorkerStatus)> =
            training.map(|it| (labels(&[("worker", &unique(&it.name)), ("device", &it.device)]), it)).collect();
        let each = |value: fn(&WorkerStatus) -> f64| named.iter().map(move |(labels, it)| (labels.clone(), value(it)));
        self.family(
            "worker_healthy",
            "1 if a training worker is healthy.",
            each(|it| f64::from(it.health == "healthy")),
        );
        self.family("worker_share_ratio", "A worker's share of the latest step's pairs.", each(|it| it.share));
        self.family(
            "worker_tokens_per_second",
            "The speed of a worker's forward pass.",
            each(|it| it.tokens_per_second),
        );
        self.family("worker_pairs_total", "The pairs that a worker has evaluated.", each(|it| it.pairs as f64));
    }

    pub fn models(&mut self, models: &[(String, Usage)]) {
        let ended = models.iter().flat_map(|(model, usage)| {
            let Usage { completed, failed, refused, cancelled, .. } = *usage;
            [("completed", completed), ("failed", failed), ("refused", refused), ("cancelled", cancelled)]
                .map(|(outcome, count)| (labels(&[("model", model), ("outcome", outcome)]), count as f64))
        });
        self.family("requests_total", "The requests that have ended.", ended);
        let each = |value: fn(&Usage) -> u64| {
            models.iter().map(move |(model, usage)| (labels(&[("model", model)]), value(usage) as f64))
        };
        self.family("requests_moved_total", "The requests moved from a lost worker to another.", each(|it| it.moved));
        self.family("requests_waiting", "The requests in a model's queue.", each(|it| it.waiting));
        self.family("requests_running", "The requests that are being answered.", each(|it| it.running));
        self.family("prompt_tokens_total", "The tokens of prompts.", each(|it| it.prompt_tokens));
        self.family("generated_tokens_total", "The tokens of answers.", each(|it| it.tokens));
        self.family("model_workers", "The workers that hold a model.", each(|it| it.workers));
        let used = "The bytes of a model's KV pools that sequences and cached prefixes hold.";
        self.family("kv_pool_used_bytes", used, each(|it| it.kv_pool_used_bytes));
        self.family("kv_pool_capacity_bytes", "The size of a model's KV pools.", each(|it| it.kv_pool_capacity_bytes));
        let first = "The time from a request's arrival to the first token of each choice.";
        self.histograms("time_to_first_token_seconds", first, models, |usage| usage.time_to_first_token);
        let between = "The time between two tokens of a choice.";
        self.histograms("inter_token_latency_seconds", between, models, |usage| usage.time_between_tokens);
    }

    fn histograms(&mut self, name: &str, help: &str, models: &[(String, Usage)], of: fn(&Usage) -> Histogram) {
        let mut heading = format!("# HELP brood_{name} {help}\n# TYPE brood_{name} histogram\n");
        for (model, usage) in models {
            self.0 += &std::mem::take(&mut heading);
            let Histogram { counts, sum } = of(usage);
            let bounds = Histogram::BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]);
            let mut total = 0;
            for (bound, count) in bounds.zip(counts) {
                total += count;
                let _ = writeln!(self.0, "brood_{name}_bucket{} {total}", labels(&[("model", model), ("le", &bound)]));
            }
            let labels = labels(&[("model", model)]);
            let _ =
                writeln!(self.0, "brood_{name}_sum{labels} {}\nbrood_{name}_count{labels} {total}", sum.as_secs_f64());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_of_one_name_get_a_series_each_and_names_stay_text() {
        let worker = |name: &str| WorkerStatus { name: name.into(), pairs: 5, ..WorkerStatus::default() };
        let mut page = Page::new();
        page.trainers(&["a", "a (2)", "a", "\"} 1\n\\"].map(worker));
        let page = page.finish();
        let series: Vec<_> = page.lines().filter_map(|line| line.strip_prefix("brood_worker_pairs_total")).collect();
        let expected =
            ["a", "a (2)", "a (3)", r#"\"} 1\n\\"#].map(|name| format!(r#"{{worker="{name}",device=""}} 5"#));
        assert_eq!(series, expected);
    }
}
