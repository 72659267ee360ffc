//! Standard error: a line for each thing that happens and, on a terminal, a panel below them that is redrawn.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::escape;

/// What the panel shows; empty if there is none.
static PANEL: Mutex<String> = Mutex::new(String::new());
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

/// The terminal's rows and columns.
pub fn size() -> (usize, usize) {
    let (rows, columns) = console::Term::stderr().size();
    (rows.into(), columns.into())
}

pub fn line(text: &str) {
    draw(&format!("{}\n", escape::line(text)), None);
}

pub fn warning(text: &str) {
    line(&format!("warning: {text}"));
}

pub fn error(text: &str) {
    clear_panel();
    format!("error: {text}").lines().for_each(line);
}

/// Shows `text` below the log, in place of the last such text. Its lines must fit the terminal.
pub fn show_panel(text: String) {
    draw("", Some(text));
}

pub fn clear_panel() {
    show_panel(String::new());
}

/// Adds `lines` to the log. The cursor rests at the panel's start, so erasing from there on takes the whole panel away,
/// even after the terminal has been resized and has wrapped it anew.
fn draw(lines: &str, new_panel: Option<String>) {
    let mut panel = PANEL.lock().unwrap_or_else(PoisonError::into_inner);
    let erase = if panel.is_empty() { "" } else { "\r\x1b[J" };
    if let Some(new_panel) = new_panel {
        *panel = new_panel;
    }
    let shown = if panel.is_empty() { String::new() } else { format!("\n{panel}\r\x1b[{}A", panel.lines().count()) };
    // A log that cannot be written is no reason to stop a run.
    let _ = std::io::stderr().write_all(format!("{erase}{lines}{shown}").as_bytes());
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
