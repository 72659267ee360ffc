//! `events.jsonl`: what happened in a run besides its steps, for the dashboard to show again later.

use std::time::SystemTime;

use brood_gateway::WorkerEvent;
use brood_proto::Error;
use serde::{Deserialize, Serialize};

use super::files::{Log, cannot_read};
use super::lines::last_whole_line;
use super::lock::LockedDir;
use crate::event::Event;

/// Its name in a run folder.
pub const FILE: &str = "events.jsonl";

/// One line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoggedEvent {
    /// In seconds since 1970.
    pub time: f64,
    /// The steps that were done by then.
    pub step: u64,
    /// What happened.
    #[serde(flatten)]
    pub kind: EventKind,
}

/// The kinds of event that are kept, with the keys of their lines.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum EventKind {
    Started {
        workers: usize,
    },
    Joined {
        worker: String,
        device: String,
        #[serde(default)]
        role: Role,
    },
    Left {
        worker: String,
        reason: String,
        #[serde(default)]
        role: Role,
    },
    Sample {
        prompt: String,
        text: String,
        truth: String,
    },
    Notice {
        message: String,
    },
    Warning {
        message: String,
    },
    Stopped,
    Finished,
}

/// What a worker does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Role {
    #[default]
    Train,
    Decode,
}

impl From<WorkerEvent> for EventKind {
    fn from(event: WorkerEvent) -> Self {
        match event {
            WorkerEvent::Joined { name, device } => Self::Joined { worker: name, device, role: Role::Decode },
            WorkerEvent::Left { name, reason } => Self::Left { worker: name, reason, role: Role::Decode },
        }
    }
}

impl EventKind {
    /// `None` for what is not worth keeping.
    fn of(event: Event) -> Option<Self> {
        let role = Role::Train;
        Some(match event {
            Event::Started(start) => Self::Started { workers: start.devices.len() },
            Event::Joined { name, device } => Self::Joined { worker: name, device, role },
            Event::Left { name, reason } => Self::Left { worker: name, reason, role },
            Event::Sample { prompt, text, truth, .. } => Self::Sample { prompt, text, truth },
            Event::Notice(message) => Self::Notice { message },
            Event::Warning(message) => Self::Warning { message },
            Event::Finished(_) => Self::Finished,
            Event::BaseScored { score, .. } => Self::Notice { message: format!("the base model scores {score:.4}") },
            Event::Waiting { .. } | Event::Calibrating | Event::Progress { .. } => return None,
            Event::Step(_) | Event::Saved { .. } => return None,
        })
    }
}

/// In seconds since 1970, to the millisecond.
pub fn unix_time(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0.0, |time| time.as_millis() as f64 / 1e3)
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
    pub(super) fn open(dir: &LockedDir, step: u64) -> Result<Self, Error> {
        let path = dir.join(FILE);
        let (_, length) = last_whole_line(&path).map_err(cannot_read(&path))?;
        Ok(Self { log: Log::open(dir, path, length)?, step, training: false })
    }

    pub fn add(&mut self, event: &Event) {
        match event {
            Event::Step(metrics) => self.step = metrics.step,
            Event::Started(start) => {
                self.step = start.step;
                self.training = true;
            }
            Event::Finished(summary) => {
                self.step = summary.steps;
                self.training = false;
            }
            _ => {}
        }
        let step = if let Event::Sample { step, .. } = event { *step } else { self.step };
        if let Some(kind) = EventKind::of(event.clone()) {
            self.write(step, kind);
        }
    }

    pub fn add_decode_worker_event(&mut self, event: WorkerEvent) {
        self.write(self.step, event.into());
    }

    /// A step's metrics come during the next, so the journal of a stopped run is ahead of them.
    pub fn stop_after(&mut self, step: u64) {
        self.step = step;
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.log.flush()
    }

    pub fn close(mut self) -> Result<(), Error> {
        if self.training {
            self.write(self.step, EventKind::Stopped);
        }
        self.flush()
    }

    fn write(&mut self, step: u64, kind: EventKind) {
        let line = LoggedEvent { time: unix_time(SystemTime::now()), step, kind };
        serde_json::to_writer(&mut self.log.pending, &line).expect("an event is text and plain numbers");
        self.log.pending.push(b'\n');
    }
}
