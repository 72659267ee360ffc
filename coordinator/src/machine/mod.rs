//! The coordinator's decisions, as a state machine without I/O: inputs and the time in, commands out.
//!
//! A worker carries out its orders one at a time and answers each once, so the machine knows the state that every
//! worker will be in when its queue is done. The *head* is the state after all journaled steps. At the head the
//! machine runs *rounds*, each of which spreads one kind of work over the workers as shards:
//!
//! ```text
//! [score held-out data] → evaluate pairs → [snapshot → pause for joiners] → [form a group] → journal the step
//! ```
//!
//! The update that leads to the next head travels with that head's first job, so a plain step is one round trip.

mod assignment;
mod audit;
mod group;
mod history;
mod membership;
mod periodic;
mod phases;
mod plan;
mod replication;
mod replies;
mod reporting;
mod rollouts;
mod round;
mod shares;
#[cfg(test)]
mod simulator;
mod worker;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use brood_es::{JsonObject, Profile};
use brood_proto::Error;
use brood_proto::wire::{Bytes, Hello, order, report};

use self::group::Group;
pub(crate) use self::history::{Cost, Entry, History, Position, Snapshot};
use self::periodic::PeriodicWork;
use self::phases::{Phase, Progress};
pub(crate) use self::plan::Plan;
use self::worker::Worker;
use crate::event::Event;
use crate::metrics::Metrics;
use crate::options::FleetOptions;
use crate::run::{Measured, RunSpec};
use crate::summary::Summary;

/// A span of time, or the time since the machine was made.
pub(crate) type Seconds = f64;

/// How often the machine wants [`Input::Tick`]. It bears a tenth of that rate.
pub(crate) const TICK: Seconds = 0.01;

/// Below this, waking from sleep is a fair share of a step.
const SHORT_STEP: Seconds = 0.02;

/// Names one session of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WorkerId(pub u64);

#[derive(Debug)]
pub(crate) enum Input {
    Joined(WorkerId, Hello),
    Report(WorkerId, report::Kind),
    /// The session broke, for this reason.
    Left(WorkerId, String),
    Tick,
    /// [`Record::Summary`] is on disk.
    Recorded,
}

#[derive(Debug)]
pub(crate) enum Command {
    Send(WorkerId, order::Kind),
    /// Send these bytes as chunks.
    Stream(WorkerId, Bytes),
    /// End the session once its orders are sent.
    Disconnect(WorkerId),
    Record(Record),
    Emit(Event),
    /// The calibration is over. The machine waits for [`StateMachine::replan`].
    Calibrated(Measured),
    /// The run cannot go on.
    Fail(Error),
}

/// What goes into the run folder, in this order.
#[derive(Debug)]
pub(crate) enum Record {
    /// The settings are final, and training starts from this snapshot or after it.
    Start(Arc<RunSpec>, Snapshot),
    Metrics(Box<Metrics>),
    Snapshot {
        snapshot: Snapshot,
        model: Bytes,
        keep: bool,
    },
    Entry(Entry),
    /// Lines for `rollouts.jsonl`, from the step whose entry follows.
    Rollouts(Vec<JsonObject>),
    /// Forget the entry of this step, and all that came after it.
    Rewind(u64),
    Summary(Box<Summary>),
}

pub(crate) struct StateMachine {
    plan: Plan,
    options: FleetOptions,
    /// Picks the shards to audit. Workers must not be able to guess it.
    audit_seed: u64,
    now: Seconds,
    history: History,
    workers: BTreeMap<WorkerId, Worker>,
    /// The instances of the latest dismissed workers, and why.
    dismissed: VecDeque<(u64, String)>,
    phase: Phase,
    progress: Progress,
    periodic: PeriodicWork,
    group: Group,
    /// The number of the latest round.
    last_round: u64,
    /// Until this step every shard is audited, because a step that only one worker confirmed was contradicted.
    audit_all_until: u64,
    /// The ready workers at the latest [`Event::Waiting`], while the wait lasts.
    reported_waiting: Option<usize>,
    /// Whether the whole fleet needs a look. A plain reply does not ask for one, so it costs the same in any fleet.
    dirty: bool,
    commands: Vec<Command>,
}

