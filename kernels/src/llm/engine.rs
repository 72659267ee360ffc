//! Keeps each sequence's KV cache, cuts a ragged batch into forward passes, and gathers the outputs.

use std::collections::VecDeque;
use std::sync::Arc;

use brood_es::Applied;

use super::kv::{KvPool, Limit, Prefix, SequenceKv};
use super::pass::{Backend, Chunk, LogitsRow, Pass, Row, RowNoise};
use super::plan::Plan;
use super::tuning::{MAX_DIRECTION, Member, TunedInput, TunedMatrix, Update};
use super::{Capacity, Feed, MatrixId, Output, SamplingParams, Traffic, Want};
use crate::error::{Error, OptionName, Result};
use crate::runtime::ProfilerRange;

/// A program on a device, with a slot for each sequence.
pub struct Engine {
    plan: Arc<Plan>,
    backend: Box<dyn Backend>,
    pool: KvPool,
    vocabulary: usize,
    max_tokens: usize,
    slots: Vec<Slot>,
    /// Counts the updates.
    weights_version: u64,
}

#[derive(Default)]
struct Slot {
    kv: SequenceKv,
    member: Option<Member>,
    /// Whether some of its tokens were read with noise or with older weights, so that no other sequence may share them.
    is_private: bool,
}

/// A feed that has more ids to read, after the first so many.
#[derive(Clone, Copy)]
struct Unread {
    feed: usize,
    read: usize,
}

/// The use of a KV pool, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolUsage {
    /// In the blocks that sequences and prefixes hold.
    pub used: usize,
    /// What [`Engine::reserve`] stays within.
    pub budget: usize,
}

impl Engine {
    pub(crate) fn new(plan: Arc<Plan>, backend: Box<dyn Backend>, pool: KvPool) -> Self {
        Self {
            vocabulary: plan.vocabulary(),
            max_tokens: plan.kv.max_tokens(pool.bytes(Limit::Ceiling)),
            slots: (0..plan.capacity.slots).map(|_| Slot::default()).collect(),
            weights_version: 0,
            plan,
            backend,
            pool,
        }
    }

    /// What it can hold.
    pub fn capacity(&self) -> Capacity {
        self.plan.capacity
    }

    /// Ids are below this.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The longest sequence that the KV pool holds, when it holds nothing else.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// How full the KV pool is.
    pub fn pool_usage(&self) -> PoolUsage {
        PoolUsage { used: self.pool.used_bytes(), budget: self.pool.bytes(Limit::Budget) }
    }

    /// The bytes of the KV pool that a sequence of so many tokens takes.
    pub fn sequence_bytes(&self, tokens: usize) -> usize {
        self.plan.kv.sequence_bytes(tokens)
    }

    /// The bytes in its weights, with the base and the deltas of those that are tuned.
    pub fn weight_bytes(&self) -> usize {
        self.plan.program.weight_bytes()
    }

    /// The work for a token at `position`.
    pub fn traffic(&self, position: usize) -> Traffic {
        self.plan.traffic(position)
    }

    /// The tokens that a slot has read since it was cleared.
    pub fn position(&self, slot: usize) -> usize {
        self.slots.get(slot).map_or(0, |slot| slot.kv.position)
    }

    /// Empties a slot, and gives its blocks back.
    pub fn clear(&mut self, slot: usize) {
        if let Some(slot) = self.slots.get_mut(slot) {
            *slot = Slot::default();
        }
    }

    /// Sets blocks aside for a slot's next `tokens`, and tells whether the pool's budget had enough.
    pub fn reserve(&mut self, slot: usize, tokens: usize) -> Result<bool> {
        self.slots[slot].kv.reserve(&self.plan.kv, &self.pool, tokens, Limit::Budget)
    }

    /// What a slot has read so far, for other sequences to start from. Tokens that were read with noise or with older
    /// weights are never shared.
    pub fn prefix(&self, slot: usize) -> Option<Prefix> {
        let Slot { kv, is_private, .. } = &self.slots[slot];
        (kv.position > 0 && !is_private).then(|| kv.prefix(&self.plan.kv, self.weights_version))
    }

    /// Empties a slot, and starts it after the first `tokens` of a prefix. They must be all of it, unless it
    /// [can be shortened](Prefix::can_shorten). It refuses a prefix from before the latest update.
    pub fn restore(&mut self, slot: usize, prefix: &Prefix, tokens: usize) -> bool {
        let is_current = prefix.weights_version == self.weights_version;
        if is_current {
            self.slots[slot] = Slot { kv: SequenceKv::from_prefix(&self.plan.kv, prefix, tokens), ..Slot::default() };
        }
        is_current
    }

