//! Continuous batching: sequences are added and cancelled between any two steps, and are admitted by memory.
//!
//! A sequence *waits* in its slot until the KV pool has room for its prompt. It then starts from the longest prefix
//! that is cached or that a running sequence has read. When a running one cannot grow, cached prefixes are evicted, and
//! then the youngest sequence is *preempted*: it gives its blocks back, and reads its tokens again later.
//!
//! Most tokens are sampled on the device. Logits that come to the host make a *job*, which is run at once or on another
//! thread; the sequence then sits out until the job is done.
//!
//! It is a state machine with no clock or I/O: its owner lends it the decoder for each call, and keeps whatever waits
//! for a slot.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::host::{HostThreads, Job, Outcome, Task};
use super::prefix_cache::{PrefixCache, neighbours};
use super::sequence::Sequence;
use super::{FinishReason, Sampling, Token};
use crate::engine::{Decoder, Feed, Limits, Member, Output, Prefix, Want};
use crate::error::{Error, Result};
use crate::text::Vocabulary;

/// The most prompt tokens in a step, so that a long prompt holds up the other sequences only briefly.
const PREFILL_BUDGET: usize = 2048;
/// A sequence waits for another to read their common start only if that saves this many tokens, or its whole prompt.
const MIN_SHARED_TOKENS: usize = 16;
/// A sequence is admitted with room for this many new tokens, so that it is not preempted at once.
const HEADROOM: usize = 16;
/// The most logits that come to the host in a step: 64 MiB.
const HOST_LOGITS: usize = 16 << 20;

/// Names a sequence. Ids count from 0 in the order of adding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(pub u64);

/// What a step did for one sequence.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// So many tokens of its prompt were in the KV pool already. This comes at most once, before any token.
    CachedTokens(usize),
    /// The most probable ids at the place of its next event's token, with their log-probabilities.
    TopLogprobs(Vec<(u32, f64)>),
    /// The next token of a prompt that it [scores](super::ExtraSampling::scores_prompt), from the second on.
    PromptToken(ScoredToken),
    /// It made a token.
    Token(Token),
    /// It is over, and its slot is free.
    End(FinishReason),
    /// It cannot go on, and its slot is free. The others are unharmed.
    Failed(Error),
}

/// A token with its natural log-probability.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct ScoredToken {
    pub id: u32,
    pub logprob: f32,
    /// The most probable ids at its place, with theirs.
    pub top: Vec<(u32, f64)>,
}

/// A sequence to decode.
pub struct Request<'a> {
    /// Its ids.
    pub prompt: &'a [u32],
    /// How its tokens are sampled, and when it ends.
    pub sampling: &'a Sampling,
    /// How many of the most probable tokens to tell at each place. If there are any, the logits come to the host and
    /// the token is sampled there.
    pub top_logprobs: usize,
    pub(crate) rollout: Option<RolloutStart>,
}

impl<'a> Request<'a> {
    /// One without top log-probabilities.
    pub fn new(prompt: &'a [u32], sampling: &'a Sampling) -> Self {
        Self { prompt, sampling, top_logprobs: 0, rollout: None }
    }
}

/// A rollout is admitted with room for its whole length, and shares only the prefix that it is given. Its tokens come
/// without text, unless it has stop strings.
pub(crate) struct RolloutStart {
    pub(crate) prefix: Option<Prefix>,
    pub(crate) member: Option<Member>,
}

/// The sequences that share a decoder.
pub struct Scheduler {
    limits: Limits,
    vocabulary: Arc<Vocabulary>,
    prefill_budget: usize,
    free_slots: Vec<usize>,
    /// The oldest first.
    entries: Vec<Entry>,
    added: u64,
    /// The running sequences whose blocks others may share, by their prompts.
    leaders: BTreeMap<Arc<[u32]>, SequenceId>,
    cache: PrefixCache,
    /// Of the weights that the cache was made with.
    weights_version: u64,
    /// How many threads run jobs. They start with the first.
    host_thread_count: usize,
    host_threads: Option<HostThreads>,
}

struct Entry {
    id: SequenceId,
    slot: usize,
    sequence: Sequence,
    top_logprobs: usize,
    rollout: Option<RolloutStart>,
    state: State,
    /// Positions at which its prefill pauses and is cached, because others start with the same tokens.
    checkpoints: Vec<usize>,
    /// The positions in its prompt whose logits are still wanted, to score the tokens after them.
    unscored: Range<usize>,
    /// Whether a job of its own is on another thread.
    has_job: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Running,
    Preempted,
    Ended,
}

