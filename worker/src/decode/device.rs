//! The device's thread: a batch for each set of weights, each taking a forward pass in turn.

use std::collections::{BTreeMap, VecDeque, btree_map::Entry};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use brood_models::engine::{Decoder, PoolUsage};
use brood_models::internal::{Event, Request, Scheduler, ScoredToken, SequenceId, Vocabulary, into_parts, is_on_gpu};
use brood_models::{FinishReason, Model, Sampling};
use brood_proto::Error;
use brood_proto::wire::{
    self, Candidate, GenerateResponse, KvPoolUse, ProgressEntry, generate_response, progress_entry,
};

use super::RUN_SLOTS;
use super::handoff::Handoff;
use super::intake::PreparedRequest;
use super::weights::Version;

/// Every stream of the worker, and every cancellation, waits for a forward pass. On a CPU this many tokens already use
/// the weights well.
const CPU_PREFILL_BUDGET: usize = 64;

/// Beside a GPU, the most threads that work on logits. The CPU's own cores are busy with the model.
const MAX_HOST_THREADS: usize = 8;

#[derive(Default)]
pub(super) struct DecodeLoop {
    /// By the number of their version.
    batches: BTreeMap<u64, (Batch, Box<dyn Decoder>)>,
    /// Made since the last handoff.
    output: Vec<ProgressEntry>,
    /// For each resident version: its served name, and its KV pool's use as the session was last told it.
    pools: BTreeMap<u64, (String, PoolUsage)>,
}

/// The requests for one model. Its decoder is lent to it for each call.
pub(super) struct Batch {
    vocabulary: Arc<Vocabulary>,
    scheduler: Scheduler,
    /// A copy's batch is dropped when it is empty.
    resident: bool,
    /// Choices for which there is no slot yet, with their prompts.
    waiting: VecDeque<(Choice, Arc<[u32]>, Arc<Sampling>)>,
    running: BTreeMap<SequenceId, Choice>,
}

#[derive(Clone, Copy)]
struct Choice {
    request: u64,
    index: u32,
    /// Among the choices of its prompt.
    place: u32,
    top_logprobs: Option<u32>,
    skip_special_tokens: bool,
    /// Told with its first token.
    cached_tokens: u32,
}

impl Choice {
    /// A token without its text. It has bytes only where log-probabilities are wanted.
    fn describe(&self, id: u32, logprob: f64, top: Vec<(u32, f64)>, vocabulary: &Vocabulary) -> wire::Token {
        let bytes_of = |id| match self.top_logprobs {
            Some(_) => vocabulary.token_bytes(id, self.skip_special_tokens).into(),
            None => wire::Bytes::new(),
        };
        let likeliest = top.into_iter().map(|(id, logprob)| Candidate { id, logprob, bytes: bytes_of(id) }).collect();
        wire::Token { id, logprob, bytes: bytes_of(id), likeliest, ..wire::Token::default() }
    }
}

fn entry(id: u64, kind: progress_entry::Kind) -> ProgressEntry {
    ProgressEntry { id, kind: Some(kind) }
}

fn response(id: u64, choice: u32, kind: generate_response::Kind) -> ProgressEntry {
    entry(id, progress_entry::Kind::Response(GenerateResponse { choice, kind: Some(kind) }))
}

impl DecodeLoop {
    /// Holds a model for as long as the worker lives.
    pub fn add_resident(&mut self, name: &str, model: Model) -> Version {
        let version = Version::of(&model);
        self.batches.insert(version.number, Batch::of(model, true));
        self.pools.insert(version.number, (name.into(), PoolUsage::default()));
        version
    }

    /// Decodes until the session is over, and then forgets its requests.
    pub fn serve(&mut self, handoff: &Handoff) -> Result<(), Error> {
        let result = catch_unwind(AssertUnwindSafe(|| self.work(handoff)));
        // Even after a panic, or the session would go on taking requests that nobody decodes.
        handoff.close();
        result.unwrap_or_else(|panic| resume_unwind(panic))?;
        self.batches.values_mut().for_each(|(batch, decoder)| batch.cancel(None, decoder.as_mut()));
        self.pools.values_mut().for_each(|(_, reported)| *reported = PoolUsage::default());
        self.output.clear();
        Ok(())
    }

    fn work(&mut self, handoff: &Handoff) -> Result<(), Error> {
        loop {
            self.batches.retain(|_, (batch, _)| batch.resident || !batch.is_idle());
            self.report_pools(handoff);
            let idle = self.batches.values().all(|(batch, _)| batch.is_idle());
            let Some(inbox) = handoff.swap(&mut self.output, idle) else { return Ok(()) };
            for id in inbox.cancelled {
                self.batches.values_mut().for_each(|(batch, decoder)| batch.cancel(Some(id), decoder.as_mut()));
            }
            inbox.requests.into_iter().try_for_each(|prepared| self.accept(prepared))?;
            for (batch, decoder) in self.batches.values_mut().filter(|(batch, _)| !batch.is_idle()) {
                batch.step(decoder.as_mut(), &mut self.output)?;
            }
        }
    }

