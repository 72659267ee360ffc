//! A request's way through the queue to a worker, and back to its client.

use std::time::Duration;

use brood_proto::escape;
use brood_proto::wire::generate_response::Kind;
use brood_proto::wire::{Assignment, GenerateRequest, GenerateResponse, MAX_ECHOED_TOKENS, decode_order};
use prost::Message;

use super::{
    Choice, Choices, Command, Delivery, Model, Polled, Request, RequestId, Router, STOPPING, Stage, TICK, WorkerId,
};
use crate::error::{ApiError, ErrorKind};
use crate::limits::{
    self, MAX_ATTEMPTS, MAX_QUEUED_BYTES, MAX_QUEUED_REQUESTS, MAX_UNREAD_TOKENS, MAX_UNSTREAMED_TOKENS, WORKER_GRACE,
};

impl Router {
    /// The client must [`close`](Self::close) the request, whatever becomes of it.
    pub(crate) fn submit(&mut self, asked: GenerateRequest, delivery: Delivery) -> Result<RequestId, ApiError> {
        if self.draining {
            return Err(ErrorKind::Unavailable.with_message(STOPPING));
        }
        let id = RequestId(self.next_id());
        let name = asked.model.clone();
        let Some(model) = self.models.get_mut(&name) else { return Err(self.unknown(&name)) };
        limits::check(&asked).inspect_err(|_| model.usage.refused += 1)?;
        let request = Request {
            bytes: asked.encoded_len(),
            asked,
            delivery,
            stage: Stage::Waiting(Duration::ZERO),
            attempts: 0,
            unread: Vec::new(),
            unread_tokens: 0,
            begun: false,
            arrival: self.now,
        };
        self.requests.insert(id, request);
        self.enqueue(id);
        self.dispatch(&name);
        // Only a request that has to wait can find the queue full.
        let full = self.queued_requests > MAX_QUEUED_REQUESTS || self.queued_bytes > MAX_QUEUED_BYTES;
        if full && matches!(self.requests[&id].stage, Stage::Waiting(_)) {
            let limit = format!("{MAX_QUEUED_REQUESTS} requests or {} MiB", MAX_QUEUED_BYTES >> 20);
            let error = ErrorKind::Busy.with_message(format!("the queue is full, at {limit}; try again shortly"));
            self.end(id, Err(error.clone()));
            self.requests.remove(&id);
            return Err(error);
        }
        Ok(id)
    }

    pub(crate) fn unknown(&self, name: &str) -> ApiError {
        let names: Vec<_> = self.served().into_iter().map(|model| model.name).collect();
        let others =
            if names.is_empty() { "none is served".into() } else { format!("there are: {}", names.join(", ")) };
        if !self.starting.is_zero() {
            // Clients try again after this, but not after an unknown name.
            let problem = format!("the server has just started, and has no model \"{}\" yet", escape::excerpt(name));
            return ErrorKind::Unavailable.with_message(format!("{problem}; {others}"));
        }
        let error =
            ErrorKind::UnknownModel.with_message(format!("there is no model \"{}\"; {others}", escape::excerpt(name)));
        ApiError { parameter: Some("model".into()), ..error }
    }

    /// A stream's first responses wait for a token, so that it can move for as long as it has none.
    pub(crate) fn take(&mut self, id: RequestId) -> Polled {
        let Some(request) = self.requests.get_mut(&id) else { return Polled::Nothing };
        let ready = request.delivery == Delivery::Stream || matches!(request.stage, Stage::Ended(Ok(())));
        match &request.stage {
            _ if ready && request.unread_tokens > 0 => {
                request.begun = true;
                request.unread_tokens = 0;
                Polled::Responses(std::mem::take(&mut request.unread))
            }
            Stage::Ended(result) => Polled::End(result.clone()),
            _ => Polled::Nothing,
        }
    }

