//! One forward pass, as a back end is given it. The structures are those of `pass.cuh`.

use super::SamplingParams;
use crate::error::Result;

/// The most tokens in a pass, unless a back end asks for more.
pub(crate) const PASS_ROWS: usize = 256;
/// The most rows of logits in a pass.
pub(crate) const MAX_LOGITS_ROWS: usize = 64;

/// One token.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Row {
    pub(crate) position: u64,
    pub(crate) id: u32,
    pub(crate) slot: u32,
}

/// The neighbouring rows of one sequence. A pass has at most one chunk for a slot.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Chunk {
    pub(crate) first: u32,
    pub(crate) len: u32,
    pub(crate) slot: u32,
}

impl Chunk {
    pub(crate) fn rows(&self) -> std::ops::Range<usize> {
        self.first as usize..(self.first + self.len) as usize
    }
}

/// A row whose logits are wanted, and the token to choose from them.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct LogitsRow {
    pub(crate) sampling: SamplingParams,
    pub(crate) row: u32,
    /// The token, or [`Self::DRAWN`].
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
    pub(crate) logits_rows: Vec<LogitsRow>,
}

/// A plan on a device.
pub(crate) trait Backend: Send {
    /// Extends each of a slot's memories with zeros, to at least these sizes in bytes.
    fn reserve(&mut self, slot: usize, sizes: &[usize]) -> Result<()>;

    /// Frees a slot's memories.
    fn release(&mut self, slot: usize);

    /// The bytes in all slots' memories.
    fn reserved_bytes(&self) -> usize;

    /// Runs the program, and answers each pick. The ids must be in range, and the memories large enough.
    fn run(&mut self, pass: &Pass) -> Result<Vec<Sampled>>;

    /// The logits of a pick of the last pass.
    fn logits(&mut self, pick: usize) -> Result<Vec<f32>>;
}