/// Where a sequence can start.
enum Start {
    /// After so many tokens of a prefix, or at its beginning.
    From(Option<(Prefix, usize)>),
    /// Another sequence is about to read much of its prompt.
    Later,
}

impl Entry {
    /// The most ids that it can read in one step.
    fn next_chunk(&self) -> usize {
        let read = self.sequence.read();
        let to_checkpoint = self.checkpoints.iter().filter(|&&at| at > read).map(|at| at - read);
        let chunk = to_checkpoint.fold(self.sequence.unread().len(), usize::min);
        match &self.unscored {
            _ if self.has_job => 0,
            unscored if unscored.is_empty() => chunk,
            unscored if read < unscored.start => chunk.min(unscored.start - read),
            unscored => chunk.min(unscored.len()),
        }
    }

    fn is_scoring(&self) -> bool {
        self.unscored.contains(&self.sequence.read())
    }

    fn feed(&self, count: usize) -> Feed<'_> {
        let unread = self.sequence.unread();
        let want = match self.top_logprobs {
            0 if self.is_scoring() => Want::Logprobs(&unread[1..=count]),
            _ if self.is_scoring() => Want::AllLogits,
            _ if count < unread.len() => Want::Nothing,
            0 if !self.sequence.is_processed() => Want::Token(self.sequence.sampling()),
            _ => Want::Logits,
        };
        Feed { slot: self.slot, ids: &unread[..count], want }
    }

    /// Whether nothing is left to score, and no token to make.
    fn is_done(&self) -> bool {
        self.sequence.is_full() && self.unscored.is_empty()
    }
}

impl Scheduler {
    /// Takes the decoder's empty slots.
    pub fn new(decoder: &dyn Decoder, vocabulary: Arc<Vocabulary>) -> Self {
        Self::with_slots(decoder, vocabulary, 0..decoder.limits().slots)
    }

    /// Takes those among `slots`, and leaves the rest to another scheduler.
    pub fn with_slots(decoder: &dyn Decoder, vocabulary: Arc<Vocabulary>, slots: Range<usize>) -> Self {
        Self {
            limits: decoder.limits(),
            vocabulary,
            prefill_budget: PREFILL_BUDGET,
            free_slots: slots.rev().filter(|&slot| decoder.position(slot) == 0).collect(),
            entries: Vec::new(),
            added: 0,
            leaders: BTreeMap::new(),
            cache: PrefixCache::default(),
            weights_version: decoder.weights_version(),
            host_thread_count: 0,
            host_threads: None,
        }
    }

    /// Reads at most this many prompt tokens in a step: fewer on a slow device, or all where nobody waits for a stream.
    pub fn with_prefill_budget(self, prefill_budget: usize) -> Self {
        Self { prefill_budget, ..self }
    }

    /// Runs jobs on so many threads, so that a fast device goes on with the other sequences meanwhile. They sample as
    /// an [`Engine`](brood_kernels::llm::Engine) does.
    pub fn with_host_threads(self, host_thread_count: usize) -> Self {
        Self { host_thread_count, ..self }
    }

    /// Makes every sequence read the whole of its own prompt.
    pub(crate) fn without_shared_prefixes(mut self) -> Self {
        self.limits.shares_prefixes = false;
        self
    }

    /// How many more sequences can be added now.
    pub fn free_slots(&self) -> usize {
        self.free_slots.len()
    }

    /// Adds a sequence for the next step. A refusal changes nothing.
    pub fn add(&mut self, request: Request<'_>) -> Result<SequenceId> {
        let Request { prompt, sampling, top_logprobs, rollout } = request;
        let needs_text = rollout.is_none() || !sampling.stop.is_empty();
        let sequence = Sequence::new(prompt, sampling, needs_text, self.limits, &self.vocabulary)?;
        let Some(slot) = self.free_slots.pop() else {
            return Err(Error::Input(format!("all {} slots hold a sequence; clear one", self.limits.slots)));
        };
        let id = SequenceId(self.added);
        self.added += 1;
        self.entries.push(Entry {
            id,
            slot,
            sequence,
            top_logprobs,
            rollout,
            state: State::Waiting,
            checkpoints: Vec::new(),
            unscored: 0..if sampling.extra.scores_prompt { prompt.len() - 1 } else { 0 },
            has_job: false,
        });
        Ok(id)
    }

    /// Frees a sequence's slot at once, unless it has ended already.
    pub fn cancel(&mut self, id: SequenceId, decoder: &mut dyn Decoder) {
        if let Some(index) = self.index_of(id) {
            self.end(index, decoder);
            self.entries.remove(index);
        }
    }

