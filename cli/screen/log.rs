//! Standard error: a line for each thing that happens and, on a terminal, a panel below them that is redrawn.
//! Under `--log-format json` each line is an object instead, and there is no panel.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use brood_proto::escape;
use serde::Serialize;
use serde_json::{Map, Value};

/// What the panel shows; empty if there is none.
static PANEL: Mutex<String> = Mutex::new(String::new());
static JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    Trace,
    Debug,
    Info,
    Warning,
    Error,
}

/// A line of a JSON log.
#[derive(Serialize)]
struct Entry<'a> {
    time: String,
    level: Severity,
    message: &'a str,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Makes a panic one entry of a JSON log.
pub fn log_panics() {
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| if is_json() { error(&panic.to_string()) } else { usual(panic) }));
}

pub fn use_json(json: bool) {
    JSON.store(json, Ordering::Relaxed);
}

pub fn is_json() -> bool {
    JSON.load(Ordering::Relaxed)
}

pub fn is_terminal() -> bool {
    !is_json() && std::io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|name| name != "dumb")
}

/// The terminal's rows and columns.
pub fn size() -> (usize, usize) {
    let (rows, columns) = console::Term::stderr().size();
    (rows.into(), columns.into())
}

pub fn line(text: &str) {
    write(Severity::Info, text, Map::new());
}

/// A line that a JSON log gives a name, and the members of `facts`.
pub fn event(name: &str, text: &str, facts: Value) {
    let mut fields = if let Value::Object(fields) = facts { fields } else { Map::new() };
    fields.insert("event".into(), name.into());
    write(Severity::Info, text, fields);
}

pub fn warning(text: &str) {
    write(Severity::Warning, text, Map::new());
}

pub fn error(text: &str) {
    clear_panel();
    write(Severity::Error, text, Map::new());
}

pub(super) fn write(level: Severity, message: &str, fields: Map<String, Value>) {
    let plain = |text: &str| format!("{}\n", escape::line(text));
    let lines = match level {
        _ if is_json() => {
            let time = humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string();
            let json = serde_json::to_string(&Entry { time, level, message, fields }).unwrap_or_default();
            format!("{}\n", escape::json(&json))
        }
        Severity::Trace => plain(&format!("trace: {message}")),
        Severity::Debug => plain(&format!("debug: {message}")),
        Severity::Info => plain(message),
        Severity::Warning => plain(&format!("warning: {message}")),
        Severity::Error => format!("error: {message}").lines().map(plain).collect(),
    };
    draw(&lines, None);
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
