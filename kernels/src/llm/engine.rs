//! Checks a ragged batch, cuts it into passes, and gathers the answers.

use std::sync::Arc;

use super::pass::{Backend, Chunk, LogitsRow, MAX_LOGITS_ROWS, Pass, Row};
use super::plan::Plan;
use super::{Capacity, Feed, Output, SamplingParams, Traffic, Want};
use crate::error::{Error, OptionName, Result};

/// A program on a device, with a slot for each sequence.
pub struct Engine {
    plan: Arc<Plan>,
    backend: Box<dyn Backend>,
    vocabulary: usize,
    /// The tokens that each slot has read.
    positions: Vec<usize>,
}

impl Engine {
    pub(crate) fn new(plan: Arc<Plan>, backend: Box<dyn Backend>) -> Self {
        Self { vocabulary: plan.vocabulary(), positions: vec![0; plan.capacity.slots], plan, backend }
    }

    /// What it can hold.
    pub fn capacity(&self) -> Capacity {
        self.plan.capacity
    }

    /// Ids are below this.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The bytes in the caches and states of all slots.
    pub fn cache_bytes(&self) -> usize {
        self.backend.reserved_bytes()
    }

    /// The memory that it moves for a token at `position`.
    pub fn traffic(&self, position: usize) -> Traffic {
        self.plan.traffic(position)
    }

    /// The tokens that a slot has read since it was cleared.
    pub fn position(&self, slot: usize) -> usize {
        self.positions.get(slot).copied().unwrap_or(0)
    }

    /// Empties a slot, and frees its memory.
    pub fn clear(&mut self, slot: usize) {
        if let Some(position) = self.positions.get_mut(slot) {
            *position = 0;
            self.backend.release(slot);
        }
    }

    /// Answers each feed. After [`Error::Usage`] the slots are as they were; after others, those fed must be cleared.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Vec<Output>> {
        let mut taken = vec![false; self.positions.len()];
        for feed in feeds {
            self.check(feed).map_err(Error::Usage)?;
            if std::mem::replace(&mut taken[feed.slot], true) {
                return Err(Error::Usage(format!("slot {} is fed twice in one step; join its ids", feed.slot)));
            }
        }
        for feed in feeds {
            // A prompt is followed by a token, which should not find the cache full.
            let tokens = self.positions[feed.slot] + feed.ids.len() + usize::from(feed.ids.len() > 1);
            self.backend.reserve(feed.slot, &self.plan.memory_sizes(tokens))?;
        }
        let (mut outputs, mut read) = (vec![Output::Nothing; feeds.len()], vec![0; feeds.len()]);
        while let Some((pass, owners)) = self.next_pass(feeds, &mut read) {
            for (pick, (sampled, owner)) in self.backend.run(&pass)?.into_iter().zip(owners).enumerate() {
                match (feeds[owner].want, &mut outputs[owner]) {
                    (Want::Logits, output) => *output = Output::Logits(self.backend.logits(pick)?),
                    _ if !sampled.logprob.is_finite() => return Err(self.not_finite()),
                    (Want::Token(_), output) => *output = Output::Token { id: sampled.id, logprob: sampled.logprob },
                    (_, Output::Logprobs(logprobs)) => logprobs.push(sampled.logprob),
                    (_, output) => *output = Output::Logprobs(vec![sampled.logprob]),
                }
            }
        }
        Ok(outputs)
    }

    fn check(&self, feed: &Feed<'_>) -> std::result::Result<(), String> {
        let (Capacity { slots, context, sinks, .. }, vocabulary) = (self.plan.capacity, self.vocabulary);
        let targets = if let Want::Logprobs(targets) = feed.want { targets } else { feed.ids };
        let tokens = self.position(feed.slot) + feed.ids.len();
        if feed.slot >= slots {
            Err(format!("there is no slot {}; the last is {}", feed.slot, slots - 1))
        } else if feed.ids.is_empty() {
            Err(format!("slot {} is fed no ids; give it at least one", feed.slot))
        } else if targets.len() != feed.ids.len() {
            Err(format!("{} ids have {} targets; give one for each", feed.ids.len(), targets.len()))
        } else if let Some(id) = feed.ids.iter().chain(targets).find(|&&id| id as usize >= vocabulary) {
            Err(format!("id {id} is outside the vocabulary, whose {vocabulary} ids are 0 to {}", vocabulary - 1))
        } else if sinks.is_none() && tokens > context {
            let advice = format!("raise {}, or pass {}", OptionName("context"), OptionName("sinks"));
            Err(format!("{tokens} tokens do not fit in a context of {context}; {advice}"))
        } else if let Want::Token(sampling) = feed.want {
            sampling.check()
        } else {
            Ok(())
        }
    }

    /// Takes as many unread ids as fit in a pass, and says which feed each pick is for.
    fn next_pass(&mut self, feeds: &[Feed<'_>], read: &mut [usize]) -> Option<(Pass, Vec<usize>)> {
        let (mut pass, mut owners) = (Pass::default(), Vec::new());
        for (owner, (feed, read)) in feeds.iter().zip(read).enumerate() {
            let free_logits_rows = MAX_LOGITS_ROWS - pass.logits_rows.len();
            let most = if matches!(feed.want, Want::Logprobs(_)) { free_logits_rows } else { self.plan.rows };
            let len = (feed.ids.len() - *read).min(self.plan.max_chunk).min(self.plan.rows - pass.rows.len()).min(most);
            if len == 0 || free_logits_rows == 0 {
                continue;
            }
            let slot = feed.slot as u32;
            pass.chunks.push(Chunk { first: pass.rows.len() as u32, len: len as u32, slot });
            for index in *read..*read + len {
                pass.logits_rows.extend(pick(feed, index, pass.rows.len() as u32));
                pass.rows.push(Row { position: self.positions[feed.slot] as u64, id: feed.ids[index], slot });
                self.positions[feed.slot] += 1;
            }
            owners.resize(pass.logits_rows.len(), owner);
            *read += len;
        }
        (!pass.rows.is_empty()).then_some((pass, owners))
    }

    fn not_finite(&self) -> Error {
        Error::Device(format!(
            "the model's logits are not finite: its weights are damaged, or overflow {}; try {}",
            self.plan.capacity.kv_dtype,
            OptionName("dtype").set_to("f32")
        ))
    }
}

/// What is wanted of the feed's id at `index`, which goes in `row`.
fn pick(feed: &Feed<'_>, index: usize, row: u32) -> Option<LogitsRow> {
    let is_last = index + 1 == feed.ids.len();
    match feed.want {
        Want::Logprobs(targets) => Some(LogitsRow { sampling: SamplingParams::GREEDY, row, target: targets[index] }),
        Want::Token(sampling) if is_last => Some(LogitsRow { sampling, row, target: LogitsRow::SAMPLE }),
        Want::Logits if is_last => Some(LogitsRow { sampling: SamplingParams::GREEDY, row, target: 0 }),
        _ => None,
    }
}