    fn report_pools(&mut self, handoff: &Handoff) {
        for (number, (model, reported)) in &mut self.pools {
            let (_, decoder) = &self.batches[number];
            let usage = decoder.pool_usage();
            if std::mem::replace(reported, usage) != usage {
                let (used_bytes, capacity_bytes) = (usage.used as u64, usage.budget as u64);
                handoff.set_kv_pool(KvPoolUse { model: model.clone(), used_bytes, capacity_bytes });
            }
        }
    }

    fn accept(&mut self, prepared: PreparedRequest) -> Result<(), Error> {
        let (batch, _) = match self.batches.entry(prepared.version.number) {
            Entry::Occupied(found) => found.into_mut(),
            Entry::Vacant(vacant) => {
                let open = prepared.version.copy.as_ref().expect("only a copy's batch is ever dropped");
                vacant.insert(Batch::of(open(RUN_SLOTS).map_err(|error| Error::Failure(error.to_string()))?, false))
            }
        };
        batch.accept(prepared, &mut self.output);
        Ok(())
    }
}

impl Batch {
    fn of(model: Model, resident: bool) -> (Self, Box<dyn Decoder>) {
        let is_on_gpu = is_on_gpu(&model);
        let (decoder, vocabulary) = into_parts(model);
        let scheduler = Scheduler::new(decoder.as_ref(), vocabulary.clone());
        (Self { resident, ..Self::new(scheduler, vocabulary, is_on_gpu) }, decoder)
    }

    pub fn new(scheduler: Scheduler, vocabulary: Arc<Vocabulary>, is_on_gpu: bool) -> Self {
        let scheduler = if is_on_gpu {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            scheduler.with_host_threads((cores / 2).clamp(1, MAX_HOST_THREADS))
        } else {
            scheduler.with_prefill_budget(CPU_PREFILL_BUDGET)
        };
        Self { vocabulary, scheduler, resident: true, waiting: VecDeque::new(), running: BTreeMap::new() }
    }

