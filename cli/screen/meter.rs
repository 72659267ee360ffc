//! How far a long job is: a bar on a terminal, and a line now and then in a log.

use std::time::{Duration, Instant};

use super::log;
use super::panel::{self, Bar};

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
    pub fn show(&mut self, done: f64, status: impl FnOnce() -> String) {
        let every = Duration::from_millis(if self.terminal { 200 } else { 10_000 });
        if self.shown.elapsed() < every || done <= self.head_start {
            return;
        }
        self.shown = Instant::now();
        let seconds_left = self.started.elapsed().as_secs_f64() * (1.0 - done) / (done - self.head_start);
        let bar = Bar { done, seconds_left, status: status() };
        if self.terminal { log::show_panel(panel::draw(None, None, &bar, log::size())) } else { log::line(&bar.line()) }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        log::clear_panel();
    }
}
