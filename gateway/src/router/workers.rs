//! Decode workers joining, reporting, draining and being lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use brood_proto::wire::{
    Empty, LIVE, MAX_CHOICES, MAX_MODELS, MAX_WORKERS, Offer, ProgressEntry, ServedModel, check_model_name,
    decode_order, decode_report, progress_entry,
};
use brood_proto::{Status, WorkerStatus, escape};

use super::{Command, RequestId, Router, TICK, Worker, WorkerId};
use crate::error::{ApiError, ErrorKind};
use crate::event::WorkerEvent;

impl Worker {
    fn load(&self) -> usize {
        self.loads.values().sum()
    }
}

impl Router {
    /// Adds a worker and its models. An error is the reason that the worker is given.
    pub(crate) fn admit(&mut self, offer: Offer) -> Result<WorkerId, String> {
        let Offer { hello, models, slots, serves_run } = offer;
        let hello = hello.unwrap_or_default();
        models.iter().try_for_each(|model| check_model_name(&model.name))?;
        if let Some((&earlier, _)) = self.workers.iter().find(|(_, worker)| worker.instance == hello.instance) {
            self.remove_worker(earlier, "it has connected again");
        }
        models.iter().try_for_each(|model| self.check_same(model))?;
        let new = |router: &Self| models.iter().filter(|model| !router.models.contains_key(&model.name)).count();
        if self.models.len() + new(self) > MAX_MODELS {
            self.models
                .retain(|_, model| !model.workers.is_empty() || !model.queue.is_empty() || model.usage.running > 0);
        }
        if slots == 0 || self.workers.len() >= MAX_WORKERS || self.models.len() + new(self) > MAX_MODELS {
            return Err(format!(
                "a fleet has up to {MAX_MODELS} models, and {MAX_WORKERS} workers with a slot or more"
            ));
        }
        let id = WorkerId(self.next_id());
        let name = escape::excerpt(&hello.name);
        let device = escape::excerpt(&hello.device);
        let names: Vec<_> = models.iter().map(|model| model.name.clone()).collect();
        if !serves_run {
            let joined = WorkerEvent::Joined { name: name.clone(), device: device.clone() };
            self.commands.push(Command::Emit(format!("{name} serves {} on {device}", names.join(", ")), joined));
        }
        for offered in models {
            let model = self.models.entry(offered.name.clone()).or_default();
            model.offered = offered;
            model.workers.insert(id);
        }
        let worker = Worker {
            name,
            device,
            instance: hello.instance,
            serves_run,
            slots: slots as usize,
            loads: names.iter().map(|name| (name.clone(), 0)).collect(),
            requests: BTreeSet::new(),
            kv_pools: BTreeMap::new(),
            silence: Duration::ZERO,
            leaving: false,
        };
        self.workers.insert(id, worker);
        let heartbeat_millis = (self.worker_timeout.as_millis() / 6).min(1000) as u32;
        self.commands.push(Command::Send(id, decode_order::Kind::HeartbeatMillis(heartbeat_millis)));
        names.iter().for_each(|name| self.dispatch(name));
        Ok(id)
    }

    /// Any of a name's workers may get any of its requests, so all must hold the same model.
    fn check_same(&self, offered: &ServedModel) -> Result<(), String> {
        let Some(served) = self.models.get(&offered.name).filter(|model| !model.workers.is_empty()) else {
            return Ok(());
        };
        let difference = if offered.vocabulary != served.offered.vocabulary {
            format!("a vocabulary of {} tokens, not {}", offered.vocabulary, served.offered.vocabulary)
        } else if offered.chat != served.offered.chat {
            format!("{} chat template", if offered.chat { "a" } else { "no" })
        } else {
            return Ok(());
        };
        Err(format!(
            "other workers serve a different model as \"{}\": this one has {difference}; \
             choose another name with --model NAME=MODEL, or stop those workers first",
            offered.name
        ))
    }

    /// Of the workers with a free slot for the model, the one whose slots are least full, counting all its models.
    pub(super) fn least_loaded(&self, name: &str) -> Option<WorkerId> {
        let holders = self.models.get(name)?.workers.iter().map(|&id| (id, &self.workers[&id]));
        let free = holders.filter(|(_, worker)| worker.loads[name] < worker.slots);
        let fuller = |one: &Worker, other: &Worker| (one.load() * other.slots).cmp(&(other.load() * one.slots));
        free.min_by(|(_, one), (_, other)| self.is_quiet(one).cmp(&self.is_quiet(other)).then(fuller(one, other)))
            .map(|(id, _)| id)
    }

    /// Whether it has missed several heartbeats.
    fn is_quiet(&self, worker: &Worker) -> bool {
        worker.silence > TICK + self.worker_timeout / 2
    }

    pub(crate) fn on_report(&mut self, id: WorkerId, report: Option<decode_report::Kind>) {
        let Some(worker) = self.workers.get_mut(&id) else { return };
        worker.silence = Duration::ZERO;
        let checked = match report {
            Some(decode_report::Kind::Progress(progress)) => {
                progress.entries.into_iter().try_for_each(|entry| self.on_progress(id, entry))
            }
            Some(decode_report::Kind::Leaving(_)) => {
                worker.leaving = true;
                self.hand_over_queue(id);
                self.unlist(id);
                return self.release_if_drained(id);
            }
            Some(decode_report::Kind::KvPool(pool)) if worker.loads.contains_key(&pool.model) => {
                worker.kv_pools.insert(pool.model.clone(), pool);
                Ok(())
            }
            Some(decode_report::Kind::Offer(_) | decode_report::Kind::KvPool(_)) | None => {
                Err("a report that is not due")
            }
        };
        if let Err(fault) = checked {
            self.remove_worker(id, &format!("it sent a malformed message: {fault}"));
        }
    }

