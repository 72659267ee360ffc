//! Fits a program to a capacity and a back end: how long a pass is, and how memory is shared out.

use super::kv::{KvLayout, KvPool, Ring, Slab};
use super::op::{KvCache, Memory, Op, Value};
use super::tuning::{TunedInput, TunedMatrix};
use super::{Dtype, Matrix, Program};
use crate::error::{Error, OptionName, Result};

/// The most sequences at once.
pub const MAX_SLOTS: usize = 16_384;
const MAX_CONTEXT: usize = 1 << 30;
/// However short a ring is, a sequence may put this many tokens into one pass.
const MIN_CHUNK: usize = 32;
/// A ring is a chunk longer than its window, so one with a window below this takes chunks no longer than the window.
const SHORT_WINDOW: usize = 256;

/// What an engine is to hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most sequences at once.
    pub slots: usize,
    /// The most tokens that one token attends to.
    pub context: usize,
    /// With it a sequence may outgrow the context, and this many of its first tokens stay in sight.
    pub sinks: Option<usize>,
    /// The format of the KV caches.
    pub kv_dtype: Dtype,
    /// The size of the KV pool.
    pub kv_pool: PoolSize,
    /// Makes a token's bits depend on nothing but the tokens before it: not on the other sequences of its batch, nor on
    /// how its prompt was cut into chunks. That always holds on the CPU. On a GPU it slows small batches.
    pub is_batch_invariant: bool,
}

/// The size of a KV pool. It takes memory only as sequences need it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PoolSize {
    /// A share of the memory that the weights leave free. A sequence that cannot wait may take the rest.
    Share(f64),
    /// At most this.
    Bytes(usize),
}

impl Default for PoolSize {
    /// It leaves room for other models and workers.
    fn default() -> Self {
        Self::Share(0.5)
    }
}

impl Capacity {
    fn check(&self) -> Result<()> {
        let Self { slots, context, sinks, .. } = *self;
        let problem = if !(1..=MAX_SLOTS).contains(&slots) {
            format!("the batch is {slots} sequences, but must be from 1 to {MAX_SLOTS}")
        } else if !(1..=MAX_CONTEXT).contains(&context) {
            format!("the context is {context} tokens, but must be from 1 to {MAX_CONTEXT}")
        } else if let Some(sinks) = sinks.filter(|&sinks| sinks >= context) {
            let advice = format!("lower {} or raise {}", OptionName("sinks"), OptionName("context"));
            format!("{sinks} sinks leave no room in a context of {context} tokens; {advice}")
        } else if self.kv_dtype == Dtype::Int8 {
            "the cache cannot be int8; use f32, f16 or bf16".into()
        } else {
            return Ok(());
        };
        Err(Error::Usage(problem))
    }
}

/// The sizes that a back end works in.
#[derive(Clone, Copy)]
pub(crate) struct PassSizes {
    /// The most tokens in a pass.
    pub(crate) rows: usize,
    /// The most tokens of one sequence in a pass.
    pub(crate) chunk: usize,
    /// The most rows of a pass whose logits are wanted.
    pub(crate) logits_rows: usize,
    /// The head and the sampler take this many of those at a time.
    pub(crate) head_rows: usize,
    /// The tokens in a block of the KV pool.
    pub(crate) block_tokens: usize,
}

/// A device's memory in bytes, before a model is loaded.
#[derive(Clone, Copy)]
pub(crate) struct DeviceMemory {
    /// The most that this process could fill.
    pub(crate) limit: usize,
    /// What is free now.
    pub(crate) available: usize,
}

pub(crate) struct Plan {
    pub(crate) program: Program,
    pub(crate) capacity: Capacity,
    pub(crate) sizes: PassSizes,
    pub(crate) kv: KvLayout,
    /// For each of the program's matrices.
    pub(crate) tuned: Vec<Option<TunedMatrix>>,
    pub(crate) tuned_inputs: Vec<TunedInput>,
}

impl Plan {
    pub(crate) fn new(program: Program, capacity: Capacity, mut sizes: PassSizes) -> Result<Self> {
        capacity.check()?;
        assert!(program.nodes.last().is_some_and(|last| last.in_head), "a program ends with its head");
        let windows = program.memories.iter().filter_map(|memory| match memory {
            Memory::KvCache(cache) => cache.window,
            Memory::State(_) => None,
        });
        let shortest = windows.fold(capacity.context, usize::min);
        if shortest < SHORT_WINDOW {
            sizes.chunk = shortest.max(MIN_CHUNK);
        }
        let kv = KvLayout::new(&program.memories, &capacity, sizes.block_tokens, sizes.chunk);
        let (tuned, tuned_inputs) = TunedMatrix::all(&program);
        let is_batch_invariant = capacity.is_batch_invariant || !tuned_inputs.is_empty();
        Ok(Self { program, capacity: Capacity { is_batch_invariant, ..capacity }, sizes, kv, tuned, tuned_inputs })
    }

