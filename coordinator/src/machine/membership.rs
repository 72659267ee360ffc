//! Workers joining, leaving and being sent away.

use brood_proto::escape;
use brood_proto::wire::{Empty, Hello, MAX_WORKERS, Ready, Run, order};

use super::member::{Estimate, Member, Stage};
use super::round::Job;
use super::steps::Phase;
use super::{Command, Machine, WorkerId};
use crate::event::Event;

impl Machine {
    pub(super) fn admit(&mut self, id: WorkerId, hello: Hello) {
        if let Some(farewell) = self.farewell(&hello) {
            self.send(id, farewell);
            return self.commands.push(Command::Disconnect(id));
        }
        let earlier = self.members.iter().find(|(_, member)| member.instance == hello.instance);
        if let Some((&earlier, _)) = earlier {
            self.remove(earlier, "it has connected again".into());
        }
        let (name, device) = (escape::excerpt(&hello.name), escape::excerpt(&hello.device));
        self.tell(Event::Joined { name: name.clone(), device: device.clone() });
        self.members
            .insert(id, Member { name, device, instance: hello.instance, heard: self.now, ..Member::default() });
        self.send_run(id);
    }

    /// What a worker that may not join is told.
    fn farewell(&self, hello: &Hello) -> Option<order::Kind> {
        if let Some((_, reason)) = self.dismissed.iter().find(|(instance, _)| *instance == hello.instance) {
            return Some(order::Kind::Dismiss(reason.clone()));
        }
        if self.phase == Phase::Finished {
            return Some(order::Kind::Finish(Empty {}));
        }
        let full = self.members.len() >= MAX_WORKERS;
        full.then(|| order::Kind::Dismiss(format!("the fleet is full, at {MAX_WORKERS} workers")))
    }

    pub(super) fn send_run(&mut self, id: WorkerId) {
        let heartbeat_millis = (self.options.worker_timeout.as_millis() / 6).min(1000) as u32;
        self.send(id, order::Kind::Run(Run { heartbeat_millis, ..self.plan.run.clone() }));
    }

    pub(super) fn enlist(&mut self, id: WorkerId, ready: Ready) -> Result<(), &'static str> {
        if ready.run != self.plan.run.id {
            // It answers the trial's Run, and the real one is on its way.
            return Ok(());
        }
        if self.member(id).is_ready() || !self.member(id).is_idle() {
            return Err("it said that it was ready out of turn");
        }
        if !(ready.seconds_per_pair > 0.0 && ready.seconds_per_pair < 1e6 && ready.granule > 0) {
            return Err("its speed is out of range");
        }
        // Only a state that the journal vouches for is kept: the last session may have ended on an unchecked update.
        let known = |step| Some((self.history.mark(step)?.name(ready.run), self.history.digest(step)?));
        let cursor =
            ready.state.filter(|&state| known(state.step) == Some((state, ready.digest))).map(|state| state.step);

        let member = self.member(id);
        (member.stage, member.cursor) = (Stage::Following, cursor);
        (member.pair_time, member.granule) = (Estimate(ready.seconds_per_pair.max(1e-12)), ready.granule);
        let update = self.plan.job_time(Job::Checksum, self.plan.settings.pairs() as usize, &self.members[&id]);
        self.member(id).overhead = Estimate(update + 1e-4);
        self.feed(id);
        self.dirty = true;
        Ok(())
    }

    /// Ends a worker's session. It may come back.
    pub(super) fn remove(&mut self, id: WorkerId, reason: String) {
        let Some(member) = self.members.remove(&id) else { return };
        self.commands.push(Command::Disconnect(id));
        self.retract(id);
        self.tell(Event::Left { name: member.name.clone(), reason });
        self.lose_rank(id, || format!("{} has left", member.name));
    }

    /// Sends a worker away for good.
    pub(super) fn dismiss(&mut self, id: WorkerId, reason: String) {
        let Some(member) = self.members.get(&id) else { return };
        self.dismissed.truncate(MAX_WORKERS - 1);
        self.dismissed.push_front((member.instance, reason.clone()));
        self.send(id, order::Kind::Dismiss(reason.clone()));
        self.remove(id, format!("dropped, because {reason}"));
    }

    /// Takes a worker's shards back, with the answers that it gave for them.
    pub(super) fn retract(&mut self, id: WorkerId) {
        self.progress.rounds_mut().for_each(|round| round.retract(id));
        self.dirty = true;
    }

    pub(super) fn check_members(&mut self) {
        let (now, timeout) = (self.now, self.options.worker_timeout.as_secs_f64());
        let others = self.ready_count() > 1;
        let mut lost = Vec::new();
        for (&id, member) in &mut self.members {
            let estimate = member.queue.front().map_or(0.0, |front| front.estimate);
            if now - member.heard > timeout {
                lost.push((id, format!("silent for {timeout} s")));
            } else if others && member.lateness(now) > 10.0 * timeout + 100.0 * estimate {
                lost.push((id, "its device has stopped answering".to_owned()));
            } else if matches!(member.stage, Stage::TooSlow { until } if now >= until) {
                (member.stage, member.rescued) = (Stage::Stranded, false);
            }
        }
        lost.into_iter().for_each(|(id, reason)| self.remove(id, reason));
        self.watch_group();
        self.dirty = true;
    }

    pub(super) fn ready_count(&self) -> usize {
        self.members.values().filter(|member| member.is_ready()).count()
    }

    /// Says so, once for each count, while fewer than `needed` workers are ready.
    pub(super) fn tell_if_waiting(&mut self, needed: usize) {
        let waiting = Some(self.ready_count()).filter(|&ready| ready < needed);
        if let Some(workers) = waiting.filter(|_| waiting != self.told_waiting) {
            self.tell(Event::Waiting { workers, needed });
        }
        self.told_waiting = waiting;
    }

    /// Tells every worker that the run has ended.
    pub(super) fn release_members(&mut self) {
        self.phase = Phase::Finished;
        self.send_all_away(order::Kind::Finish(Empty {}));
    }

    pub(super) fn fail(&mut self, reason: String) {
        self.phase = Phase::Halted;
        self.send_all_away(order::Kind::Dismiss(format!("the run has stopped: {reason}")));
        self.commands.push(Command::Fail(reason));
    }

    fn send_all_away(&mut self, farewell: order::Kind) {
        self.disband();
        self.progress.clear();
        for id in std::mem::take(&mut self.members).into_keys() {
            self.send(id, farewell.clone());
            self.commands.push(Command::Disconnect(id));
        }
    }
}
