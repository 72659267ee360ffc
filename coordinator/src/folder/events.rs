//! `events.jsonl`: what happened in a run besides its steps, for the dashboard to show again later.

use std::path::Path;
use std::time::SystemTime;

use brood_proto::Error;
use serde::{Deserialize, Serialize};

use super::files::{Log, cannot_read};
use super::tail::last_whole_line;
use crate::event::Event;

pub(crate) const FILE: &str = "events.jsonl";

/// One line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Logged {
    /// In seconds since 1970.
    pub time: f64,
    /// The steps that were done by then.
    pub step: u64,
    #[serde(flatten)]
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub(crate) enum Kind {
    Started { workers: usize },
    Joined { worker: String, device: String },
    Left { worker: String, reason: String },
    Sample { prompt: String, text: String, truth: String },
    Notice { message: String },
    Warning { message: String },
    Stopped,
    Finished,
}

pub(super) fn unix_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_millis() as f64 / 1e3)
}

pub(crate) struct EventLog {
    log: Log,
    /// The steps done so far.
    step: u64,
    /// Whether training has started here and not finished.
    training: bool,
}

impl EventLog {
    /// Opens the file for appending, after dropping a torn line.
    pub(super) fn open(dir: &Path, step: u64) -> Result<Self, Error> {
        let path = dir.join(FILE);
        let (_, length) = last_whole_line(&path).map_err(cannot_read(&path))?;
        Ok(Self { log: Log::open(path, length)?, step, training: false })
    }

    pub fn add(&mut self, event: &Event) {
        let (step, kind) = match event.clone() {
            Event::Step(metrics) => return self.step = metrics.step,
            Event::Started { step, devices, .. } => (step, Kind::Started { workers: devices.len() }),
            Event::Joined { name, device } => (self.step, Kind::Joined { worker: name, device }),
            Event::Left { name, reason } => (self.step, Kind::Left { worker: name, reason }),
            Event::Sample { step, prompt, text, truth } => (step, Kind::Sample { prompt, text, truth }),
            Event::Notice(message) => (self.step, Kind::Notice { message }),
            Event::Warning(message) => (self.step, Kind::Warning { message }),
            Event::Finished(summary) => (summary.steps, Kind::Finished),
            Event::Waiting { .. } | Event::Measuring | Event::Saved { .. } => return,
        };
        if matches!(kind, Kind::Started { .. } | Kind::Finished) {
            self.training = kind != Kind::Finished;
        }
        self.write(step, kind);
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.log.flush()
    }

    pub fn close(mut self) -> Result<(), Error> {
        if self.training {
            self.write(self.step, Kind::Stopped);
        }
        self.flush()
    }

    fn write(&mut self, step: u64, kind: Kind) {
        let line = Logged { time: unix_time(), step, kind };
        serde_json::to_writer(&mut self.log.pending, &line).expect("an event is text and plain numbers");
        self.log.pending.push(b'\n');
    }
}
