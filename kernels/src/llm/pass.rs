//! One forward pass, as a back end is given it. The structs are those of `pass.cuh`.

use brood_es::Applied;

use super::kv::BlockInit;
use super::{MatrixId, SamplingParams, TunedInput, Update};
use crate::error::Result;

/// One token.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Row {
    pub(crate) position: u64,
    pub(crate) id: u32,
    /// Where its sequence's block table starts in [`Pass::block_tables`].
    pub(crate) table: u32,
}

/// The neighbouring rows of one sequence. A pass has at most one chunk of each.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Chunk {
    pub(crate) first: u32,
    pub(crate) len: u32,
    /// As [`Row::table`].
    pub(crate) table: u32,
}

impl Chunk {
    pub(crate) fn rows(&self) -> std::ops::Range<usize> {
        self.first as usize..(self.first + self.len) as usize
    }
}

/// Whose noise a row is read with.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct RowNoise {
    /// See [`Member::stream`](super::Member::stream).
    pub(crate) stream: u64,
    /// See [`Member::amplitude`](super::Member::amplitude). It is 0 for a row without noise.
    pub(crate) amplitude: f32,
}

/// A row whose logits are wanted, and the token to choose from them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct LogitsRow {
    pub(crate) sampling: SamplingParams,
    pub(crate) row: u32,
    /// The token, or [`Self::SAMPLE`].
    pub(crate) target: u32,
}

impl LogitsRow {
    pub(crate) const SAMPLE: u32 = u32::MAX;
}

/// The answer to a [`LogitsRow`]. If the logits are not finite, neither is `logprob`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Sampled {
    pub(crate) id: u32,
    pub(crate) logprob: f32,
}

#[derive(Debug, Default)]
pub(crate) struct Pass {
    pub(crate) rows: Vec<Row>,
    pub(crate) chunks: Vec<Chunk>,
    /// The first so many chunks have one token each.
    pub(crate) decode_chunks: usize,
    /// In the order of their rows.
    pub(crate) logits_rows: Vec<LogitsRow>,
    /// Each chunk's block table, one after another.
    pub(crate) block_tables: Vec<u64>,
    /// For each row, or empty if none has noise.
    pub(crate) noise: Vec<RowNoise>,
}

/// Is given the rows of a tuned matrix's input.
pub(crate) type OnInput<'a> = dyn FnMut(&TunedInput, &[f32]) + 'a;

/// A plan on a device.
pub(crate) trait Backend: Send {
    /// Fills blocks of the KV pool, before any later pass.
    fn init_blocks(&mut self, inits: &[BlockInit]) -> Result<()>;

    /// Runs the program, and answers each row whose logits are wanted. The ids must be in range, and each chunk's table
    /// must have the blocks for its tokens, of which it alone holds those that it writes.
    fn run(&mut self, pass: &Pass) -> Result<Vec<Sampled>>;

    /// One row of the logits of the last pass, which must have had at most `head_rows` of them.
    fn logits(&mut self, row: usize) -> Result<Vec<f32>>;

    /// As [`Self::run`] without the head. It shows each tuned input at least once.
    fn show_inputs(&mut self, pass: &Pass, on_input: &mut OnInput<'_>) -> Result<()>;

    /// Takes [those of all tuned inputs](TunedInput::padded). They start as zeros.
    fn set_directions(&mut self, directions: Vec<i8>) -> Result<()>;

    /// Moves the deltas of every tuned matrix, and rewrites its running weights.
    fn update(&mut self, update: &Update) -> Result<Applied>;

    /// The deltas of a tuned matrix, as `[rows][columns]`.
    fn deltas(&mut self, matrix: MatrixId) -> Result<Vec<i16>>;
}