    pub fn accept(&mut self, prepared: PreparedRequest, output: &mut Vec<ProgressEntry>) {
        let PreparedRequest { id, starts, n, sampling, top_logprobs, .. } = prepared;
        for (start, first) in starts.into_iter().zip((0..).map(|prompt| prompt * n)) {
            let ids: Arc<[u32]> = start.prompt_ids[..].into();
            let skip_special_tokens = sampling.extra.skip_special_tokens;
            let choice = |place| Choice {
                request: id,
                index: first + place,
                place,
                top_logprobs,
                skip_special_tokens,
                cached_tokens: 0,
            };
            self.waiting.extend((0..n).map(|place| (choice(place), ids.clone(), sampling.clone())));
            output.push(response(id, first, generate_response::Kind::Start(start)));
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// One request, or with `None` all of them.
    pub fn cancel(&mut self, request: Option<u64>, decoder: &mut dyn Decoder) {
        let is_cancelled = |choice: &Choice| request.is_none_or(|request| choice.request == request);
        self.waiting.retain(|(choice, ..)| !is_cancelled(choice));
        for (sequence_id, _) in self.running.extract_if(.., |_, choice| is_cancelled(choice)) {
            self.scheduler.cancel(sequence_id, decoder);
        }
    }

    fn admit(&mut self, decoder: &mut dyn Decoder, output: &mut Vec<ProgressEntry>) {
        while self.scheduler.free_slots() > 0
            && let Some((choice, ids, sampling)) = self.waiting.pop_front()
        {
            let mut sampling = Arc::unwrap_or_clone(sampling);
            sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(choice.place.into()));
            let mut request = Request::new(&ids, &sampling);
            request.top_logprobs = choice.top_logprobs.unwrap_or(0) as usize;
            match self.scheduler.add(request) {
                Ok(sequence_id) => {
                    self.running.insert(sequence_id, choice);
                    if sampling.extra.scores_prompt {
                        let first = choice.describe(ids[0], 0.0, Vec::new(), &self.vocabulary);
                        output.push(response(
                            choice.request,
                            choice.index,
                            generate_response::Kind::PromptToken(first),
                        ));
                    }
                }
                Err(error) => {
                    output.push(entry(choice.request, progress_entry::Kind::Refused(error.to_string())));
                    self.cancel(Some(choice.request), decoder);
                }
            }
        }
    }

    /// Admits what there are slots for, and takes one forward pass.
    pub fn step(&mut self, decoder: &mut dyn Decoder, output: &mut Vec<ProgressEntry>) -> Result<(), Error> {
        self.admit(decoder, output);
        let events = match self.scheduler.step(decoder) {
            Ok(events) => events,
            Err(error) => return self.fail(&error.to_string(), decoder, output),
        };
        let mut top = Vec::new();
        for (sequence_id, event) in events {
            // Another choice of its request may just have failed.
            let Some(running) = self.running.get_mut(&sequence_id) else { continue };
            let choice = *running;
            let kind = match event {
                Event::CachedTokens(tokens) => {
                    running.cached_tokens = tokens as u32;
                    continue;
                }
                Event::TopLogprobs(ranked) => {
                    top = ranked;
                    continue;
                }
                Event::PromptToken(ScoredToken { id, logprob, top }) => {
                    generate_response::Kind::PromptToken(choice.describe(id, logprob.into(), top, &self.vocabulary))
                }
                Event::Token(brood_models::Token { id, logprob, text, .. }) => {
                    let token = choice.describe(id, logprob, std::mem::take(&mut top), &self.vocabulary);
                    let cached_tokens = std::mem::take(&mut running.cached_tokens);
                    generate_response::Kind::Token(wire::Token { text, cached_tokens, ..token })
                }
                Event::Failed(error) => {
                    let kind = match error {
                        brood_models::Error::Input(problem) => progress_entry::Kind::Refused(problem),
                        other => progress_entry::Kind::Failed(other.to_string()),
                    };
                    output.push(entry(choice.request, kind));
                    self.cancel(Some(choice.request), decoder);
                    continue;
                }
                Event::End(reason) => {
                    self.running.remove(&sequence_id);
                    let stopped = reason == FinishReason::Stop;
                    let reason = if stopped { wire::FinishReason::Stop } else { wire::FinishReason::Length };
                    generate_response::Kind::FinishReason(reason.into())
                }
            };
            output.push(response(choice.request, choice.index, kind));
        }
        Ok(())
    }

    /// The scheduler has ended every sequence that had a slot.
    fn fail(&mut self, cause: &str, decoder: &mut dyn Decoder, output: &mut Vec<ProgressEntry>) -> Result<(), Error> {
        // A step may fail for want of memory, and then the next request can do well. A lost device fails every one.
        let mut probe = Sampling::default();
        probe.max_tokens = 1;
        let tried = self.scheduler.add(Request::new(&[0], &probe)).and_then(|_| self.scheduler.step(decoder));
        tried.map_err(|_| Error::Failure(format!("the device can no longer decode: {cause}")))?;
        tracing::warn!("a step of decoding failed: {cause}");
        while let Some(&Choice { request, .. }) = self.running.values().next() {
            output.push(entry(request, progress_entry::Kind::Failed(cause.into())));
            self.cancel(Some(request), decoder);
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
    struct OutOfMemory(Box<dyn Decoder>, usize);

    impl Decoder for OutOfMemory {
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
        let model = crate::egg::loader(State::initial(Shape::new(32, 1).unwrap(), 0).model())(2).unwrap();
        let (mut batch, decoder) = Batch::of(model, true);
        let mut output = Vec::new();
        let mut decoder = OutOfMemory(decoder, room);
        for (request, &length) in (0..).zip(lengths) {
            let choice =
                Choice { request, index: 0, place: 0, top_logprobs: None, skip_special_tokens: true, cached_tokens: 0 };
            batch.waiting.push_back((choice, vec![1; length].into(), Arc::default()));
        }
        for _ in 0..steps {
            batch.step(&mut decoder, &mut output)?;
        }
        Ok(output)
    }

    #[test]
    fn a_long_prompt_is_prefilled_in_short_passes_on_the_cpu() {
        let output = run(CPU_PREFILL_BUDGET, &[10 * CPU_PREFILL_BUDGET], 10).unwrap();
        assert!(
            matches!(output[..], [ProgressEntry { kind: Some(progress_entry::Kind::Response(_)), .. }]),
            "{output:?}"
        );
    }

    #[test]
    fn a_failed_step_ends_its_own_requests_and_only_a_lost_device_ends_the_worker() {
        let failed = |entry: &ProgressEntry| (entry.id, matches!(entry.kind, Some(progress_entry::Kind::Failed(_))));
        let output: Vec<_> = run(4, &[3, 3, 4], 2).unwrap().iter().map(failed).collect();
        assert_eq!(output, [(0, true), (1, true), (2, false)]);
        assert!(run(0, &[3], 1).unwrap_err().to_string().contains("no memory"));
    }
}