    /// The slot reads its later tokens with a member's noise, until it is cleared.
    pub fn set_member(&mut self, slot: usize, member: Member) {
        self.slots[slot].member = Some(member);
        self.slots[slot].is_private = true;
    }

    /// The matrices that [`Self::update`] changes.
    pub fn tuned_matrices(&self) -> impl Iterator<Item = &TunedMatrix> {
        self.plan.tuned_matrices()
    }

    /// What those multiply.
    pub fn tuned_inputs(&self) -> &[TunedInput] {
        &self.plan.tuned_inputs
    }

    /// Takes a direction for each tuned input, or none for all zeros. It refuses any that do not fit their inputs.
    pub fn set_directions(&mut self, directions: &[Vec<i8>]) -> Result<()> {
        let inputs = &self.plan.tuned_inputs;
        let has_shape = directions.is_empty() || directions.iter().map(Vec::len).eq(inputs.iter().map(|it| it.width));
        if !has_shape || !directions.iter().flatten().all(|value| (-MAX_DIRECTION..=MAX_DIRECTION).contains(value)) {
            return Err(Error::Usage("the run's stored directions are damaged".into()));
        }
        let mut all = vec![0; self.plan.directions_len()];
        for (input, direction) in inputs.iter().zip(directions) {
            all[input.padded()][..input.width].copy_from_slice(direction);
        }
        self.backend.set_directions(all)
    }

    /// Reads `ids` into a slot, and gives `on_row` each tuned input's row for each of them, after that id's index.
    pub fn read_inputs(
        &mut self,
        slot: usize,
        ids: &[u32],
        on_row: &mut dyn FnMut(usize, &TunedInput, &[f32]),
    ) -> Result<()> {
        let feeds = [Feed { slot, ids, want: Want::Nothing }];
        self.check(&feeds[0]).map_err(Error::Usage)?;
        self.prepare_blocks(&feeds)?;
        let mut queue = VecDeque::from([Unread { feed: 0, read: 0 }]);
        while let Some(&Unread { read, .. }) = queue.front() {
            let (pass, _) = self.next_pass(&feeds, &mut queue);
            let mut is_shown = vec![false; self.plan.tuned_inputs.len()];
            self.backend.show_inputs(&pass, &mut |input, rows| {
                if !std::mem::replace(&mut is_shown[input.index], true) {
                    (read..).zip(rows.chunks(input.width)).for_each(|(index, row)| on_row(index, input, row));
                }
            })?;
        }
        Ok(())
    }

    /// The number of updates so far.
    pub fn weights_version(&self) -> u64 {
        self.weights_version
    }

    /// Applies a step's votes. Sequences under way go on with the new weights.
    pub fn update(&mut self, update: &Update) -> Result<Applied> {
        let _range = ProfilerRange::new("update");
        self.weights_version += 1;
        for slot in self.slots.iter_mut().filter(|slot| slot.kv.position > 0) {
            slot.is_private = true;
        }
        self.backend.update(update)
    }

    /// The deltas of a tuned matrix, as `[rows][columns]`.
    pub fn deltas(&mut self, matrix: MatrixId) -> Result<Vec<i16>> {
        self.backend.deltas(matrix)
    }

