//! Drives the real state machine through seeded faults, in simulated time.

mod disk;
mod faults;
mod network;
mod scenario;
mod tests;
mod toy;
mod worker;

use std::collections::BTreeMap;

use brood_proto::wire::{self, order, report};

use self::disk::Disk;
use self::faults::Fault;
use self::network::{DOWN, Session};
use self::scenario::{Dice, Flaw, Scenario};
use self::worker::{Call, Meeting, Worker};
use super::{Command, History, Input, Machine, Mark, Plan, Record, Seconds, Snapshot, WorkerId};
use crate::event::Event;

/// Coarser than the real one, so that a simulated second is cheap.
const TICK: Seconds = 0.08;

/// A run that gets no further for this long is stuck.
const PATIENCE: Seconds = 100.0;

#[derive(Debug)]
enum Happening {
    Tick,
    Restart,
    Recorded,
    Strike(Fault),
    Dial(usize),
    Arrives(WorkerId, Input),
    // These happen on the worker of a session, so they wait while it is frozen.
    Ordered(WorkerId, order::Kind),
    Computed(WorkerId, Vec<report::Kind>),
    Heartbeat(WorkerId),
    Closed(WorkerId),
}

struct World {
    scenario: Scenario,
    dice: Dice,
    now: Seconds,
    /// By the bits of its time, which order as the time does, and then by a count.
    agenda: BTreeMap<(u64, u64), Happening>,
    scheduled: u64,
    machine: Option<Machine>,
    /// Counts the coordinator's starts.
    incarnation: u64,
    started: Seconds,
    disk: Disk,
    workers: Vec<Worker>,
    sessions: Vec<Session>,
    meetings: BTreeMap<Call, Meeting>,
    events: Vec<(Seconds, Event)>,
    /// The parts of all-reduces that were summed again.
    checksums: usize,
}

impl World {
    fn new(scenario: Scenario, mut dice: Dice) -> Self {
        let worker = |&step_time: &Seconds| {
            let granule = if scenario.faults > 0 { dice.pick(&[1, 1, 1, 4]) } else { 1 };
            Worker { instance: dice.word(), step_time, granule, ..Worker::default() }
        };
        let workers: Vec<Worker> = scenario.step_times.iter().map(worker).collect();
        let audited = scenario.options.audit == 1.0 && workers.len() > 1;
        let (truth, may_be_misled) =
            (toy::states(&scenario.plan.settings), scenario.flaw == Some(Flaw::Weights) && !audited);
        let mut world = Self {
            scenario,
            dice,
            now: 0.0,
            agenda: BTreeMap::new(),
            scheduled: 0,
            machine: None,
            incarnation: 0,
            started: 0.0,
            disk: Disk { truth, may_be_misled, ..Disk::default() },
            workers,
            sessions: Vec::new(),
            meetings: BTreeMap::new(),
            events: Vec::new(),
            checksums: 0,
        };
        world.at(0.0, Happening::Restart);
        world.at(0.0, Happening::Tick);
        (0..world.workers.len()).for_each(|index| world.at(0.0, Happening::Dial(index)));
        for _ in 0..world.scenario.faults {
            let (time, fault) = (world.dice.between(0.0, world.scenario.calm), world.draw_fault());
            world.at(time, Happening::Strike(fault));
            if let Fault::Slow(index, _) = fault {
                world.at(time + 5.0, Happening::Strike(Fault::Slow(index, 1.0)));
            }
        }
        world
    }

    fn at(&mut self, time: Seconds, happening: Happening) {
        self.scheduled += 1;
        self.agenda.insert((time.to_bits(), self.scheduled), happening);
    }

    fn after(&mut self, delay: Seconds, happening: Happening) {
        self.at(self.now + delay, happening);
    }

