//! Questions for a model's tokenizer. They take no slot, so they go to a worker at once and never wait in a queue.

use brood_proto::wire::{Lookup, decode_order, lookup, lookup_result};
use prost::Message;

use super::{Command, RequestId, Router, STOPPING, WorkerId};
use crate::error::{ApiError, ErrorKind};
use crate::limits::{MAX_ATTEMPTS, MAX_QUEUED_BYTES, MAX_QUEUED_REQUESTS};

pub(super) struct OpenLookup {
    asked: Lookup,
    bytes: usize,
    worker: Option<WorkerId>,
    attempts: u32,
    result: Option<Result<lookup_result::Kind, ApiError>>,
}

impl Router {
    /// An empty `model` stands for the only one that is served. The client must [`close`](Self::close) the lookup.
    pub(crate) fn look_up(&mut self, model: String, kind: lookup::Kind) -> Result<RequestId, ApiError> {
        if self.draining {
            return Err(ErrorKind::Unavailable.with_message(STOPPING));
        }
        let model = if model.is_empty() { self.only_model()? } else { model };
        if !self.models.contains_key(&model) {
            return Err(self.unknown(&model));
        }
        let id = RequestId(self.next_id());
        let asked = Lookup { id: id.0, model, kind: Some(kind) };
        let bytes = asked.encoded_len();
        let open_bytes: usize = self.lookups.values().map(|lookup| lookup.bytes).sum();
        if self.lookups.len() >= MAX_QUEUED_REQUESTS || open_bytes + bytes > MAX_QUEUED_BYTES {
            return Err(ErrorKind::Busy.with_message("too much is being tokenized at once; try again shortly"));
        }
        self.lookups.insert(id, OpenLookup { asked, bytes, worker: None, attempts: 0, result: None });
        self.send_lookup(id);
        Ok(id)
    }

    fn only_model(&self) -> Result<String, ApiError> {
        match &self.served()[..] {
            [only] => Ok(only.name.clone()),
            [] => Err(ErrorKind::Unavailable.with_message("no model is served now")),
            _ => Err(ApiError::invalid_parameter("model", "is missing, and several are served")),
        }
    }

    /// The model's workers take turns.
    fn send_lookup(&mut self, id: RequestId) {
        let Some(lookup) = self.lookups.get_mut(&id) else { return };
        let workers = self.models.get(&lookup.asked.model).map(|model| &model.workers);
        lookup.worker = workers.and_then(|all| all.iter().nth(id.0 as usize % all.len().max(1))).copied();
        lookup.attempts += 1;
        match lookup.worker.filter(|_| lookup.attempts <= MAX_ATTEMPTS) {
            Some(worker) => self.commands.push(Command::Send(worker, decode_order::Kind::Lookup(lookup.asked.clone()))),
            None => {
                let problem = format!("no worker holds the model \"{}\" now", lookup.asked.model);
                self.end_lookup(id, Err(ErrorKind::Unavailable.with_message(problem)));
            }
        }
    }

    pub(super) fn holds_lookup(&self, worker: WorkerId, id: RequestId) -> bool {
        self.lookups.get(&id).is_some_and(|lookup| lookup.worker == Some(worker))
    }

    pub(super) fn end_lookup(&mut self, id: RequestId, result: Result<lookup_result::Kind, ApiError>) {
        if let Some(lookup) = self.lookups.get_mut(&id) {
            lookup.worker = None;
            lookup.result = Some(result);
            self.commands.push(Command::Wake(id));
        }
    }

    /// Gives the lookups of a worker that is gone to others.
    pub(super) fn move_lookups(&mut self, worker: WorkerId) {
        let held: Vec<_> = self.lookups.keys().copied().filter(|&id| self.holds_lookup(worker, id)).collect();
        for id in held {
            self.send_lookup(id);
        }
    }

    /// Its result, once it has one.
    pub(crate) fn take_lookup(&mut self, id: RequestId) -> Option<Result<lookup_result::Kind, ApiError>> {
        self.lookups.get_mut(&id)?.result.take()
    }
}