    fn on_progress(&mut self, worker: WorkerId, ProgressEntry { id, kind }: ProgressEntry) -> Result<(), &'static str> {
        let id = RequestId(id);
        let is_lookup = self.holds_lookup(worker, id);
        // A cancelled request's last tokens may still be on their way.
        if !is_lookup && !self.workers.get(&worker).is_some_and(|worker| worker.requests.contains(&id)) {
            return Ok(());
        }
        let error = match kind.ok_or("an entry of no known kind")? {
            progress_entry::Kind::Response(response) if !is_lookup => return self.deliver(id, response),
            progress_entry::Kind::LookedUp(result) if is_lookup => {
                self.end_lookup(id, Ok(result.kind.ok_or("a result of no known kind")?));
                return Ok(());
            }
            progress_entry::Kind::Response(_) | progress_entry::Kind::LookedUp(_) => {
                return Err("an entry for another kind of request");
            }
            progress_entry::Kind::TooLong(problem) => ErrorKind::PromptTooLong.with_message(problem),
            progress_entry::Kind::BadSchema(problem) => {
                ApiError { parameter: Some("response_format".into()), ..ErrorKind::Invalid.with_message(problem) }
            }
            progress_entry::Kind::Refused(problem) => ErrorKind::Invalid.with_message(problem),
            progress_entry::Kind::Failed(cause) => {
                ErrorKind::DeviceFailed.with_message(format!("decoding failed: {cause}"))
            }
        };
        if is_lookup {
            self.end_lookup(id, Err(error));
        } else {
            self.end(id, Err(error));
        }
        Ok(())
    }

    /// No worker may follow the last one that serves a run, so that one also finishes the requests that wait.
    fn hand_over_queue(&mut self, id: WorkerId) {
        let is_last = self.models.get(LIVE).is_some_and(|model| model.workers.iter().eq([&id]));
        if let Some(worker) = self.workers.get_mut(&id).filter(|worker| worker.serves_run && is_last) {
            worker.slots += self.queued_requests * MAX_CHOICES + worker.load();
            self.dispatch(LIVE);
        }
    }

    /// Gives a worker no more requests.
    fn unlist(&mut self, id: WorkerId) {
        for name in self.workers[&id].loads.keys() {
            if let Some(model) = self.models.get_mut(name) {
                model.workers.remove(&id);
            }
        }
    }

    pub(super) fn release_if_drained(&mut self, id: WorkerId) {
        if self.workers.get(&id).is_some_and(|worker| worker.leaving && worker.requests.is_empty()) {
            self.remove_worker(id, "it was stopped, and has finished its requests");
        }
    }

    /// Ends a worker's session. It may come back.
    pub(crate) fn remove_worker(&mut self, id: WorkerId, reason: &str) {
        if self.workers.contains_key(&id) {
            self.unlist(id);
        }
        let Some(worker) = self.workers.remove(&id) else { return };
        self.commands.push(Command::Disconnect(id));
        if !worker.serves_run {
            let left = WorkerEvent::Left { name: worker.name.clone(), reason: reason.into() };
            self.commands.push(Command::Emit(format!("{} left: {reason}", worker.name), left));
        }
        worker.requests.into_iter().for_each(|request| self.retry_elsewhere(request, reason));
        worker.loads.keys().for_each(|name| self.dispatch(name));
        self.move_lookups(id);
    }

    pub(super) fn drop_silent_workers(&mut self) {
        self.workers.values_mut().for_each(|worker| worker.silence += TICK);
        // The first tick may come right after a report.
        let silent = self.workers.iter().filter(|(_, worker)| worker.silence > self.worker_timeout + TICK);
        for id in silent.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.remove_worker(id, &format!("silent for {} s", self.worker_timeout.as_secs_f64()));
        }
    }

    /// Ends every session. If the fleet is `finished`, its workers are told not to come back.
    pub(crate) fn dismiss_workers(&mut self, finished: bool) {
        self.fail_open_requests();
        self.models.values_mut().for_each(|model| model.workers.clear());
        for id in std::mem::take(&mut self.workers).into_keys() {
            if finished {
                self.commands.push(Command::Send(id, decode_order::Kind::Finish(Empty {})));
            }
            self.commands.push(Command::Disconnect(id));
            self.move_lookups(id);
        }
    }

    /// Adds the served models and the decode workers to a run's status.
    pub(crate) fn describe(&self, status: &mut Status) {
        status.models = self.served().into_iter().map(|model| model.name).collect();
        for worker in self.workers.values() {
            let models = worker.loads.keys().cloned().collect();
            let sequences = worker.load() as u32;
            if !worker.serves_run {
                let health = match worker {
                    Worker { leaving: true, .. } => "draining",
                    _ if self.is_quiet(worker) => "silent",
                    _ => "healthy",
                };
                let name = worker.name.clone();
                let device = worker.device.clone();
                let health = health.into();
                status.workers.push(WorkerStatus { name, device, health, models, sequences, ..Default::default() });
            } else if let Some(trainer) = status.workers.iter_mut().find(|trainer| trainer.name == worker.name) {
                trainer.models = models;
                trainer.sequences = sequences;
            }
        }
    }
}
