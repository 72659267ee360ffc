//! A request's way through the queue to a worker, and back to its client.

use std::time::Duration;

use brood_proto::wire::generate_response::Kind;
use brood_proto::wire::{Assignment, GenerateRequest, GenerateResponse, decode_order};
use prost::Message;

use super::{Command, Delivery, Model, Request, RequestId, Router, Stage, TICK, Taken, WorkerId};
use crate::machine::printable;
use crate::serving::limits::{self, ATTEMPTS, GRACE, QUEUED_BYTES, QUEUED_REQUESTS, UNREAD_TOKENS, WHOLE_TOKENS};
use crate::serving::{Reason, Refusal};

const STOPPING: &str = "the server is stopping";

impl Router {
    /// The client must [`close`](Self::close) the request, whatever becomes of it.
    pub(in crate::serving) fn submit(
        &mut self,
        asked: GenerateRequest,
        delivery: Delivery,
    ) -> Result<RequestId, Refusal> {
        if self.draining {
            return Err(Reason::Unavailable.because(STOPPING));
        }
        let (id, bytes, name) = (RequestId(self.next_id()), asked.encoded_len(), asked.model.clone());
        let Some(model) = self.models.get_mut(&name) else { return Err(self.unknown(&name)) };
        limits::check(&asked).inspect_err(|_| model.usage.refused += 1)?;
        let (stage, unread) = (Stage::Waiting(Duration::ZERO), Vec::new());
        let request = Request { asked, bytes, delivery, stage, attempts: 0, unread, unread_tokens: 0, begun: false };
        self.requests.insert(id, request);
        self.enqueue(id);
        self.dispatch(&name);
        // Only a request that has to wait can find the queue full.
        let full = self.queued.0 > QUEUED_REQUESTS || self.queued.1 > QUEUED_BYTES;
        if full && matches!(self.requests[&id].stage, Stage::Waiting(_)) {
            let limit = format!("{QUEUED_REQUESTS} requests or {} MiB", QUEUED_BYTES >> 20);
            let refusal = Reason::Busy.because(format!("the queue is full, at {limit}; try again shortly"));
            self.end(id, Err(refusal.clone()));
            self.requests.remove(&id);
            return Err(refusal);
        }
        Ok(id)
    }

    pub(in crate::serving) fn unknown(&self, name: &str) -> Refusal {
        let names: Vec<_> = self.served().into_iter().map(|model| model.name).collect();
        let others =
            if names.is_empty() { "none is served".into() } else { format!("there are: {}", names.join(", ")) };
        if !self.starting.is_zero() {
            // Clients try again after this, but not after an unknown name.
            let problem = format!("the server has just started, and has no model \"{}\" yet", printable(name));
            return Reason::Unavailable.because(format!("{problem}; {others}"));
        }
        let refusal = Reason::UnknownModel.because(format!("there is no model \"{}\"; {others}", printable(name)));
        Refusal { parameter: Some("model".into()), ..refusal }
    }

    /// A stream's first responses wait for a token, so that it can move for as long as it has none.
    pub(in crate::serving) fn take(&mut self, id: RequestId) -> Taken {
        let Some(request) = self.requests.get_mut(&id) else { return Taken::Nothing };
        let ready = request.delivery == Delivery::Stream || matches!(request.stage, Stage::Ended(Ok(())));
        match &request.stage {
            _ if ready && request.unread_tokens > 0 => {
                (request.begun, request.unread_tokens) = (true, 0);
                Taken::Responses(std::mem::take(&mut request.unread))
            }
            Stage::Ended(result) => Taken::End(result.clone()),
            _ => Taken::Nothing,
        }
    }

    /// The client is gone. If the request was not over, its slots are free at once.
    pub(in crate::serving) fn close(&mut self, id: RequestId) {
        if self.requests.get(&id).is_some_and(|request| !matches!(request.stage, Stage::Ended(_))) {
            self.model_of(id).usage.cancelled += 1;
            self.withdraw(id, Ok(()));
        }
        self.requests.remove(&id);
    }