    fn machine(&self) -> &Machine {
        self.machine.as_ref().unwrap()
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let (mut furthest, mut reached) = (0, self.now);
        while !done(self) {
            let ((time, _), happening) = self.agenda.pop_first().unwrap();
            self.now = f64::from_bits(time);
            self.happen(happening);
            if self.disk.entries.len() > furthest {
                (furthest, reached) = (self.disk.entries.len(), self.now);
            }
            let state = || self.machine.as_ref().map(|it| (it.phase, &it.progress, &it.members));
            assert!(self.now - reached < PATIENCE, "stuck at step {furthest}: {:?}", state());
        }
    }

    /// Runs to the end, which must be that of the undisturbed run, with every worker told.
    fn finish(&mut self) {
        self.run_until(|world| world.disk.summary.is_some());
        self.run_until(|world| world.workers.iter().all(|worker| worker.finished));
        let (summary, truth) = (self.disk.summary.as_ref().unwrap(), self.disk.truth.last().unwrap());
        assert!(summary.weights_hash == format!("{truth:064x}") || self.disk.was_misled());
        assert_eq!(self.disk.last_metrics, summary.steps);
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Tick => {
                self.after(TICK, Happening::Tick);
                self.handle(Input::Tick);
            }
            Happening::Restart => self.restart(),
            Happening::Recorded => self.handle(Input::Recorded),
            Happening::Strike(fault) => self.strike(fault),
            Happening::Dial(index) => self.dial(index),
            Happening::Arrives(id, input) if self.sessions[id.0 as usize].incarnation == self.incarnation => {
                self.handle(input)
            }
            Happening::Arrives(..) => {}
            Happening::Ordered(id, _)
            | Happening::Computed(id, _)
            | Happening::Heartbeat(id)
            | Happening::Closed(id) => {
                self.worker_of(id).into_iter().zip([happening]).for_each(|(index, it)| self.happen_to(index, it));
            }
        }
    }

    fn happen_to(&mut self, index: usize, happening: Happening) {
        let thaw = self.workers[index].frozen_until;
        match happening {
            _ if thaw > self.now => self.at(thaw, happening),
            Happening::Ordered(_, order) => self.deliver(index, order),
            Happening::Heartbeat(id) => self.beat(id),
            Happening::Computed(id, reports) => {
                reports.into_iter().for_each(|report| self.report(id, report));
                self.workers[index].busy = false;
                self.work_on(index);
            }
            _ => self.hang_up(index, 0.02),
        }
    }

    fn restart(&mut self) {
        let saved = self.disk.recover(&mut self.dice);
        let plan = Plan { resumed: saved.is_some(), ..self.scenario.plan.clone() };
        let first = Snapshot { mark: Mark { step: 0, chain: plan.run.id }, ..Snapshot::default() };
        let history = saved.unwrap_or(History::new(first));
        self.machine = Some(Machine::new(plan, history, self.scenario.options.clone(), self.dice.word()));
        (self.incarnation, self.started) = (self.incarnation + 1, self.now);
    }

    fn handle(&mut self, input: Input) {
        let Some(machine) = &mut self.machine else { return };
        machine.handle(self.now - self.started, input);
        for command in machine.commands() {
            match command {
                Command::Send(id, order) => self.transmit(id, DOWN, Happening::Ordered(id, order)),
                Command::Stream(id, bytes) => {
                    wire::chunks(bytes)
                        .for_each(|it| self.transmit(id, DOWN, Happening::Ordered(id, order::Kind::Chunk(it))));
                }
                Command::Disconnect(id) => self.transmit(id, DOWN, Happening::Closed(id)),
                Command::Tell(event) => self.events.push((self.now, event)),
                Command::Measured(_) => unreachable!("no scenario has a trial"),
                Command::Record(record) => {
                    if matches!(record, Record::Summary(_)) {
                        self.after(0.01, Happening::Recorded);
                    }
                    self.disk.write(record);
                }
                Command::Fail(reason) => {
                    assert!(self.scenario.flaw.is_some(), "a sound fleet failed: {reason}");

                    self.strike(Fault::Crash { silently: false });
                }
            }
        }
    }
}
