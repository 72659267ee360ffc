//! Sessions between simulated workers and the coordinator.
//!
//! A stream keeps its own order, as TCP does, so a lost packet is a long delay and a lost link is silence. Messages on
//! different streams overtake each other freely.

use brood_proto::wire::{Empty, Hello, MAX_QUEUED_ORDERS, PROTOCOL, order, report};

use super::worker::SimWorker;
use super::{SimEvent, Simulation};
use crate::machine::{Input, Seconds, WorkerId};

pub(super) const UP: usize = 0;
pub(super) const DOWN: usize = 1;

const HEARTBEAT: Seconds = 0.3;

pub(super) struct Session {
    pub worker: usize,
    pub incarnation: u64,
    /// For each direction: whether all is lost, and when the last message arrives.
    pub cut: [bool; 2],
    arrives: [Seconds; 2],
}

impl Simulation {
    pub(super) fn transmit(&mut self, id: WorkerId, direction: usize, message: SimEvent) {
        let resent = self.now < self.scenario.faults_end && self.scenario.faults > 0 && self.rng.chance(0.005);
        let mut delay = self.rng.between(0.0001, if resent { 0.4 } else { 0.0005 });
        if let SimEvent::Ordered(_, order::Kind::Work(_)) = message {
            self.sending_until = self.sending_until.max(self.now) + self.scenario.order_time;
            delay += self.sending_until - self.now;
        }
        let session = &mut self.sessions[id.0 as usize];
        session.arrives[direction] = session.arrives[direction].max(self.now + delay);
        if !session.cut[direction] {
            let time = session.arrives[direction];
            self.at(time, message);
        }
    }

    pub(super) fn report(&mut self, id: WorkerId, report: report::Kind) {
        self.transmit(id, UP, SimEvent::Arrives(id, Input::Report(id, report)));
    }

    /// The worker of a session, unless it has left that session.
    pub(super) fn worker_of(&self, id: WorkerId) -> Option<usize> {
        Some(self.sessions[id.0 as usize].worker).filter(|&index| self.workers[index].session == Some(id))
    }

    pub(super) fn dial(&mut self, index: usize) {
        let id = WorkerId(self.sessions.len() as u64);
        let worker = &mut self.workers[index];
        if worker.session.is_some() || worker.finished {
            return;
        }
        if self.machine.is_none() || worker.frozen_until > self.now {
            return self.after(0.2, SimEvent::Dial(index));
        }
        worker.session = Some(id);
        let hello =
            Hello { protocol: PROTOCOL, name: format!("w{index}"), device: "toy".into(), instance: worker.instance };
        self.sessions.push(Session {
            worker: index,
            incarnation: self.incarnation,
            cut: [false; 2],
            arrives: [0.0; 2],
        });
        self.transmit(id, UP, SimEvent::Arrives(id, Input::Joined(id, hello)));
        self.after(HEARTBEAT, SimEvent::Heartbeat(id));
    }

    pub(super) fn heartbeat(&mut self, id: WorkerId) {
        self.report(id, report::Kind::Heartbeat(Empty {}));
        self.after(HEARTBEAT, SimEvent::Heartbeat(id));
    }

    /// Ends a worker's session. It keeps its state, and dials again after `pause`.
    pub(super) fn disconnect(&mut self, index: usize, pause: Seconds) {
        let SimWorker {
            instance, session, step_time, granule, frozen_until, misbehaved, finished, name, state, ..
        } = std::mem::take(&mut self.workers[index]);
        self.workers[index] = SimWorker {
            instance,
            step_time,
            granule,
            frozen_until,
            misbehaved,
            finished,
            name,
            state,
            ..SimWorker::default()
        };
        if let Some(id) = session {
            self.transmit(id, UP, SimEvent::Arrives(id, Input::Left(id, "its connection closed".into())));
        }
        self.after(pause, SimEvent::Dial(index));
    }

    /// Ends a worker's process, and starts a new one after `pause`.
    pub(super) fn replace(&mut self, index: usize, pause: Seconds) {
        self.disconnect(index, pause);
        let worker = &mut self.workers[index];
        worker.instance = self.rng.next_u64();
        worker.name = None;
        worker.misbehaved = false;
    }

    pub(super) fn deliver(&mut self, index: usize, order: order::Kind) {
        let worker = &mut self.workers[index];
        match order {
            order::Kind::AbortGroup(group) => worker.aborted_group = worker.aborted_group.max(group),
            order::Kind::Cancel(work) => _ = worker.cancelled.insert(work),
            order::Kind::Shorten(shorten) => worker.shorten = Some(shorten),
            order::Kind::Finish(_) => worker.finished = true,
            order::Kind::Dismiss(reason) => {
                let fair = worker.misbehaved || reason.starts_with("the run has stopped") || self.disk.may_be_misled;
                assert!(fair && !reason.contains("malformed"), "w{index} was dismissed because {reason}");
                return self.replace(index, 0.3);
            }
            order => worker.inbox.push_back(order),
        }
        assert!(worker.inbox.len() < MAX_QUEUED_ORDERS);
        self.work_on(index);
    }
}
