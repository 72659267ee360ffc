//! The device's thread: a batch for each set of weights, stepped in turn.

use std::collections::{BTreeMap, VecDeque, btree_map::Entry};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use brood_models::engine::Decoder;
use brood_models::internal::{Batcher, Event, Ticket, Vocabulary, into_parts, is_on_gpu};
use brood_models::{FinishReason, Model, Sampling};
use brood_proto::Error;
use brood_proto::wire::{self, Candidate, GenerateResponse, ProgressEntry, generate_response, progress_entry};

use super::RUN_SLOTS;
use super::exchange::Exchange;
use super::intake::Job;
use super::shelf::Edition;

/// Every stream of the worker, and every cancellation, waits for a step. On a CPU this many tokens already use the
/// weights well.
const CPU_PROMPT_TOKENS: usize = 64;

#[derive(Default)]
pub(super) struct Device {
    /// By the number of their edition.
    batches: BTreeMap<u64, Batch>,
    made: Vec<ProgressEntry>,
}

struct Batch {
    decoder: Box<dyn Decoder>,
    vocabulary: Arc<Vocabulary>,
    batcher: Batcher,
    /// A copy's batch is dropped when it is empty.
    resident: bool,
    /// Choices for which there is no slot yet, with their prompts.
    waiting: VecDeque<(Choice, Arc<[u32]>, Arc<Sampling>)>,
    seated: BTreeMap<Ticket, Choice>,
}

#[derive(Clone, Copy)]
struct Choice {
    request: u64,
    index: u32,
    /// Among the choices of its prompt.
    place: u32,
    top_logprobs: Option<u32>,
}

fn entry(id: u64, kind: progress_entry::Kind) -> ProgressEntry {
    ProgressEntry { id, kind: Some(kind) }
}

fn response(id: u64, choice: u32, kind: generate_response::Kind) -> ProgressEntry {
    entry(id, progress_entry::Kind::Response(GenerateResponse { choice, kind: Some(kind) }))
}

impl Device {
    /// Holds a model for as long as the worker lives.
    pub fn keep(&mut self, model: Model) -> Edition {
        let edition = Edition::of(&model);
        self.batches.insert(edition.number, Batch::new(model, true));
        edition
    }

    /// Decodes until the session is over, and then forgets its requests.
    pub fn serve(&mut self, exchange: &Exchange) -> Result<(), Error> {
        let result = catch_unwind(AssertUnwindSafe(|| self.work(exchange)));
        // Even after a panic, or the session would go on taking requests that nobody decodes.
        exchange.close();
        result.unwrap_or_else(|panic| resume_unwind(panic))?;
        self.batches.values_mut().for_each(|batch| batch.forget(|_| true));
        self.made.clear();
        Ok(())
    }

    fn work(&mut self, exchange: &Exchange) -> Result<(), Error> {
        loop {
            self.batches.retain(|_, batch| batch.resident || !batch.is_idle());
            let idle = self.batches.values().all(Batch::is_idle);
            let Some(inbox) = exchange.trade(&mut self.made, idle) else { return Ok(()) };
            for id in inbox.cancelled {
                self.batches.values_mut().for_each(|batch| batch.forget(|choice| choice.request == id));
            }
            inbox.jobs.into_iter().try_for_each(|job| self.accept(job))?;
            for batch in self.batches.values_mut().filter(|batch| !batch.is_idle()) {
                batch.seat(&mut self.made);
                batch.step(&mut self.made)?;
            }
        }
    }

    fn accept(&mut self, job: Job) -> Result<(), Error> {
        let Job { id, edition, starts, n, sampling, top_logprobs } = job;
        let batch = match self.batches.entry(edition.number) {
            Entry::Occupied(found) => found.into_mut(),
            Entry::Vacant(vacant) => {
                let (_, open) = edition.copy.expect("only a copy's batch is ever dropped");
                vacant.insert(Batch::new(open(RUN_SLOTS).map_err(|error| Error::Failure(error.to_string()))?, false))
            }
        };
        for (start, first) in starts.into_iter().zip((0..).map(|prompt| prompt * n)) {
            let ids: Arc<[u32]> = start.prompt_ids[..].into();
            let choice = |place| Choice { request: id, index: first + place, place, top_logprobs };
            batch.waiting.extend((0..n).map(|place| (choice(place), ids.clone(), sampling.clone())));
            self.made.push(response(id, first, generate_response::Kind::Start(start)));
        }
        Ok(())
    }
}

impl Batch {
    fn new(model: Model, resident: bool) -> Self {
        let is_on_cpu = !is_on_gpu(&model);
        let (decoder, vocabulary) = into_parts(model);
        let batcher = Batcher::new(decoder.as_ref(), vocabulary.clone());
        let batcher = if is_on_cpu { batcher.with_prompt_tokens(CPU_PROMPT_TOKENS) } else { batcher };
        Self { decoder, vocabulary, batcher, resident, waiting: VecDeque::new(), seated: BTreeMap::new() }
    }

    fn is_idle(&self) -> bool {
        self.seated.is_empty() && self.waiting.is_empty()
    }

    fn forget(&mut self, gone: impl Fn(&Choice) -> bool) {
        self.waiting.retain(|(choice, ..)| !gone(choice));
        for (ticket, _) in self.seated.extract_if(.., |_, choice| gone(choice)) {
            self.batcher.leave(ticket, self.decoder.as_mut());
        }
    }

