//! Drives the real state machine through seeded faults, in simulated time.

mod disk;
mod faults;
mod group_tests;
mod network;
mod rollouts;
mod scaling;
mod scenario;
mod tests;
mod tuning_tests;
mod worker;

use std::collections::BTreeMap;

use brood_proto::wire::{self, order, report};

use self::disk::Disk;
use self::faults::Fault;
use self::network::{DOWN, Session};
use self::scenario::{Corruption, Rng, Scenario};
use self::worker::{CallId, Collective, SimWorker};
use super::{Command, History, Input, Plan, Record, Seconds, StateMachine, WorkerId};
use crate::event::Event;
use crate::toy;

/// Coarser than the real one, so that a simulated second is cheap.
const TICK: Seconds = 0.08;

#[derive(Debug)]
enum SimEvent {
    Tick,
    Restart,
    Recorded,
    Inject(Fault),
    Dial(usize),
    Arrives(WorkerId, Input),
    // These happen on the worker of a session, so they wait while it is frozen.
    Ordered(WorkerId, order::Kind),
    Computed(WorkerId, Vec<report::Kind>),
    Polled(WorkerId),
    Heartbeat(WorkerId),
    Closed(WorkerId),
}

struct Simulation {
    scenario: Scenario,
    rng: Rng,
    now: Seconds,
    /// A run that gets no further for this long is stuck.
    stall_limit: Seconds,
    /// By the bits of its time, which order as the time does, and then by a count.
    event_queue: BTreeMap<(u64, u64), SimEvent>,
    scheduled: u64,
    machine: Option<StateMachine>,
    /// Counts the coordinator's starts.
    incarnation: u64,
    started: Seconds,
    disk: Disk,
    workers: Vec<SimWorker>,
    sessions: Vec<Session>,
    collectives: BTreeMap<CallId, Collective>,
    events: Vec<(Seconds, Event)>,
    /// The parts of all-reduces that were summed again.
    checksums: usize,
    /// In tokens a second.
    calibrated_speed: Option<f64>,
    cancelled_jobs: usize,
    shortened_jobs: usize,
    /// The coordinator sends one order at a time.
    sending_until: Seconds,
    /// With their sum.
    latest_votes: Option<(wire::Votes, u64)>,
}

impl Simulation {
    fn new(scenario: Scenario, mut rng: Rng) -> Self {
        let worker = |&step_time: &Seconds| {
            let granule = if scenario.faults > 0 { rng.pick(&[1, 1, 1, 4]) } else { 1 };
            SimWorker { instance: rng.next_u64(), step_time, granule, ..SimWorker::default() }
        };
        let workers: Vec<SimWorker> = scenario.step_times.iter().map(worker).collect();
        let audited = scenario.options.audit == 1.0 && workers.len() > 1;
        let follows_journal = scenario.answers_differ || scenario.plan.spec.profile.time_budget.is_some();
        let truth = if follows_journal { vec![toy::FIRST_STATE] } else { toy::states(&scenario.plan.spec.profile) };
        let may_be_misled = scenario.corruption == Some(Corruption::Weights) && !audited;
        let mut simulation = Self {
            scenario,
            rng,
            now: 0.0,
            stall_limit: 100.0,
            event_queue: BTreeMap::new(),
            scheduled: 0,
            machine: None,
            incarnation: 0,
            started: 0.0,
            disk: Disk { truth, follows_journal, may_be_misled, ..Disk::default() },
            workers,
            sessions: Vec::new(),
            collectives: BTreeMap::new(),
            events: Vec::new(),
            checksums: 0,
            calibrated_speed: None,
            cancelled_jobs: 0,
            shortened_jobs: 0,
            sending_until: 0.0,
            latest_votes: None,
        };
        simulation.at(0.0, SimEvent::Restart);
        simulation.at(0.0, SimEvent::Tick);
        (0..simulation.workers.len()).for_each(|index| simulation.at(0.0, SimEvent::Dial(index)));
        for _ in 0..simulation.scenario.faults {
            let time = simulation.rng.between(0.0, simulation.scenario.faults_end);
            let fault = simulation.draw_fault();
            simulation.at(time, SimEvent::Inject(fault));
            if let Fault::Slow(index, _) = fault {
                simulation.at(time + 5.0, SimEvent::Inject(Fault::Slow(index, 1.0)));
            }
        }
        simulation
    }

    fn at(&mut self, time: Seconds, event: SimEvent) {
        self.scheduled += 1;
        self.event_queue.insert((time.to_bits(), self.scheduled), event);
    }

