//! Workers joining, leaving and being sent away.

use brood_proto::wire::{Empty, Hello, MAX_WORKERS, Ready, Run, StateId, order};
use brood_proto::{Error, escape};

use super::phases::Phase;
use super::round::RoundKind;
use super::worker::{Estimate, Stage, Worker};
use super::{Command, StateMachine, WorkerId};
use crate::event::Event;

const MAX_REASON_BYTES: usize = 32 << 10;

impl StateMachine {
    pub(super) fn on_join(&mut self, id: WorkerId, hello: Hello) {
        if let Some(last_order) = self.refusal(&hello) {
            self.send(id, last_order);
            return self.commands.push(Command::Disconnect(id));
        }
        let earlier = self.workers.iter().find(|(_, worker)| worker.instance == hello.instance);
        if let Some((&earlier, _)) = earlier {
            self.remove(earlier, "it has connected again".into());
        }
        let name = escape::excerpt(&hello.name);
        let device = escape::excerpt(&hello.device);
        self.emit(Event::Joined { name: name.clone(), device: device.clone() });
        self.workers
            .insert(id, Worker { name, device, instance: hello.instance, last_heard: self.now, ..Worker::default() });
        self.send_run(id);
    }

    /// What a worker that may not join is told.
    fn refusal(&self, hello: &Hello) -> Option<order::Kind> {
        if let Some((_, reason)) = self.dismissed.iter().find(|(instance, _)| *instance == hello.instance) {
            return Some(order::Kind::Dismiss(reason.clone()));
        }
        if self.phase == Phase::Finished {
            return Some(order::Kind::Finish(Empty {}));
        }
        let full = self.workers.len() >= MAX_WORKERS;
        full.then(|| order::Kind::Dismiss(format!("the fleet is full, at {MAX_WORKERS} workers")))
    }

    pub(super) fn send_run(&mut self, id: WorkerId) {
        let heartbeat_millis = (self.options.worker_timeout.as_millis() / 6).min(1000) as u32;
        self.send(id, order::Kind::Run(Run { heartbeat_millis, ..self.plan.run.clone() }));
    }

    pub(super) fn on_ready(&mut self, id: WorkerId, ready: Ready) -> Result<(), &'static str> {
        if ready.run != self.plan.run.id {
            // It answers the calibration's Run, and the real one is on its way.
            return Ok(());
        }
        if self.worker(id).is_ready() || !self.worker(id).is_idle() {
            return Err("it said that it was ready out of turn");
        }
        let has_speed = ready.seconds_per_pair > 0.0 && ready.seconds_per_pair < 1e6;
        if !(has_speed && ready.granule > 0 && (0.0..1e6).contains(&ready.overhead_pairs)) {
            return Err("its speed is out of range");
        }
        // Only a state that the journal vouches for is kept: the last session may have ended on an unchecked update.
        let is_journaled = |state: &StateId| {
            self.history.position(state.step).is_some_and(|position| position.state_id(ready.run) == *state)
                && self.history.digest(state.step) == Some(ready.digest)
        };
        let cursor = ready.state.filter(is_journaled).map(|state| state.step);

        let worker = self.worker(id);
        worker.stage = Stage::Following;
        worker.cursor = cursor;
        worker.pair_time = Estimate(ready.seconds_per_pair.max(1e-12));
        worker.granule = ready.granule;
        worker.overhead_pairs = ready.overhead_pairs;
        worker.facts = ready.facts;
        let update = self.plan.job_time(RoundKind::Checksum, self.profile().pairs as usize, &self.workers[&id]);
        self.worker(id).overhead = Estimate(update + 1e-4);
        self.replicate(id);
        self.dirty = true;
        Ok(())
    }

    /// Ends a worker's session. It may come back.
    pub(super) fn remove(&mut self, id: WorkerId, reason: String) {
        let Some(worker) = self.workers.remove(&id) else { return };
        self.commands.push(Command::Disconnect(id));
        self.revoke(id);
        self.emit(Event::Left { name: worker.name.clone(), reason });
        self.lose_rank(id, || format!("{} has left", worker.name));
    }

    /// Sends a worker away for good.
    pub(super) fn dismiss(&mut self, id: WorkerId, reason: String) {
        let Some(worker) = self.workers.get(&id) else { return };
        self.dismissed.truncate(MAX_WORKERS - 1);
        self.dismissed.push_front((worker.instance, reason.clone()));
        self.send(id, order::Kind::Dismiss(reason.clone()));
        self.remove(id, format!("dropped, because {reason}"));
    }

    /// Takes a worker's shards back, with the answers that it gave for them.
    pub(super) fn revoke(&mut self, id: WorkerId) {
        self.progress.rounds_mut().for_each(|round| round.revoke(id));
        self.dirty = true;
    }

    pub(super) fn check_timeouts(&mut self) {
        let now = self.now;
        let timeout = self.options.worker_timeout.as_secs_f64();
        let has_others = self.ready_count() > 1;
        let mut lost = Vec::new();
        for (&id, worker) in &mut self.workers {
            let estimate = worker.queue.front().map_or(0.0, |front| front.estimate);
            if now - worker.last_heard > timeout {
                lost.push((id, format!("silent for {timeout} s")));
            } else if has_others
                && worker.lateness(now).min(now - worker.last_progress) > 10.0 * timeout + 100.0 * estimate
            {
                lost.push((id, "its device has stopped answering".to_owned()));
            } else if matches!(worker.stage, Stage::TooSlow { until } if now >= until) {
                worker.stage = Stage::AwaitingSnapshot;
                worker.had_pause = false;
            }
        }
        for (id, reason) in lost {
            self.remove(id, reason);
        }
        self.watch_group();
        self.dirty = true;
    }

    pub(super) fn ready_count(&self) -> usize {
        self.workers.values().filter(|worker| worker.is_ready()).count()
    }

    /// Says so, once for each count, while fewer than `needed` workers are ready.
    pub(super) fn report_if_waiting(&mut self, needed: usize) {
        let waiting = Some(self.ready_count()).filter(|&ready| ready < needed);
        if let Some(workers) = waiting.filter(|_| waiting != self.reported_waiting) {
            self.emit(Event::Waiting { workers, needed });
        }
        self.reported_waiting = waiting;
    }

    /// Tells every worker that the run has ended.
    pub(super) fn release_workers(&mut self) {
        self.phase = Phase::Finished;
        self.disconnect_all(order::Kind::Finish(Empty {}));
    }

    pub(super) fn fail(&mut self, reason: String) {
        self.phase = Phase::Halted;
        self.disconnect_all(order::Kind::Dismiss(format!("the run has stopped: {reason}")));
        self.commands.push(Command::Fail(Error::Failure(reason)));
    }

    /// Stops the run because of input that no worker could use. The reason may have a traceback.
    pub(super) fn on_bad_input(&mut self, id: WorkerId, reason: &str) {
        if self.plan.finished.is_some() {
            return self.remove(id, escape::excerpt(reason));
        }
        let reason = escape::lines(&reason[..reason.floor_char_boundary(MAX_REASON_BYTES)]);
        self.phase = Phase::Halted;
        self.disconnect_all(order::Kind::Abort(reason.clone()));
        self.commands.push(Command::Fail(Error::Usage(reason)));
    }

    fn disconnect_all(&mut self, last_order: order::Kind) {
        self.abort_group();
        self.progress.clear();
        for id in std::mem::take(&mut self.workers).into_keys() {
            self.send(id, last_order.clone());
            self.commands.push(Command::Disconnect(id));
        }
    }
}