    /// Ends every request that is not over, with an error.
    pub(in crate::serving) fn abandon(&mut self) {
        let mut open: Vec<_> =
            self.requests.iter().map(|(&id, it)| (matches!(it.stage, Stage::Running(..)), id)).collect();
        // Those that wait go first, or they would be given the slots of the others.
        open.sort_unstable();
        open.into_iter().for_each(|(_, id)| self.end(id, Err(Reason::Unavailable.because(STOPPING))));
    }

    pub(super) fn end_stranded_requests(&mut self) {
        let mut stranded = Vec::new();
        for (name, model) in &self.models {
            for id in &model.queue {
                let Some(Request { stage: Stage::Waiting(alone), .. }) = self.requests.get_mut(id) else { continue };
                *alone = if model.workers.is_empty() { *alone + TICK } else { Duration::ZERO };
                if *alone >= GRACE {
                    stranded.push((*id, format!("no worker holds the model \"{name}\" now")));
                }
            }
        }
        stranded.into_iter().for_each(|(id, message)| self.end(id, Err(Reason::Unavailable.because(message))));
    }

    fn request(&mut self, id: RequestId) -> &mut Request {
        self.requests.get_mut(&id).expect("a closed request's id is forgotten everywhere")
    }

    fn model_of(&mut self, id: RequestId) -> &mut Model {
        self.models.get_mut(&self.requests[&id].asked.model).expect("a model with a request is not forgotten")
    }

    /// Ids rise, so a request that has moved gets its old place back.
    fn enqueue(&mut self, id: RequestId) {
        self.queued = (self.queued.0 + 1, self.queued.1 + self.requests[&id].bytes);
        let queue = &mut self.model_of(id).queue;
        queue.insert(queue.partition_point(|&other| other < id), id);
    }

    /// Gives a model's oldest requests to workers, while one has a free slot.
    pub(super) fn dispatch(&mut self, name: &str) {
        while let Some(&id) = self.models.get(name).and_then(|model| model.queue.front())
            && let Some(worker) = self.least_loaded(name)
        {
            let choices = self.requests[&id].asked.choices();
            self.move_on(id, Stage::Running(worker, u128::MAX >> (u128::BITS as usize - choices)));
            self.model_of(id).usage.running += 1;
            self.request(id).attempts += 1;
            if let Some(worker) = self.workers.get_mut(&worker) {
                worker.requests.insert(id);
                *worker.loads.entry(name.into()).or_default() += choices;
            }
            let assignment = Assignment { id: id.0, request: Some(self.requests[&id].asked.clone()) };
            self.commands.push(Command::Send(worker, decode_order::Kind::Assignment(assignment)));
        }
    }

    /// Gives back what the request's stage holds, and returns that stage.
    fn move_on(&mut self, id: RequestId, next: Stage) -> Stage {
        let last = std::mem::replace(&mut self.request(id).stage, next);
        match last {
            Stage::Waiting(_) => {
                self.queued = (self.queued.0 - 1, self.queued.1 - self.requests[&id].bytes);
                let queue = &mut self.model_of(id).queue;
                queue.binary_search(&id).ok().and_then(|place| queue.remove(place));
            }
            Stage::Running(worker, unfinished) => {
                self.model_of(id).usage.running -= 1;
                self.unload(worker, id, unfinished.count_ones() as usize);
                self.workers.get_mut(&worker).map(|worker| worker.requests.remove(&id));
            }
            Stage::Ended(_) => {}
        }
        last
    }

    fn unload(&mut self, worker: WorkerId, id: RequestId, choices: usize) {
        let name = &self.requests[&id].asked.model;
        if let Some(load) = self.workers.get_mut(&worker).and_then(|worker| worker.loads.get_mut(name)) {
            *load -= choices;
        }
    }

