//! How far a long job is: a bar on a terminal, and a line now and then in a log.

use std::time::{Duration, Instant};

use super::units::time;
use super::{escape, log};

const BAR: usize = 20;

/// A job that ends soon shows nothing.
pub struct Meter {
    terminal: bool,
    started: Instant,
    shown: Instant,
    /// The share that was done before it started, as of a resumed download.
    head_start: f64,
}

impl Meter {
    pub fn new(head_start: f64) -> Self {
        Self { terminal: log::is_terminal(), started: Instant::now(), shown: Instant::now(), head_start }
    }

    /// `done` is a share, from 0 to 1.
    pub fn show(&mut self, done: f64, detail: impl FnOnce() -> String) {
        if self.shown.elapsed() < Duration::from_millis(if self.terminal { 200 } else { 10_000 }) {
            return;
        }
        self.shown = Instant::now();
        let left = self.started.elapsed().as_secs_f64() * (1.0 - done) / (done - self.head_start);
        let left = if left.is_normal() && left > 0.0 { format!("  {} left", time(left.ceil())) } else { String::new() };
        let line = escape::line(&format!("{:.0}%  {}{left}", 100.0 * done, detail()));
        let full = "█".repeat((done.min(1.0) * BAR as f64) as usize);
        if self.terminal { log::show_panel(format!("{full:░<BAR$} {line}")) } else { log::line(&line) }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        log::clear_panel();
    }
}
