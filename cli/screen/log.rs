//! Standard error: a line for each thing that happens and, on a terminal, a panel below them that is redrawn.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressStyle};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::escape;

static PANEL: Mutex<Option<ProgressBar>> = Mutex::new(None);
static WORKERS_ARE_LOCAL: AtomicBool = AtomicBool::new(false);

/// Shows the `tracing` events of brood's own crates.
pub fn install() {
    let _ = tracing::subscriber::set_global_default(Lines);
}

/// Leaves out what workers say of their comings and goings, which the coordinator beside them tells already.
pub fn workers_are_local() {
    WORKERS_ARE_LOCAL.store(true, Ordering::Relaxed);
}

pub fn is_terminal() -> bool {
    std::io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|name| name != "dumb")
}

/// The terminal's width.
pub fn columns() -> usize {
    console::Term::stderr().size().1.into()
}

/// A log that cannot be written is no reason to stop a run.
pub fn line(text: &str) {
    let write = || drop(std::io::stderr().write_all(format!("{}\n", escape::line(text)).as_bytes()));
    match panel() {
        Some(panel) => panel.suspend(write),
        None => write(),
    }
}

pub fn warning(text: &str) {
    line(&format!("warning: {text}"));
}

pub fn error(text: &str) {
    clear_panel();
    format!("error: {text}").lines().for_each(line);
}

fn panel() -> Option<ProgressBar> {
    PANEL.lock().ok()?.clone()
}

/// Shows `text` below the log, in place of the last such text.
pub fn show_panel(text: String) {
    let Ok(mut panel) = PANEL.lock() else { return };
    let style = || ProgressStyle::with_template("{msg}").expect("the template is valid");
    panel.get_or_insert_with(|| ProgressBar::no_length().with_style(style())).set_message(text);
}

pub fn clear_panel() {
    if let Some(panel) = PANEL.lock().ok().and_then(|mut panel| panel.take()) {
        panel.finish_and_clear();
    }
}

struct Lines;

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with("brood") && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let mut words = Vec::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            words.push(if field.name() == "message" { format!("{value:?}") } else { format!("{field}={value:?}") });
        });
        let from_worker = event.metadata().target().starts_with("brood_worker");
        match *event.metadata().level() {
            Level::INFO if from_worker && WORKERS_ARE_LOCAL.load(Ordering::Relaxed) => {}
            Level::INFO => line(&words.join(" ")),
            _ => warning(&words.join(" ")),
        }
    }

    // No span is enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