    /// Frees every slot, and every cached prefix.
    pub fn cancel_all(&mut self, decoder: &mut dyn Decoder) {
        for entry in self.entries.drain(..).rev() {
            decoder.clear(entry.slot);
            self.free_slots.push(entry.slot);
        }
        self.leaders.clear();
        self.cache = PrefixCache::default();
    }

    /// Runs the decoder once: a token for each sequence that has read its prompt, and more of some prompts. An error
    /// ends every sequence.
    pub fn step(&mut self, decoder: &mut dyn Decoder) -> Result<Vec<(SequenceId, Event)>> {
        self.try_step(decoder).inspect_err(|_| self.cancel_all(decoder))
    }

    fn try_step(&mut self, decoder: &mut dyn Decoder) -> Result<Vec<(SequenceId, Event)>> {
        if self.weights_version != decoder.weights_version() {
            self.weights_version = decoder.weights_version();
            self.cache = PrefixCache::default();
        }
        let mut events = Vec::with_capacity(self.entries.len());
        self.admit(decoder, &mut events)?;
        self.collect_jobs(decoder, &mut events);
        let mut counts = self.plan();
        self.limit_host_logits(&mut counts);
        self.make_room(decoder, &mut counts)?;
        let fed = self.entries.iter().zip(&counts).filter(|(_, count)| **count > 0);
        let feeds: Vec<_> = fed.map(|(entry, &count)| entry.feed(count)).collect();
        let outputs = if feeds.is_empty() { Vec::new() } else { decoder.step(&feeds)? };
        let fed = counts.into_iter().enumerate().filter(|&(_, count)| count > 0);
        for ((index, count), output) in fed.zip(outputs) {
            self.absorb(index, count, output, decoder, &mut events);
        }
        self.entries.retain(|entry| entry.state != State::Ended);
        Ok(events)
    }