    /// The client is gone. If the request was not over, its slots are free at once.
    pub(crate) fn close(&mut self, id: RequestId) {
        if self.requests.get(&id).is_some_and(|request| !matches!(request.stage, Stage::Ended(_))) {
            self.model_of(id).usage.cancelled += 1;
            self.withdraw(id, Ok(()));
        }
        self.requests.remove(&id);
        self.lookups.remove(&id);
    }

    /// Ends every request that is not over, with an error.
    pub(crate) fn fail_open_requests(&mut self) {
        let mut open: Vec<_> =
            self.requests.iter().map(|(&id, it)| (matches!(it.stage, Stage::Running(..)), id)).collect();
        // Those that wait go first, or they would be given the slots of the others.
        open.sort_unstable();
        for (_, id) in open {
            self.end(id, Err(ErrorKind::Unavailable.with_message(STOPPING)));
        }
    }

    pub(super) fn fail_requests_without_workers(&mut self) {
        let mut expired = Vec::new();
        for (name, model) in &self.models {
            for id in &model.queue {
                let Some(Request { stage: Stage::Waiting(waited), .. }) = self.requests.get_mut(id) else { continue };
                *waited = if model.workers.is_empty() { *waited + TICK } else { Duration::ZERO };
                if *waited >= WORKER_GRACE {
                    expired.push((*id, format!("no worker holds the model \"{name}\" now")));
                }
            }
        }
        for (id, message) in expired {
            self.end(id, Err(ErrorKind::Unavailable.with_message(message)));
        }
    }

    fn request(&mut self, id: RequestId) -> &mut Request {
        self.requests.get_mut(&id).expect("a closed request's id is forgotten everywhere")
    }

    fn model_of(&mut self, id: RequestId) -> &mut Model {
        self.models.get_mut(&self.requests[&id].asked.model).expect("a model with a request is not forgotten")
    }

    /// Ids rise, so a request that has moved gets its old place back.
    fn enqueue(&mut self, id: RequestId) {
        self.queued_requests += 1;
        self.queued_bytes += self.requests[&id].bytes;
        let queue = &mut self.model_of(id).queue;
        queue.insert(queue.partition_point(|&other| other < id), id);
    }

