//! Generates any number of members' answers, in waves as large as the KV pool holds.

use std::ops::ControlFlow;
use std::sync::Arc;

use brood_kernels::ProfilerRange;

use super::{Member, Tuner};
use crate::engine::{Decoder, Feed, Prefix, Want};
use crate::error::{Error, Result};
use crate::generate::{Event, FinishReason, Request, RolloutStart, Sampling, Scheduler, SequenceId, common_len};

/// The most prompt tokens between two callbacks, which is a fraction of a second's work.
const GPU_PREFILL_BUDGET: usize = 32_768;
const CPU_PREFILL_BUDGET: usize = 256;

/// One answer to generate.
#[derive(Clone, Debug)]
pub struct Rollout {
    /// The prompt's ids.
    pub prompt: Arc<[u32]>,
    /// Whose noise it is read with. Without one it is the model's own answer.
    pub member: Option<Member>,
    /// Seeds its sampling. Both members of a pair should have the same.
    pub seed: u64,
}

/// What a rollout gave.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// Its place among the rollouts.
    pub index: usize,
    /// Without its stop string and special tokens.
    pub text: String,
    /// The new tokens, with the one that stopped it.
    pub token_ids: Vec<u32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
}

/// How many tokens all of `prompts` start with. It never includes a prompt's last token.
pub fn common_prefix<'a>(prompts: impl IntoIterator<Item = &'a [u32]>) -> usize {
    let mut common: Option<&[u32]> = None;
    for prompt in prompts {
        let start = &prompt[..prompt.len().saturating_sub(1)];
        common = Some(common.map_or(start, |common| &common[..common_len(common, start)]));
    }
    common.map_or(0, <[u32]>::len)
}

/// Rollouts are started in their order.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    /// How many have been.
    pub started: usize,
    /// None from this one on will be. The caller may lower it.
    pub end: usize,
    /// The tokens that they have made so far.
    pub new_tokens: u64,
}

/// Called after each pass with the answers that it finished, and with the decoder for the caller's own slots.
pub type AfterPass<'a> = dyn FnMut(Vec<Answer>, &mut Queue, &mut dyn Decoder) -> ControlFlow<()> + 'a;

impl Tuner {
    /// How many rollouts of so many tokens in all run at once. It is at least 1.
    pub fn rollouts_at_once(&self, tokens: usize) -> usize {
        let fitting = self.engine.pool_usage().budget / self.engine.sequence_bytes(tokens).max(1);
        fitting.clamp(1, self.engine.limits().slots - self.live_slots)
    }

    /// Generates every rollout, unless `after_pass` breaks off, and returns what that last did. An answer depends only
    /// on the weights and its own rollout. The first `prefix_tokens`, which every prompt must share, are read once and
    /// without noise. `sampling.seed` is not used.
    pub fn generate(
        &mut self,
        rollouts: &[Rollout],
        sampling: &Sampling,
        prefix_tokens: usize,
        after_pass: &mut AfterPass<'_>,
    ) -> Result<ControlFlow<()>> {
        let _range = ProfilerRange::new("rollouts");
        if rollouts.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        let prefix = self.read_prefix(rollouts, prefix_tokens)?;
        // Waves are of equal size, since a small last one would take nearly as long as the others.
        let prompt_tokens = rollouts.iter().map(|rollout| rollout.prompt.len()).sum::<usize>() / rollouts.len();
        let waves = rollouts.len().div_ceil(self.rollouts_at_once(prompt_tokens.saturating_add(sampling.max_tokens)));
        let slots = self.live_slots..self.live_slots + rollouts.len().div_ceil(waves);
        let budget = if self.is_on_gpu { GPU_PREFILL_BUDGET } else { CPU_PREFILL_BUDGET };
        let mut scheduler =
            Scheduler::with_slots(&self.engine, self.vocabulary.clone(), slots).with_prefill_budget(budget);
        let result = self.run(&mut scheduler, rollouts, sampling.clone(), prefix, after_pass);
        scheduler.cancel_all(&mut self.engine);
        result
    }