    fn index_of(&self, id: SequenceId) -> Option<usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.id).ok()
    }

    /// Starts waiting sequences in their order, until one does not fit.
    fn admit(&mut self, decoder: &mut dyn Decoder, events: &mut Vec<(SequenceId, Event)>) -> Result<()> {
        let mut is_alone = self.entries.iter().all(|entry| entry.state != State::Running);
        for index in 0..self.entries.len() {
            let Entry { id, slot, state, .. } = self.entries[index];
            if state == State::Running || self.entries[index].has_job {
                continue;
            }
            if self.entries[index].is_done() {
                events.push((id, Event::End(FinishReason::Length)));
                self.end(index, decoder);
                continue;
            }
            let Start::From(start) = self.find_start(index, decoder) else { continue };
            let cached = match start {
                Some((prefix, tokens)) if decoder.restore(slot, &prefix, tokens) => tokens,
                _ => 0,
            };
            let entry = &self.entries[index];
            let new_tokens = if entry.rollout.is_some() { usize::MAX } else { HEADROOM };
            let tokens = entry.sequence.len_after(new_tokens) - cached;
            // One sequence always runs, if need be beyond the pool's budget.
            if !self.reserve(decoder, slot, tokens)? && !is_alone {
                decoder.clear(slot);
                break;
            }
            is_alone = false;
            let entry = &mut self.entries[index];
            entry.state = State::Running;
            entry.sequence.start_at(cached);
            match &entry.rollout {
                Some(RolloutStart { member: Some(member), .. }) => decoder.set_member(slot, *member),
                Some(_) => {}
                None if self.limits.shares_prefixes => {
                    _ = self.leaders.entry(entry.sequence.prompt().into()).or_insert(id)
                }
                None => {}
            }
            if cached > 0 && state == State::Waiting {
                events.push((id, Event::CachedTokens(cached)));
            }
        }
        Ok(())
    }

    /// Finds the most of a sequence's tokens that it need not read itself. The last always remains, for its logits.
    fn find_start(&mut self, index: usize, decoder: &dyn Decoder) -> Start {
        let entry = &self.entries[index];
        if let Some(rollout) = &entry.rollout {
            return Start::From(rollout.prefix.clone().map(|prefix| (prefix.clone(), prefix.tokens())));
        }
        let tokens = entry.sequence.tokens();
        let shareable = &tokens[..if entry.unscored.is_empty() { tokens.len() - 1 } else { entry.unscored.start }];
        let cached = self.cache.find(shareable);
        let cached_len = cached.as_ref().map_or(0, |(_, len)| *len);
        let mut most_in_common = self.cache.most_in_common(shareable);
        let leader = neighbours(&self.leaders, shareable).max_by_key(|(common, ..)| *common);
        let leader = leader
            .filter(|(common, ..)| *common > cached_len)
            .and_then(|(common, _, &id)| Some((common, self.index_of(id)?)));
        if let Some((common, leader)) = leader {
            let is_worth_waiting = common - cached_len >= MIN_SHARED_TOKENS || common == shareable.len();
            let leader = &mut self.entries[leader];
            if leader.sequence.read() < common && is_worth_waiting {
                if !leader.checkpoints.contains(&common) {
                    leader.checkpoints.push(common);
                }
                return Start::Later;
            }
            let is_usable =
                |prefix: &Prefix| prefix.tokens() == common || (prefix.tokens() > common && prefix.can_shorten());
            if let Some(prefix) = decoder.prefix(leader.slot).filter(is_usable) {
                return Start::From(Some((prefix, common)));
            }
            most_in_common = most_in_common.max(common);
        }
        // A start that has come twice, but that could not be cut out of the earlier sequence, is kept for a third time.
        if most_in_common >= cached_len + MIN_SHARED_TOKENS {
            self.entries[index].checkpoints.push(most_in_common);
        }
        Start::From(cached)
    }

    /// Evicts cached prefixes until a slot has room for its next `tokens`, and tells whether it has.
    fn reserve(&mut self, decoder: &mut dyn Decoder, slot: usize, tokens: usize) -> Result<bool> {
        while !decoder.reserve(slot, tokens)? {
            if !self.cache.evict() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// How many ids each sequence reads in this step. The oldest prompt is sure of half of the budget, and the rest
    /// goes to the shortest first. So neither a short prompt waits for a long one, nor a long one for ever.
    fn plan(&self) -> Vec<usize> {
        let mut counts = vec![0; self.entries.len()];
        let mut prefills = Vec::new();
        for (index, entry) in self.entries.iter().enumerate().filter(|(_, entry)| entry.state == State::Running) {
            match entry.next_chunk() {
                chunk @ (0 | 1) => counts[index] = chunk,
                chunk => prefills.push((chunk, index)),
            }
        }
        let mut budget = self.prefill_budget;
        if let Some(&(chunk, oldest)) = prefills.first() {
            counts[oldest] = chunk.min(budget / 2);
            budget -= counts[oldest];
        }
        prefills.sort_unstable();
        for (chunk, index) in prefills {
            let more = (chunk - counts[index]).min(budget);
            counts[index] += more;
            budget -= more;
        }
        counts
    }

    /// Holds back the youngest of the sequences whose logits come to the host, and shortens the prompts being scored.
    fn limit_host_logits(&self, counts: &mut [usize]) {
        let mut rows = HOST_LOGITS / self.limits.vocabulary;
        let mut scoring = Vec::new();
        for (entry, count) in self.entries.iter().zip(counts) {
            if *count == 0 || entry.top_logprobs == 0 && !entry.sequence.is_processed() {
                continue;
            }
            match entry.feed(*count).want {
                Want::AllLogits => scoring.push(count),
                Want::Logits if rows == 0 => *count -= 1,
                Want::Logits => rows -= 1,
                _ => {}
            }
        }
        for count in scoring {
            *count = rows.min(*count);
            rows -= *count;
        }
    }

    /// Gives the oldest sequences the blocks that they are about to write, at the cost of the youngest.
    fn make_room(&mut self, decoder: &mut dyn Decoder, counts: &mut [usize]) -> Result<()> {
        for index in 0..self.entries.len() {
            while counts[index] > 0 && !self.reserve(decoder, self.entries[index].slot, counts[index])? {
                let is_running = |entry: &&Entry| entry.state == State::Running;
                let victim = self.entries.iter().rposition(|entry| is_running(&entry) && entry.sequence.can_restart());
                let is_alone = self.entries.iter().filter(is_running).count() == 1;
                let Some(victim) = victim.filter(|&victim| victim >= index && !is_alone) else { break };
                self.release(victim, decoder);
                self.entries[victim].state = State::Preempted;
                counts[victim] = 0;
            }
        }
        Ok(())
    }

    /// Takes in what the decoder gave for the `count` ids that a sequence has read.
    fn absorb(
        &mut self,
        index: usize,
        count: usize,
        output: Output,
        decoder: &mut dyn Decoder,
        events: &mut Vec<(SequenceId, Event)>,
    ) {
        let entry = &mut self.entries[index];
        let mut scored_ids = Vec::new();
        if entry.is_scoring() {
            scored_ids.extend(&entry.sequence.unread()[1..=count]);
            entry.unscored.start += count;
        }
        let Entry { id, slot, sequence, top_logprobs, checkpoints, .. } = entry;
        sequence.has_read(count);
        if let Some(reached) = checkpoints.iter().position(|&at| at == sequence.read()) {
            checkpoints.swap_remove(reached);
            if let Some(prefix) = decoder.prefix(*slot).filter(|_| sequence.can_restart()) {
                self.cache.insert(sequence.tokens(), prefix);
            }
        }
        let outcome = match output {
            Output::Nothing => return,
            Output::Token { id, logprob } => {
                let token = ScoredToken { id, logprob, top: Vec::new() };
                Ok(Outcome::Sampled { token, completes_json: false, processor: None })
            }
            Output::Logprobs(logprobs) => {
                let scored = |(id, logprob)| ScoredToken { id, logprob, top: Vec::new() };
                Ok(Outcome::Scored(scored_ids.into_iter().zip(logprobs).map(scored).collect()))
            }
            Output::Logits(logits) => {
                let task = if scored_ids.is_empty() { sequence.sampling_task() } else { Task::Score(scored_ids) };
                let (id, job) = (*id, Job { logits, top_logprobs: *top_logprobs, task });
                if let Some(threads) = self.host_threads() {
                    threads.submit(id, job);
                    self.entries[index].has_job = true;
                    return;
                }
                job.run(&|logits, params| decoder.sample(logits, params))
            }
        };
        self.advance(index, outcome, decoder, events);
    }

    /// Where none can be started, jobs are run at once.
    fn host_threads(&mut self) -> Option<&mut HostThreads> {
        if self.host_threads.is_none() && self.host_thread_count > 0 {
            self.host_threads = HostThreads::start(std::mem::take(&mut self.host_thread_count)).ok();
        }
        self.host_threads.as_mut()
    }

    /// Takes in the jobs that are done. If the device would have nothing to do, it waits for all of them.
    fn collect_jobs(&mut self, decoder: &mut dyn Decoder, events: &mut Vec<(SequenceId, Event)>) {
        let Some(threads) = self.host_threads.as_mut().filter(|threads| threads.is_busy()) else { return };
        let is_idle = self.entries.iter().all(|entry| entry.has_job || entry.state != State::Running);
        for (id, outcome) in threads.collect(is_idle) {
            if let Some(index) = self.index_of(id) {
                self.entries[index].has_job = false;
                self.advance(index, outcome, decoder, events);
            }
        }
    }

    /// Tells what a sequence has scored or sampled, and ends it if that was its last.
    fn advance(
        &mut self,
        index: usize,
        outcome: Result<Outcome>,
        decoder: &mut dyn Decoder,
        events: &mut Vec<(SequenceId, Event)>,
    ) {
        let entry = &mut self.entries[index];
        let id = entry.id;
        let last_event = match outcome {
            Err(error) => Some(Event::Failed(error)),
            Ok(Outcome::Scored(tokens)) => {
                events.extend(tokens.into_iter().map(|token| (id, Event::PromptToken(token))));
                entry.is_done().then_some(Event::End(FinishReason::Length))
            }
            Ok(Outcome::Sampled { token, .. }) if entry.sequence.rejects(token.id, &self.vocabulary) => {
                entry.state = State::Preempted;
                return self.release(index, decoder);
            }
            Ok(Outcome::Sampled { token: sampled, completes_json, processor }) => {
                entry.sequence.restore_processor(processor);
                if entry.top_logprobs > 0 {
                    events.push((id, Event::TopLogprobs(sampled.top)));
                }
                let (token, reason) =
                    entry.sequence.push(sampled.id, sampled.logprob, completes_json, &self.vocabulary);
                events.push((id, Event::Token(token)));
                reason.map(Event::End)
            }
        };
        if let Some(event) = last_event {
            events.push((id, event));
            self.end(index, decoder);
        }
    }

    /// Frees a sequence's slot, and keeps what it has read for a later one, such as the next turn of its chat.
    fn end(&mut self, index: usize, decoder: &mut dyn Decoder) {
        let entry = &self.entries[index];
        if self.limits.shares_prefixes
            && entry.rollout.is_none()
            && entry.sequence.can_restart()
            && let Some(prefix) = decoder.prefix(entry.slot)
        {
            self.cache.insert(entry.sequence.tokens(), prefix);
        }
        self.free_slots.push(entry.slot);
        self.release(index, decoder);
        self.entries[index].state = State::Ended;
    }

    /// Gives a sequence's blocks back.
    fn release(&mut self, index: usize, decoder: &mut dyn Decoder) {
        let entry = &mut self.entries[index];
        decoder.clear(entry.slot);
        entry.checkpoints.clear();
        if self.leaders.get(entry.sequence.prompt()) == Some(&entry.id) {
            self.leaders.remove(entry.sequence.prompt());
        }
    }
}

#[cfg(test)]
mod tests;
