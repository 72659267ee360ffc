//! Brings the events of `tracing` and `log` into brood's own log, so that they respect its panel and its format.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Map;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_log::NormalizeEvent;
use tracing_subscriber::filter::{ParseError, Targets, filter_fn};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

use super::log::{self, Severity};

static WORKERS_ARE_LOCAL: AtomicBool = AtomicBool::new(false);

/// Shows brood's own events from `info` up, and whatever else `RUST_LOG` asks for. If that cannot be read, brood's own
/// are still shown.
pub fn install() -> Result<(), ParseError> {
    let (requested, result) = match std::env::var("RUST_LOG").unwrap_or_default().trim() {
        "" => (Targets::new(), Ok(())),
        directives => match directives.parse() {
            Ok(targets) => (targets, Ok(())),
            Err(error) => (Targets::new(), Err(error)),
        },
    };
    // With this hint a call to a level that nobody wants costs one comparison.
    let levels = requested.iter().map(|(_, level)| level).chain(requested.default_level());
    let max_level = levels.fold(LevelFilter::INFO, LevelFilter::max);
    let layer = LogLayer { requested: requested.clone() };
    let filter = filter_fn(move |it| {
        it.is_event() && (is_usual(it.target(), *it.level()) || requested.would_enable(it.target(), it.level()))
    });
    let _ = tracing_subscriber::registry().with(layer).with(filter.with_max_level_hint(max_level)).try_init();
    result
}

/// Leaves out what workers say of their comings and goings, which the coordinator beside them tells already.
pub fn workers_are_local() {
    WORKERS_ARE_LOCAL.store(true, Ordering::Relaxed);
}

/// Whether such an event is part of brood's output without `RUST_LOG`.
fn is_usual(target: &str, level: Level) -> bool {
    target.starts_with("brood") && level <= Level::INFO
}

struct LogLayer {
    requested: Targets,
}

impl<S: Subscriber> Layer<S> for LogLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        // An event from the `log` crate, which rustls uses, carries its real target in a field.
        let normalized = event.normalized_metadata();
        let metadata = normalized.as_ref().unwrap_or(event.metadata());
        let target = metadata.target();
        let level = *metadata.level();
        let told_already =
            level == Level::INFO && target.starts_with("brood_worker") && WORKERS_ARE_LOCAL.load(Ordering::Relaxed);
        if told_already && !self.requested.would_enable(target, &level) {
            return;
        }
        let usual = is_usual(target, level);
        let mut words = if usual { Vec::new() } else { vec![format!("{target}:")] };
        // The fields of one of brood's events with a name are facts that its message tells already.
        let named = usual && event.fields().any(|field| field.name() == "event");
        let mut facts = Map::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => words.push(format!("{value:?}")),
            name if name.starts_with("log.") => {}
            name if named => _ = facts.insert(name.into(), format!("{value:?}").into()),
            name => words.push(format!("{name}={value:?}")),
        });
        let severity = match level {
            Level::TRACE => Severity::Trace,
            Level::DEBUG => Severity::Debug,
            Level::INFO => Severity::Info,
            // Only what ends the command is logged as an error.
            Level::WARN | Level::ERROR => Severity::Warning,
        };
        log::write(severity, &words.join(" "), facts);
    }
}