impl StateMachine {
    pub fn new(plan: Plan, history: History, options: FleetOptions, audit_seed: u64) -> Self {
        Self {
            phase: if plan.finished.is_some() { Phase::Finished } else { Phase::Waiting },
            plan,
            options,
            audit_seed,
            now: 0.0,
            history,
            workers: BTreeMap::new(),
            dismissed: VecDeque::new(),
            progress: Progress::default(),
            periodic: PeriodicWork::default(),
            group: Group::default(),
            last_round: 0,
            audit_all_until: 0,
            reported_waiting: None,
            dirty: true,
            commands: Vec::new(),
        }
    }

    pub fn handle(&mut self, now: Seconds, input: Input) {
        self.set_clock(now);
        match input {
            Input::Joined(id, hello) => self.on_join(id, hello),
            Input::Report(id, report) => self.on_report(id, report),
            Input::Left(id, reason) => self.remove(id, reason),
            Input::Tick => self.check_timeouts(),
            Input::Recorded => self.release_workers(),
        }
        while std::mem::take(&mut self.dirty) {
            self.advance();
            self.cancel_superseded();
        }
    }

    /// What is to be done, in order.
    pub fn commands(&mut self) -> Vec<Command> {
        std::mem::take(&mut self.commands)
    }

    /// Starts afresh on the run that a calibration was measuring for, with the same workers.
    pub fn replan(&mut self, plan: Plan) {
        self.abort_group();
        self.history = History::new(plan.spec.first_snapshot());
        self.plan = plan;
        self.phase = Phase::Waiting;
        self.progress = Progress::default();
        self.periodic = PeriodicWork::default();
        self.audit_all_until = 0;
        for id in self.ids() {
            self.worker(id).prepare();
            self.send_run(id);
        }
    }

    /// Whether GPUs are about to answer a step so short that the caller should poll and not sleep.
    pub fn expects_answers_soon(&self) -> bool {
        let Some(step_time) = self.progress.step_time else { return false };
        self.phase == Phase::Working
            && step_time.0 < SHORT_STEP
            && self.now - self.progress.step_began < 2.0 * step_time.0
            && self.workers.values().any(|worker| worker.granule > 1)
    }

    /// The journaled steps.
    pub fn step(&self) -> u64 {
        self.history.head().step
    }

    /// The steps of the whole run, as they are now reckoned.
    fn steps(&self) -> u64 {
        self.history.steps().unwrap_or(self.profile().steps)
    }

    /// Time in which the coordinator itself stood still is held against no worker.
    fn set_clock(&mut self, now: Seconds) {
        let gap = now - self.now;
        if gap > 20.0 * TICK {
            self.workers.values_mut().for_each(|worker| worker.extend_deadlines(gap));
        }
        if self.is_off_the_clock() {
            self.progress.step_began += gap;
        }
        // A group forms once, so a calibration that counted the wait would find a small part of the true speed.
        if self.phase == Phase::Forming {
            self.periodic.started += gap;
        }
        let lacks_workers = self.phase == Phase::Working && self.reported_waiting.is_some();
        self.progress.has_stalled |= lacks_workers || self.phase == Phase::Forming;
        self.now = now;
    }

    pub fn profile(&self) -> &Profile {
        &self.plan.spec.profile
    }

    fn ids(&self) -> Vec<WorkerId> {
        self.workers.keys().copied().collect()
    }

    fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.workers.get_mut(&id).expect("a removed worker's id is forgotten everywhere")
    }

    fn send(&mut self, id: WorkerId, order: order::Kind) {
        self.commands.push(Command::Send(id, order));
    }

    fn emit(&mut self, event: Event) {
        self.commands.push(Command::Emit(event));
    }

    fn record(&mut self, record: Record) {
        if self.plan.calibration.is_none() {
            self.commands.push(Command::Record(record));
        }
    }
}
