//! Fits a program to a capacity: which buffer holds each value, and how large each memory grows.

use super::op::{Cache, Memory, Op, Value};
use super::pass::{PASS_PICKS, PASS_ROWS};
use super::ring::Ring;
use super::{Dtype, Matrix, Program};
use crate::error::{Error, Result};

const MAX_SLOTS: usize = 4096;
const MAX_CONTEXT: usize = 1 << 30;
/// However short a ring is, a sequence may put this many tokens into one pass.
const LEAST_RUN: usize = 32;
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
    /// The format of the attention caches.
    pub cache: Dtype,
}

impl Capacity {
    fn check(&self) -> Result<()> {
        let Self { slots, context, sinks, .. } = *self;
        let problem = if !(1..=MAX_SLOTS).contains(&slots) {
            format!("the batch is {slots} sequences, but must be from 1 to {MAX_SLOTS}")
        } else if !(1..=MAX_CONTEXT).contains(&context) {
            format!("the context is {context} tokens, but must be from 1 to {MAX_CONTEXT}")
        } else if let Some(sinks) = sinks.filter(|&sinks| sinks >= context) {
            format!("{sinks} sinks leave no room in a context of {context} tokens; lower --sinks or raise --context")
        } else if self.cache == Dtype::Int8 {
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
    pub(crate) run: usize,
    /// The numbers in each buffer: enough for any pass, so that none ever moves.
    pub(crate) buffers: Vec<usize>,
    /// Each value's buffer, which is never that of one of its inputs.
    homes: Vec<usize>,
}

impl Plan {
    pub(crate) fn new(program: Program, capacity: Capacity) -> Result<Self> {
        capacity.check()?;
        assert!(program.nodes.last().is_some_and(|last| last.picked), "a program ends with picked rows");
        let windows = program.memories.iter().filter_map(|memory| match memory {
            Memory::Cache(cache) => cache.window,
            Memory::State(_) => None,
        });
        let run = windows.fold(capacity.context, usize::min).clamp(LEAST_RUN, PASS_ROWS);
        let (buffers, homes) = assign_buffers(&program);
        Ok(Self { program, capacity, rows: PASS_ROWS, run, buffers, homes })
    }

    /// Allows longer passes, for a back end that sizes its own buffers. Short rings keep their short runs.
    pub(crate) fn with_rows(self, rows: usize) -> Self {
        Self { rows, run: if self.run == PASS_ROWS { rows } else { self.run }, ..self }
    }

    pub(crate) fn home(&self, value: Value) -> usize {
        self.homes[value.index]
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

    pub(crate) fn ring(&self, cache: &Cache) -> Ring {
        Ring::new(self.capacity.context, self.capacity.sinks.unwrap_or(0), cache.window, self.run)
    }

    /// The bytes in each memory of a sequence that has read `tokens`.
    pub(crate) fn memory_sizes(&self, tokens: usize) -> Vec<usize> {
        let most = if self.capacity.sinks.is_some() { usize::MAX } else { self.capacity.context };
        let places = tokens.max(FIRST_PLACES).next_power_of_two().min(most);
        let size = |memory: &Memory| match memory {
            Memory::Cache(cache) => {
                places.min(self.ring(cache).places()) * 2 * cache.width() * self.capacity.cache.bytes()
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
            if is_wide { "pass --dtype bf16, or " } else { "" }
        )))
    }
}

/// Gives each value a buffer, and takes it back after the value's last use.
fn assign_buffers(program: &Program) -> (Vec<usize>, Vec<usize>) {
    let mut last_uses: Vec<usize> = (0..program.nodes.len()).collect();
    for (index, node) in program.nodes.iter().enumerate() {
        node.op.inputs().iter().for_each(|input| last_uses[input.index] = index);
    }
    let (mut buffers, mut busy_until, mut homes) = (Vec::new(), Vec::new(), Vec::new());
    for (index, node) in program.nodes.iter().enumerate() {
        let home = busy_until.iter().position(|&until| until < index).unwrap_or_else(|| {
            buffers.push(1);
            busy_until.push(0);
            buffers.len() - 1
        });
        busy_until[home] = last_uses[index];
        buffers[home] = buffers[home].max(node.out.width * if node.picked { PASS_PICKS } else { PASS_ROWS });
        homes.push(home);
    }
    (buffers, homes)
}
