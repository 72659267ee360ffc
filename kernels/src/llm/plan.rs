//! Fits a program to a capacity: how long a pass is, and how large each memory grows.

use super::op::{KvCache, Memory, Op, Value};
use super::pass::PASS_ROWS;
use super::ring::Ring;
use super::{Dtype, Matrix, Program};
use crate::error::{Error, OptionName, Result};

const MAX_SLOTS: usize = 4096;
const MAX_CONTEXT: usize = 1 << 30;
/// However short a ring is, a sequence may put this many tokens into one pass.
const MIN_CHUNK: usize = 32;
/// A cache starts with room for this many tokens, and then doubles.
const FIRST_PLACES: usize = 128;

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

pub(crate) struct Plan {
    pub(crate) program: Program,
    pub(crate) capacity: Capacity,
    /// The most tokens in a pass.
    pub(crate) rows: usize,
    /// The most tokens of one sequence in a pass.
    pub(crate) max_chunk: usize,
}

impl Plan {
    pub(crate) fn new(program: Program, capacity: Capacity) -> Result<Self> {
        capacity.check()?;
        assert!(program.nodes.last().is_some_and(|last| last.in_head), "a program ends with in_head rows");
        let windows = program.memories.iter().filter_map(|memory| match memory {
            Memory::KvCache(cache) => cache.window,
            Memory::State(_) => None,
        });
        let max_chunk = windows.fold(capacity.context, usize::min).clamp(MIN_CHUNK, PASS_ROWS);
        Ok(Self { program, capacity, rows: PASS_ROWS, max_chunk })
    }

    /// Allows longer passes, for a back end that sizes its own buffers. Short rings keep their short chunks.
    pub(crate) fn with_rows(self, rows: usize) -> Self {
        Self { rows, max_chunk: if self.max_chunk == PASS_ROWS { rows } else { self.max_chunk }, ..self }
    }

    pub(crate) fn logits(&self) -> Value {
        self.program.nodes[self.program.nodes.len() - 1].out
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
        Ring::new(self.capacity.context, self.capacity.sinks.unwrap_or(0), cache.window, self.max_chunk)
    }

    /// The bytes in each memory of a sequence that has read `tokens`.
    pub(crate) fn memory_sizes(&self, tokens: usize) -> Vec<usize> {
        let most = if self.capacity.sinks.is_some() { usize::MAX } else { self.capacity.context };
        let places = tokens.max(FIRST_PLACES).next_power_of_two().min(most);
        let size = |memory: &Memory| match memory {
            Memory::KvCache(cache) => {
                places.min(self.ring(cache).places()) * 2 * cache.width() * self.capacity.kv_dtype.bytes()
            }
            Memory::State(numbers) => numbers * size_of::<f32>(),
        };
        self.program.memories.iter().map(size).collect()
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        let vectors = self.program.vectors.iter().map(|vector| size_of_val(&vector[..]));
        self.program.matrices.iter().map(Matrix::total_bytes).chain(vectors).sum()
    }

    /// Refuses a model that cannot start one sequence in `room` bytes, with `working` more beside its weights.
    pub(crate) fn check_fit(&self, working: usize, room: usize, device: &str) -> Result<()> {
        let needed = self.weight_bytes() + working + self.memory_sizes(1).iter().sum::<usize>();
        if needed <= room {
            return Ok(());
        }
        let is_wide = self.program.matrices.iter().any(|matrix| matrix.dtype == Dtype::F32);
        let [needed, room] = [needed, room].map(|bytes| bytes as f64 / 1e9);
        Err(Error::Usage(format!(
            "the model is too large for {device}: it needs {needed:.2} GB of memory, and there are {room:.2} GB; {}use \
             another device or a smaller model",
            if is_wide { format!("pass {}, or ", OptionName("dtype").set_to("bf16")) } else { String::new() }
        )))
    }
}