    /// Takes a request out of its queue or off its worker, and lets the next have its slots.
    fn withdraw(&mut self, id: RequestId, result: Result<(), Refusal>) {
        if let Stage::Running(worker, unfinished) = self.move_on(id, Stage::Ended(result)) {
            if unfinished != 0 && self.workers.contains_key(&worker) {
                self.commands.push(Command::Send(worker, decode_order::Kind::Cancel(id.0)));
            }
            self.let_go_if_drained(worker);
            self.dispatch(&self.requests[&id].asked.model.clone());
        }
    }

    pub(super) fn end(&mut self, id: RequestId, result: Result<(), Refusal>) {
        if matches!(self.requests[&id].stage, Stage::Ended(_)) {
            return;
        }
        let usage = &mut self.model_of(id).usage;
        *match result.as_ref().map_err(|refusal| refusal.reason) {
            Ok(()) => &mut usage.completed,
            Err(Reason::Invalid | Reason::Busy) => &mut usage.refused,
            Err(_) => &mut usage.failed,
        } += 1;
        self.withdraw(id, result);
        self.request(id).asked.prompts = Vec::new();
        self.commands.push(Command::Wake(id));
    }

    /// The request's worker is gone, for a `reason` that its client may read.
    pub(super) fn rescue(&mut self, id: RequestId, reason: &str) {
        let request = self.request(id);
        if request.begun || request.attempts == ATTEMPTS {
            let lost = if request.begun { "the worker".into() } else { format!("each of {ATTEMPTS} workers") };
            return self.end(id, Err(Reason::Unavailable.because(format!("{lost} was lost in mid-answer: {reason}"))));
        }
        (request.unread, request.unread_tokens) = (Vec::new(), 0);
        self.move_on(id, Stage::Waiting(Duration::ZERO));
        self.model_of(id).usage.moved += 1;
        self.enqueue(id);
    }

    /// Keeps a response of a running request for its client.
    pub(super) fn deliver(&mut self, id: RequestId, response: GenerateResponse) -> Result<(), &'static str> {
        let (request, choice) = (self.request(id), 1u128.checked_shl(response.choice).unwrap_or(0));
        let Stage::Running(worker, unfinished) = &mut request.stage else { return Ok(()) };
        let (worker, finishes) = (*worker, matches!(response.kind, Some(Kind::FinishReason(_))));
        let (prompt_tokens, tokens, weight) = match &response.kind {
            _ if *unfinished & choice == 0 => return Err("a response for a choice that is not under way"),
            Some(Kind::Start(start)) => (start.prompt_ids.len(), 0, 0),
            Some(Kind::Token(token)) => (0, 1, 1 + token.likeliest.len()),
            Some(Kind::FinishReason(_)) => (0, 0, 1),
            None => return Err("a response of no known kind"),
        };
        *unfinished &= !if finishes { choice } else { 0 };
        let (complete, streams) = (*unfinished == 0, request.delivery == Delivery::Stream);
        let wakes = streams && request.unread_tokens == 0 && weight > 0;
        request.unread_tokens += weight;
        request.unread.push(response);
        // An answer that is not streamed was held to half of this when it was asked for.
        let most = if streams { UNREAD_TOKENS } else { 2 * WHOLE_TOKENS as usize };
        let overflows = request.unread_tokens.max(request.unread.len()) > most;

        let usage = &mut self.model_of(id).usage;
        (usage.prompt_tokens, usage.tokens) = (usage.prompt_tokens + prompt_tokens as u64, usage.tokens + tokens);
        self.commands.extend(wakes.then_some(Command::Wake(id)));
        if finishes {
            self.unload(worker, id, 1);
            self.dispatch(&self.requests[&id].asked.model.clone());
        }
        if complete {
            self.end(id, Ok(()));
        } else if overflows {
            self.end(id, Err(Reason::SlowClient.because(format!("the reader fell {most} tokens behind the model"))));
        }
        Ok(())
    }
}