    /// All that [`Self::generate`] gives, in the order of the rollouts.
    pub fn answers(&mut self, rollouts: &[Rollout], sampling: &Sampling, prefix_tokens: usize) -> Result<Vec<Answer>> {
        let mut answers = Vec::new();
        let _ = self.generate(rollouts, sampling, prefix_tokens, &mut |finished, _, _| {
            answers.extend(finished);
            ControlFlow::Continue(())
        })?;
        answers.sort_by_key(|answer| answer.index);
        Ok(answers)
    }

    fn read_prefix(&mut self, rollouts: &[Rollout], tokens: usize) -> Result<Option<Prefix>> {
        if tokens == 0 {
            return Ok(None);
        }
        if common_prefix(rollouts.iter().map(|rollout| &rollout.prompt[..])) < tokens {
            let cause = "this tokenizer or chat template is not the one that the run started with";
            return Err(Error::Input(format!("the prompts do not all start with the same {tokens} tokens: {cause}")));
        }
        let slot = self.live_slots;
        let read =
            Decoder::step(&mut self.engine, &[Feed { slot, ids: &rollouts[0].prompt[..tokens], want: Want::Nothing }]);
        let prefix = self.engine.prefix(slot);
        self.engine.clear(slot);
        read.map(|_| prefix)
    }

    fn run(
        &mut self,
        scheduler: &mut Scheduler,
        rollouts: &[Rollout],
        mut sampling: Sampling,
        prefix: Option<Prefix>,
        after_pass: &mut AfterPass<'_>,
    ) -> Result<ControlFlow<()>> {
        // The text and the ids of each rollout that has been added.
        let mut made: Vec<(String, Vec<u32>)> = Vec::with_capacity(rollouts.len());
        let mut queue = Queue { started: 0, end: rollouts.len(), new_tokens: 0 };
        let mut ended = 0;
        while ended < queue.end.clamp(made.len(), rollouts.len()) {
            for rollout in rollouts.iter().take(queue.end).skip(made.len()).take(scheduler.free_slots()) {
                sampling.seed = Some(rollout.seed);
                let start = RolloutStart { prefix: prefix.clone(), member: rollout.member };
                scheduler.add(Request { rollout: Some(start), ..Request::new(&rollout.prompt, &sampling) })?;
                made.push(Default::default());
            }
            let mut finished = Vec::new();
            for (SequenceId(index), event) in scheduler.step(&mut self.engine)? {
                let index = index as usize;
                match event {
                    Event::Token(token) => {
                        made[index].0 += &token.text;
                        made[index].1.push(token.id);
                        queue.new_tokens += 1;
                    }
                    Event::End(finish_reason) => {
                        let (mut text, token_ids) = std::mem::take(&mut made[index]);
                        if sampling.stop.is_empty() {
                            text = self.text_of(
                                &token_ids[..token_ids.len() - usize::from(finish_reason == FinishReason::Stop)],
                            );
                        }
                        finished.push(Answer { index, text, token_ids, finish_reason });
                    }
                    Event::Failed(error) => return Err(error),
                    Event::CachedTokens(_) | Event::TopLogprobs(_) | Event::PromptToken(_) => {}
                }
            }
            ended += finished.len();
            queue.started = made.len();
            if after_pass(finished, &mut queue, &mut self.engine).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The device waits meanwhile, so each token's bytes are worked out only once.
    fn text_of(&mut self, ids: &[u32]) -> String {
        if self.token_bytes.is_empty() {
            self.token_bytes =
                (0..self.engine.vocabulary() as u32).map(|id| self.vocabulary.token_bytes(id, true)).collect();
        }
        let bytes: Vec<u8> =
            ids.iter().filter_map(|&id| self.token_bytes.get(id as usize)).flatten().copied().collect();
        String::from_utf8_lossy(&bytes).into()
    }
}