    fn after(&mut self, delay: Seconds, event: SimEvent) {
        self.at(self.now + delay, event);
    }

    fn machine(&self) -> &StateMachine {
        self.machine.as_ref().unwrap()
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        let mut furthest = 0;
        let mut reached = self.now;
        while !done(self) {
            let ((time, _), event) = self.event_queue.pop_first().unwrap();
            self.now = f64::from_bits(time);
            self.process(event);
            if self.disk.entries.len() > furthest {
                furthest = self.disk.entries.len();
                reached = self.now;
            }
            let state = || self.machine.as_ref().map(|it| (it.phase, &it.progress, &it.workers));
            assert!(self.now - reached < self.stall_limit, "stuck at step {furthest}: {:?}", state());
        }
    }

    /// Runs to the end, which must be that of the undisturbed run, with every worker told.
    fn finish(&mut self) {
        self.run_until(|simulation| simulation.disk.summary.is_some());
        self.run_until(|simulation| simulation.workers.iter().all(|worker| worker.finished));
        let summary = self.disk.summary.as_ref().unwrap();
        let truth = self.disk.truth[summary.steps as usize];
        assert!(summary.weights_hash == format!("{truth:064x}") || self.disk.was_misled());
        assert_eq!(self.disk.last_metrics, summary.steps);
    }

    fn process(&mut self, event: SimEvent) {
        match event {
            SimEvent::Tick => {
                self.after(TICK, SimEvent::Tick);
                self.handle(Input::Tick);
            }
            SimEvent::Restart => self.restart(),
            SimEvent::Recorded => self.handle(Input::Recorded),
            SimEvent::Inject(fault) => self.inject(fault),
            SimEvent::Dial(index) => self.dial(index),
            SimEvent::Arrives(id, input) if self.sessions[id.0 as usize].incarnation == self.incarnation => {
                self.handle(input)
            }
            SimEvent::Arrives(..) => {}
            SimEvent::Ordered(id, _)
            | SimEvent::Computed(id, _)
            | SimEvent::Polled(id)
            | SimEvent::Heartbeat(id)
            | SimEvent::Closed(id) => {
                if let Some(index) = self.worker_of(id) {
                    self.process_on_worker(index, event);
                }
            }
        }
    }

    fn process_on_worker(&mut self, index: usize, event: SimEvent) {
        let thaw = self.workers[index].frozen_until;
        match event {
            _ if thaw > self.now => self.at(thaw, event),
            SimEvent::Ordered(_, order) => self.deliver(index, order),
            SimEvent::Heartbeat(id) => self.heartbeat(id),
            SimEvent::Polled(_) => self.poll_rollouts(index),
            SimEvent::Computed(id, reports) => {
                reports.into_iter().for_each(|report| self.report(id, report));
                self.workers[index].busy = false;
                self.work_on(index);
            }
            _ => self.disconnect(index, 0.02),
        }
    }

    fn restart(&mut self) {
        let saved = self.disk.recover(&mut self.rng);
        let plan = Plan { resumed: saved.is_some(), ..self.scenario.plan.clone() };
        let first = plan.spec.first_snapshot();
        let history = saved.unwrap_or(History::new(first));
        self.machine = Some(StateMachine::new(plan, history, self.scenario.options.clone(), self.rng.next_u64()));
        self.incarnation += 1;
        self.started = self.now;
    }

    fn handle(&mut self, input: Input) {
        let Some(machine) = &mut self.machine else { return };
        machine.handle(self.now - self.started, input);
        for command in machine.commands() {
            match command {
                Command::Send(id, order) => self.transmit(id, DOWN, SimEvent::Ordered(id, order)),
                Command::Stream(id, bytes) => {
                    wire::chunks(bytes)
                        .for_each(|it| self.transmit(id, DOWN, SimEvent::Ordered(id, order::Kind::Chunk(it))));
                }
                Command::Disconnect(id) => self.transmit(id, DOWN, SimEvent::Closed(id)),
                Command::Emit(event) => self.events.push((self.now, event)),
                Command::Calibrated(measured) => self.calibrated_speed = Some(measured.tokens_per_second),
                Command::Record(record) => {
                    if matches!(record, Record::Summary(_)) {
                        self.after(0.01, SimEvent::Recorded);
                    }
                    self.disk.write(record, &self.scenario.plan.spec.profile);
                }
                Command::Fail(reason) => {
                    assert!(self.scenario.corruption.is_some(), "a healthy fleet failed: {reason}");
                    self.inject(Fault::Crash { silently: false });
                }
            }
        }
    }
}
