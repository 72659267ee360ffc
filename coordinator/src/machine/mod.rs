//! The coordinator's decisions, as a state machine without I/O: inputs and the time in, commands out.
//!
//! A worker carries out its orders one at a time and answers each once, so the machine knows the state that every
//! worker will be in when its queue is done. The *head* is the state after all journaled steps. At the head the
//! machine runs *rounds*, each of which spreads one job over the workers as shards:
//!
//! ```text
//! [score held-out text] → evaluate pairs → [snapshot → pause for joiners] → [form a group] → journal the step
//! ```
//!
//! The update that leads to the next head travels with that head's first job, so a plain step is one round trip.

mod chores;
mod following;
mod group;
mod history;
mod member;
mod membership;
mod plan;
mod replies;
mod reporting;
mod round;
mod shares;
#[cfg(test)]
mod simulator;
mod staffing;
mod steps;
mod verdict;

use std::collections::{BTreeMap, VecDeque};

use brood_egg::Settings;
use brood_proto::wire::{Bytes, Hello, order, report};

use self::chores::Chores;
use self::group::Groups;
pub(crate) use self::history::{Cost, Entry, History, Mark, Snapshot};
use self::member::Member;
pub(crate) use self::plan::Plan;
use self::steps::{Phase, Progress};
use crate::event::{Event, Metrics, Summary};
use crate::options::FleetOptions;

/// A span of time, or the time since the machine was made.
pub(crate) type Seconds = f64;

/// How often the machine wants [`Input::Tick`]. It bears a tenth of that rate.
pub(crate) const TICK: Seconds = 0.01;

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
    Tell(Event),
    /// The trial ran at this many tokens a second. The machine waits for [`Machine::replan`].
    Measured(f64),
    /// The run cannot go on.
    Fail(String),
}

/// What goes into the run folder, in this order.
#[derive(Debug)]
pub(crate) enum Record {
    /// The settings are final, and training starts from this snapshot or after it.
    Start(Settings, Snapshot),
    Metrics(Metrics),
    Snapshot {
        snapshot: Snapshot,
        model: Bytes,
        keep: bool,
    },
    Entry(Entry),
    /// Forget the entry of this step, and all that came after it.
    Rewind(u64),
    Summary(Summary),
}

pub(crate) struct Machine {
    plan: Plan,
    options: FleetOptions,
    /// Picks the shards to audit. Workers must not be able to guess it.
    salt: u64,
    now: Seconds,
    history: History,
    members: BTreeMap<WorkerId, Member>,
    /// The instances of the latest dismissed workers, and why.
    dismissed: VecDeque<(u64, String)>,
    phase: Phase,
    progress: Progress,
    chores: Chores,
    groups: Groups,
    /// The number of the latest round.
    rounds: u64,
    /// Until this step every shard is audited, because a step that one worker vouched for was contradicted.
    suspect_until: u64,
    /// The ready workers at the latest [`Event::Waiting`], while the wait lasts.
    told_waiting: Option<usize>,
    /// Whether the whole fleet needs a look. A plain reply does not ask for one, so it costs the same in any fleet.
    dirty: bool,
    commands: Vec<Command>,
}

impl Machine {
    pub fn new(plan: Plan, history: History, options: FleetOptions, salt: u64) -> Self {
        Self {
            phase: if plan.finished.is_some() { Phase::Finished } else { Phase::Waiting },
            plan,
            options,
            salt,
            now: 0.0,
            history,
            members: BTreeMap::new(),
            dismissed: VecDeque::new(),
            progress: Progress::default(),
            chores: Chores::default(),
            groups: Groups::default(),
            rounds: 0,
            suspect_until: 0,
            told_waiting: None,
            dirty: true,
            commands: Vec::new(),
        }
    }

    pub fn handle(&mut self, now: Seconds, input: Input) {
        self.set_clock(now);
        match input {
            Input::Joined(id, hello) => self.admit(id, hello),
            Input::Report(id, report) => self.hear(id, report),
            Input::Left(id, reason) => self.remove(id, reason),
            Input::Tick => self.check_members(),
            Input::Recorded => self.release_members(),
        }
        while std::mem::take(&mut self.dirty) {
            self.advance();
        }
    }

    /// What is to be done, in order.
    pub fn commands(&mut self) -> Vec<Command> {
        std::mem::take(&mut self.commands)
    }

    /// Starts afresh on the run that a trial was measuring for, with the same workers.
    pub fn replan(&mut self, plan: Plan, history: History) {
        self.disband();
        (self.plan, self.history) = (plan, history);
        (self.phase, self.progress, self.chores) = (Phase::Waiting, Progress::default(), Chores::default());
        self.suspect_until = 0;
        for id in self.ids() {
            self.member(id).prepare();
            self.send_run(id);
        }
    }

    /// Whether GPUs are about to answer a step so short that waking from sleep would be a fair share of it.
    pub fn expects_answers_soon(&self) -> bool {
        let short = self.progress.step_time.filter(|time| time.0 < SHORT_STEP && self.phase == Phase::Working);
        let on_time = short.is_some_and(|time| self.now - self.progress.step_began < 2.0 * time.0);
        on_time && self.members.values().any(|member| member.granule > 1)
    }

    /// The journaled steps.
    pub fn step(&self) -> u64 {
        self.history.head().step
    }

    /// Time in which the coordinator itself stood still is held against no worker.
    fn set_clock(&mut self, now: Seconds) {
        let gap = now - self.now;
        if gap > 20.0 * TICK {
            self.members.values_mut().for_each(|member| member.forgive(gap));
        }
        self.now = now;
    }

    fn ids(&self) -> Vec<WorkerId> {
        self.members.keys().copied().collect()
    }

    fn member(&mut self, id: WorkerId) -> &mut Member {
        self.members.get_mut(&id).expect("a removed worker's id is forgotten everywhere")
    }

    fn send(&mut self, id: WorkerId, order: order::Kind) {
        self.commands.push(Command::Send(id, order));
    }

    fn tell(&mut self, event: Event) {
        self.commands.push(Command::Tell(event));
    }

    fn record(&mut self, record: Record) {
        if self.plan.trial.is_none() {
            self.commands.push(Command::Record(record));
        }
    }
}