    fn seat(&mut self, made: &mut Vec<ProgressEntry>) {
        while self.batcher.room() > 0
            && let Some((choice, ids, sampling)) = self.waiting.pop_front()
        {
            let mut sampling = Arc::unwrap_or_clone(sampling);
            sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(choice.place.into()));
            match self.batcher.join_ranking(ids.to_vec(), &sampling, choice.top_logprobs.unwrap_or(0) as usize) {
                Ok(ticket) => drop(self.seated.insert(ticket, choice)),
                Err(error) => {
                    made.push(entry(choice.request, progress_entry::Kind::Refused(error.to_string())));
                    self.forget(|other| other.request == choice.request);
                }
            }
        }
    }

    fn step(&mut self, made: &mut Vec<ProgressEntry>) -> Result<(), Error> {
        let events = match self.batcher.step(self.decoder.as_mut()) {
            Ok(events) => events,
            Err(error) => return self.fail(&error.to_string(), made),
        };
        let mut likeliest = Vec::new();
        for (ticket, event) in events {
            let choice = self.seated[&ticket];
            let spell = |id| choice.top_logprobs.map_or_else(Default::default, |_| self.vocabulary.spell(id).into());
            let kind = match event {
                Event::Likeliest(ranked) => {
                    likeliest.extend(ranked.into_iter().map(|(id, logprob)| Candidate {
                        id,
                        logprob,
                        bytes: spell(id),
                    }));
                    continue;
                }
                Event::Token(brood_models::Token { id, logprob, text, .. }) => {
                    let likeliest = std::mem::take(&mut likeliest);
                    generate_response::Kind::Token(wire::Token { id, logprob, text, bytes: spell(id), likeliest })
                }
                Event::End(reason) => {
                    self.seated.remove(&ticket);
                    let stopped = reason == FinishReason::Stop;
                    let reason = if stopped { wire::FinishReason::Stop } else { wire::FinishReason::Length };
                    generate_response::Kind::FinishReason(reason.into())
                }
            };
            made.push(response(choice.request, choice.index, kind));
        }
        Ok(())
    }

    /// The batcher has ended every sequence that had a slot.
    fn fail(&mut self, cause: &str, made: &mut Vec<ProgressEntry>) -> Result<(), Error> {
        // A step may fail for want of memory, and then the next request can do well. A lost device fails every one.
        let mut trial = Sampling::default();
        trial.max_tokens = 1;
        let tried = self.batcher.join(vec![0], &trial).and_then(|_| self.batcher.step(self.decoder.as_mut()));
        tried.map_err(|_| Error::Failure(format!("the device can no longer decode: {cause}")))?;
        tracing::warn!("a step of decoding failed: {cause}");
        while let Some(&Choice { request, .. }) = self.seated.values().next() {
            made.push(entry(request, progress_entry::Kind::Failed(cause.into())));
            self.forget(|choice| choice.request == request);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use brood_egg::{Shape, State};
    use brood_models::engine::{Feed, Limits, Output};

    use super::*;

    /// Fails a step that has more than so many ids, as a device without the memory does.
    struct Cramped(Box<dyn Decoder>, usize);

    impl Decoder for Cramped {
        fn limits(&self) -> Limits {
            self.0.limits()
        }

        fn position(&self, slot: usize) -> usize {
            self.0.position(slot)
        }

        fn clear(&mut self, slot: usize) {
            self.0.clear(slot);
        }

        fn step(&mut self, feeds: &[Feed<'_>]) -> brood_models::Result<Vec<Output>> {
            let fits = feeds.iter().map(|feed| feed.ids.len()).sum::<usize>() <= self.1;
            if fits { self.0.step(feeds) } else { Err(brood_models::Error::Device("no memory".into())) }
        }
    }

    /// Two slots, and a request for each of these prompt lengths. Returns the first `steps` steps' entries.
    fn run(room: usize, lengths: &[usize], steps: usize) -> Result<Vec<ProgressEntry>, Error> {
        let model = crate::opener(State::initial(Shape::new(32, 1).unwrap(), 0).model())(2).unwrap();
        let (mut batch, mut made) = (Batch::new(model, true), Vec::new());
        batch.decoder = Box::new(Cramped(batch.decoder, room));
        for (request, &length) in (0..).zip(lengths) {
            let choice = Choice { request, index: 0, place: 0, top_logprobs: None };
            batch.waiting.push_back((choice, vec![1; length].into(), Arc::default()));
        }
        for _ in 0..steps {
            batch.seat(&mut made);
            batch.step(&mut made)?;
        }
        Ok(made)
    }

    #[test]
    fn a_long_prompt_is_read_in_short_steps_on_the_cpu() {
        let made = run(CPU_PROMPT_TOKENS, &[10 * CPU_PROMPT_TOKENS], 10).unwrap();
        assert!(matches!(made[..], [ProgressEntry { kind: Some(progress_entry::Kind::Response(_)), .. }]), "{made:?}");
    }

    #[test]
    fn a_failed_step_ends_its_own_requests_and_only_a_lost_device_ends_the_worker() {
        let failed = |entry: &ProgressEntry| (entry.id, matches!(entry.kind, Some(progress_entry::Kind::Failed(_))));
        let made: Vec<_> = run(4, &[3, 3, 4], 2).unwrap().iter().map(failed).collect();
        assert_eq!(made, [(0, true), (1, true), (2, false)]);
        assert!(run(0, &[3], 1).unwrap_err().to_string().contains("no memory"));
    }
}