    /// Answers each feed. After [`Error::Usage`] the slots are as they were; after others, those fed must be cleared.
    pub fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Vec<Output>> {
        let mut is_fed = vec![false; self.slots.len()];
        for feed in feeds {
            self.check(feed).map_err(Error::Usage)?;
            if std::mem::replace(&mut is_fed[feed.slot], true) {
                return Err(Error::Usage(format!("slot {} is fed twice in one step; join its ids", feed.slot)));
            }
        }
        self.prepare_blocks(feeds)?;
        let mut outputs = vec![Output::Nothing; feeds.len()];
        // A pass has its chunks of one token first.
        let (decodes, prefills): (Vec<_>, Vec<_>) =
            (0..feeds.len()).map(|feed| Unread { feed, read: 0 }).partition(|it| feeds[it.feed].ids.len() == 1);
        let mut queue = VecDeque::from([decodes, prefills].concat());
        while !queue.is_empty() {
            let (pass, owners) = self.next_pass(feeds, &mut queue);
            for (row, (sampled, owner)) in self.backend.run(&pass)?.into_iter().zip(owners).enumerate() {
                match (feeds[owner].want, &mut outputs[owner]) {
                    (Want::AllLogits, Output::Logits(logits)) => logits.extend(self.backend.logits(row)?),
                    (Want::Logits | Want::AllLogits, output) => *output = Output::Logits(self.backend.logits(row)?),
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
        let Capacity { slots, context, sinks, .. } = self.plan.capacity;
        let vocabulary = self.vocabulary;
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

    /// Gives each feed the blocks that it writes, as copies where it shared them.
    fn prepare_blocks(&mut self, feeds: &[Feed<'_>]) -> Result<()> {
        let layout = &self.plan.kv;
        let mut inits = Vec::new();
        for feed in feeds {
            let kv = &mut self.slots[feed.slot].kv;
            if !kv.reserve(layout, &self.pool, feed.ids.len(), Limit::Ceiling)? {
                let advice = format!("lower {}, or decode fewer sequences at once", OptionName("context"));
                return Err(Error::Usage(format!("there is no memory left for the KV cache; {advice}")));
            }
            inits.extend(kv.block_inits(layout));
        }
        if !inits.is_empty() {
            self.backend.init_blocks(&inits)?;
            feeds.iter().for_each(|feed| self.slots[feed.slot].kv.mark_filled());
        }
        Ok(())
    }

    /// Takes as many unread ids as fit in a pass, and says which feed each row of logits is for.
    fn next_pass(&mut self, feeds: &[Feed<'_>], queue: &mut VecDeque<Unread>) -> (Pass, Vec<usize>) {
        let sizes = self.plan.sizes;
        let mut max_logits_rows = sizes.logits_rows;
        let mut pass = Pass::default();
        let mut owners = Vec::new();
        let mut unfinished = Vec::new();
        while let Some(&Unread { feed: owner, read }) = queue.front() {
            let feed = &feeds[owner];
            // Only the last of the head's chunks leaves its logits to be read.
            if matches!(feed.want, Want::Logits | Want::AllLogits) {
                max_logits_rows = sizes.head_rows;
            }
            let free_logits_rows = max_logits_rows.saturating_sub(pass.logits_rows.len());
            let mut len = (feed.ids.len() - read).min(sizes.chunk).min(sizes.rows - pass.rows.len());
            if matches!(feed.want, Want::Logprobs(_) | Want::AllLogits) {
                len = len.min(free_logits_rows);
            }
            if len == 0 || free_logits_rows == 0 {
                break;
            }
            queue.pop_front();
            self.slots[feed.slot].add_chunk(&mut pass, feed, read..read + len);
            owners.resize(pass.logits_rows.len(), owner);
            if read + len < feed.ids.len() {
                unfinished.push(Unread { feed: owner, read: read + len });
            }
        }
        unfinished.into_iter().rev().for_each(|unread| queue.push_front(unread));
        pass.decode_chunks = pass.chunks.iter().take_while(|chunk| chunk.len == 1).count();
        if !pass.noise.is_empty() {
            pass.noise.resize(pass.rows.len(), RowNoise::default());
        }
        (pass, owners)
    }

    fn not_finite(&self) -> Error {
        Error::Device(format!(
            "the model's logits are not finite: its weights are damaged, or overflow {}; try {}",
            self.plan.capacity.kv_dtype,
            OptionName("dtype").set_to("f32")
        ))
    }
}

impl Slot {
    /// Puts some of a feed's ids into a pass.
    fn add_chunk(&mut self, pass: &mut Pass, feed: &Feed<'_>, indices: std::ops::Range<usize>) {
        let table = pass.block_tables.len() as u32;
        pass.block_tables.extend(&self.kv.table);
        // A model with no KV cache has no blocks, but a chunk is still told from the next by its table.
        pass.block_tables.extend(self.kv.table.is_empty().then_some(0));
        pass.chunks.push(Chunk { first: pass.rows.len() as u32, len: indices.len() as u32, table });
        if let Some(member) = self.member {
            pass.noise.resize(pass.rows.len(), RowNoise::default());
            pass.noise.resize(pass.rows.len() + indices.len(), member.row_noise());
        }
        for index in indices {
            pass.logits_rows.extend(logits_row(feed, index, pass.rows.len() as u32));
            pass.rows.push(Row { position: self.kv.position as u64, id: feed.ids[index], table });
            self.kv.position += 1;
        }
    }
}

/// What is wanted of the feed's id at `index`, which goes in `row`.
fn logits_row(feed: &Feed<'_>, index: usize, row: u32) -> Option<LogitsRow> {
    let is_last = index + 1 == feed.ids.len();
    let scored = |target| Some(LogitsRow { sampling: SamplingParams::GREEDY, row, target });
    match feed.want {
        Want::Logprobs(targets) => scored(targets[index]),
        Want::Token(sampling) if is_last => Some(LogitsRow { sampling, row, target: LogitsRow::SAMPLE }),
        Want::Logits if is_last => scored(0),
        Want::AllLogits => scored(0),
        _ => None,
    }
}