    /// Gives a model's oldest requests to workers, while one has a free slot.
    pub(super) fn dispatch(&mut self, name: &str) {
        while let Some(&id) = self.models.get(name).and_then(|model| model.queue.front())
            && let Some(worker) = self.least_loaded(name)
        {
            let choices = self.requests[&id].asked.choices();
            let states = vec![Choice::Starting; choices];
            self.set_stage(id, Stage::Running(worker, Choices { states, unfinished: choices }));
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
    fn set_stage(&mut self, id: RequestId, next: Stage) -> Stage {
        let last = std::mem::replace(&mut self.request(id).stage, next);
        match last {
            Stage::Waiting(_) => {
                self.queued_requests -= 1;
                self.queued_bytes -= self.requests[&id].bytes;
                let queue = &mut self.model_of(id).queue;
                if let Ok(index) = queue.binary_search(&id) {
                    queue.remove(index);
                }
            }
            Stage::Running(worker, Choices { unfinished, .. }) => {
                self.model_of(id).usage.running -= 1;
                self.unload(worker, id, unfinished);
                if let Some(worker) = self.workers.get_mut(&worker) {
                    worker.requests.remove(&id);
                }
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
    fn withdraw(&mut self, id: RequestId, result: Result<(), ApiError>) {
        if let Stage::Running(worker, Choices { unfinished, .. }) = self.set_stage(id, Stage::Ended(result)) {
            if unfinished != 0 && self.workers.contains_key(&worker) {
                self.commands.push(Command::Send(worker, decode_order::Kind::Cancel(id.0)));
            }
            self.release_if_drained(worker);
            self.dispatch(&self.requests[&id].asked.model.clone());
        }
    }

    pub(super) fn end(&mut self, id: RequestId, result: Result<(), ApiError>) {
        if matches!(self.requests[&id].stage, Stage::Ended(_)) {
            return;
        }
        let usage = &mut self.model_of(id).usage;
        match result.as_ref().map_err(|error| error.kind) {
            Ok(()) => usage.completed += 1,
            Err(ErrorKind::Invalid | ErrorKind::PromptTooLong | ErrorKind::Busy) => usage.refused += 1,
            Err(_) => usage.failed += 1,
        }
        self.withdraw(id, result);
        self.request(id).asked.prompts = Vec::new();
        self.commands.push(Command::Wake(id));
    }

    /// The request's worker is gone, for a `reason` that its client may read.
    pub(super) fn retry_elsewhere(&mut self, id: RequestId, reason: &str) {
        let request = self.request(id);
        if request.begun || request.attempts == MAX_ATTEMPTS {
            let lost = if request.begun { "the worker".into() } else { format!("each of {MAX_ATTEMPTS} workers") };
            return self
                .end(id, Err(ErrorKind::Unavailable.with_message(format!("{lost} was lost in mid-answer: {reason}"))));
        }
        request.unread = Vec::new();
        request.unread_tokens = 0;
        self.set_stage(id, Stage::Waiting(Duration::ZERO));
        self.model_of(id).usage.moved += 1;
        self.enqueue(id);
    }

    /// Keeps a response of a running request for its client.
    pub(super) fn deliver(&mut self, id: RequestId, response: GenerateResponse) -> Result<(), &'static str> {
        let now = self.now;
        let request = self.request(id);
        let Stage::Running(worker, choices) = &mut request.stage else { return Ok(()) };
        let worker = *worker;
        let choice = choices.states.get_mut(response.choice as usize).filter(|choice| **choice != Choice::Finished);
        let choice = choice.ok_or("a response for a choice that is not under way")?;
        let earlier = *choice;
        let (prompt_tokens, tokens, weight) = match response.kind.as_ref().ok_or("a response of no known kind")? {
            Kind::Start(start) => (start.prompt_ids.len(), 0, 0),
            Kind::PromptToken(token) => (0, 0, 1 + token.likeliest.len()),
            Kind::Token(token) => {
                *choice = Choice::Decoding(now);
                (0, 1, 1 + token.likeliest.len())
            }
            Kind::FinishReason(_) => {
                *choice = Choice::Finished;
                choices.unfinished -= 1;
                (0, 0, 1)
            }
        };
        let finishes = *choice == Choice::Finished;
        let complete = choices.unfinished == 0;
        let arrival = request.arrival;
        let streams = request.delivery == Delivery::Stream;
        let wakes = streams && request.unread_tokens == 0 && weight > 0;
        request.unread_tokens += weight;
        request.unread.push(response);
        // An answer that is not streamed was held to half of this when it was asked for.
        let limit = if streams { MAX_UNREAD_TOKENS } else { 2 * MAX_UNSTREAMED_TOKENS as usize };
        let limit = limit + if request.asked.echo { MAX_ECHOED_TOKENS } else { 0 };
        let overflows = request.unread_tokens.max(request.unread.len()) > limit;

        let usage = &mut self.model_of(id).usage;
        usage.prompt_tokens += prompt_tokens as u64;
        usage.tokens += tokens;
        match earlier {
            Choice::Starting if tokens > 0 => usage.time_to_first_token.observe(now - arrival),
            Choice::Decoding(latest) if tokens > 0 => usage.time_between_tokens.observe(now - latest),
            _ => {}
        }
        if wakes {
            self.commands.push(Command::Wake(id));
        }
        if finishes {
            self.unload(worker, id, 1);
            self.dispatch(&self.requests[&id].asked.model.clone());
        }
        if complete {
            self.end(id, Ok(()));
        } else if overflows {
            self.end(
                id,
                Err(ErrorKind::SlowClient.with_message(format!("the reader fell {limit} tokens behind the model"))),
            );
        }
        Ok(())
    }
}
