//! Spreads kernels that start early evenly over the multiprocessors.
//!
//! Left alone, their blocks go wherever there is room at that moment, often in pairs. A third of the GPU then idles,
//! and the rest cannot take in the memory's bandwidth. So every second kernel is *wide*: its blocks ask for over half
//! of a multiprocessor's shared memory, and no two fit on one. The kernel between finds room for one block beside each.
//! A wide kernel of few blocks, such as attention, leaves the other multiprocessors to the next, which is wide too.

use std::cell::Cell;

use crate::cuda::plan::Limits;

/// The shared memory of a wide block. The driver adds 1 KiB.
pub(super) fn wide_bytes(limits: &Limits) -> usize {
    limits.shared_bytes / 2
}

/// The multiprocessors that the latest launches gave a wide block.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Wide {
    #[default]
    None,
    Few(usize),
    Most,
}

/// Follows the launches of a pass.
#[derive(Default)]
pub(super) struct Spread(Cell<Wide>);

impl Spread {
    /// The multiprocessors on which the next kernel could not start early.
    pub(super) fn taken(&self) -> usize {
        if let Wide::Few(blocks) = self.0.get() { blocks } else { 0 }
    }

    /// The shared memory to give each of the next kernel's blocks, which need `bytes`.
    pub(super) fn next(&self, blocks: usize, bytes: usize, is_mixer: bool, limits: &Limits) -> usize {
        let (all, wide) = (limits.multiprocessors, wide_bytes(limits));
        let (now, least) = match self.0.get() {
            _ if blocks > all => (Wide::None, 0),
            Wide::Most if 4 * blocks > all => (Wide::None, wide / 2),
            _ if 4 * blocks > all => (Wide::Most, wide),
            Wide::None if is_mixer => (Wide::Few(blocks), wide),
            Wide::Most => (Wide::None, 0),
            unchanged => (unchanged, 0),
        };
        self.0.set(now);
        bytes.max(least)
    }
}