    pub(crate) fn logits(&self) -> Value {
        self.program.logits()
    }

    /// The ids that the logits and every table have.
    pub(crate) fn vocabulary(&self) -> usize {
        let tables = self.program.nodes.iter().filter_map(|node| match node.op {
            Op::Embed { table, .. } => Some(self.program.matrices[table.0].rows),
            _ => None,
        });
        tables.fold(self.logits().width, usize::min)
    }

    pub(crate) fn ring(&self, cache: &KvCache) -> Ring {
        Ring::new(&self.capacity, cache.window, self.sizes.chunk)
    }

    /// The most rows that an operation of the body or of the head works on.
    pub(crate) fn max_rows(&self, in_head: bool) -> usize {
        if in_head { self.sizes.head_rows } else { self.sizes.rows }
    }

    pub(crate) fn tuned_matrices(&self) -> impl Iterator<Item = &TunedMatrix> {
        self.tuned.iter().flatten()
    }

    /// The values in the directions of all tuned inputs, with their padding.
    pub(crate) fn directions_len(&self) -> usize {
        self.tuned_inputs.last().map_or(0, |last| last.padded().end)
    }

    /// A pool in what the weights and `working` more bytes leave. It refuses a model that could not start one sequence.
    pub(crate) fn kv_pool(
        &self,
        working: usize,
        memory: DeviceMemory,
        device: &str,
        allocate: impl Fn(usize) -> Result<Option<Box<dyn Slab>>> + Send + 'static,
    ) -> Result<KvPool> {
        let fixed = self.program.weight_bytes() + working;
        let one_sequence = self.kv.sequence_bytes(1);
        self.program.check_fit(working + one_sequence, memory.limit, device)?;
        let room = memory.limit - fixed;
        let (budget, ceiling) = match self.capacity.kv_pool {
            PoolSize::Share(share) => ((memory.available.saturating_sub(fixed) as f64 * share) as usize, room),
            PoolSize::Bytes(bytes) if (one_sequence..=room).contains(&bytes) => (bytes, bytes),
            PoolSize::Bytes(bytes) => {
                let option = OptionName("kv_cache_bytes");
                let bounds = format!("one token needs {one_sequence}, and the model leaves {room} of {device}");
                return Err(Error::Usage(format!(
                    "a KV pool of {bytes} bytes is not possible: {bounds}; change {option}"
                )));
            }
        };
        Ok(KvPool::new(&self.kv, budget.min(ceiling), ceiling, Box::new(allocate)))
    }
}

impl Program {
    /// The running weights, and the base and the deltas of those that are tuned.
    pub fn weight_bytes(&self) -> usize {
        let vectors = self.vectors.iter().map(|vector| size_of_val(&vector[..]));
        let tuned = self.tuned.keys().map(|&index| &self.matrices[index]);
        let tuning = tuned.map(|own| own.rows * own.columns * (own.values.dtype().bytes() + size_of::<i16>()));
        self.matrices.iter().map(Matrix::total_bytes).chain(vectors).chain(tuning).sum()
    }

    /// Refuses a model whose weights, with `more` bytes, do not fit in `room`.
    pub(crate) fn check_fit(&self, more: usize, room: usize, device: &str) -> Result<()> {
        let needed = self.weight_bytes() + more;
        if needed <= room {
            return Ok(());
        }
        let is_wide = self.matrices.iter().any(|matrix| matrix.dtype == Dtype::F32);
        let narrower =
            if is_wide { format!("pass {}, or ", OptionName("dtype").set_to("bf16")) } else { String::new() };
        let purpose = if self.tuned.is_empty() { "" } else { " with its base and deltas" };
        let [needed, room] = [needed, room].map(|bytes| bytes as f64 / 1e9);
        Err(Error::Usage(format!(
            "the model is too large for {device}: it needs {needed:.2} GB of memory{purpose}, and there are {room:.2} GB; \
             {narrower}use another device or a smaller model"
        )))
    }
}
