//! Spreads kernels that start early evenly over the multiprocessors.
//!
//! Left alone, their blocks go wherever there is room at that moment, often in pairs. A third of the GPU then idles,
//! and the rest cannot take in the memory's bandwidth. So every second kernel is *wide*: its blocks ask for over half
//! of a multiprocessor's shared memory, and no two fit on one. The kernel between finds room for one block beside each.

use std::cell::Cell;

use crate::runtime::cuda::Limits;

/// The shared memory of a wide block. The driver adds 1 KiB.
pub(super) fn wide_bytes(limits: &Limits) -> usize {
    limits.shared_bytes / 2
}

/// Follows the launches of a pass, and knows whether the last was wide.
#[derive(Default)]
pub(super) struct Spread(Cell<bool>);

impl Spread {
    /// The shared memory to give each of the next kernel's blocks, which need `bytes`. A kernel of very few blocks, or
    /// of more than there are multiprocessors, is left alone.
    pub(super) fn next(&self, blocks: usize, bytes: usize, limits: &Limits) -> usize {
        let is_spread = 4 * blocks > limits.multiprocessors && blocks <= limits.multiprocessors;
        let is_wide = is_spread && !self.0.get();
        self.0.set(is_wide);
        // Two blocks of half that size do not fit beside a wide one.
        bytes.max(if is_spread { wide_bytes(limits) / if is_wide { 1 } else { 2 } } else { 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::super::H100;
    use super::*;

    #[test]
    fn neighbours_share_a_multiprocessor_but_no_kernel_takes_two_places_on_it() {
        let (spread, room) = (Spread::default(), H100.shared_bytes + 1024);
        let [first, second, third, few, fourth, many] =
            [132, 132, 120, 16, 132, 1056].map(|blocks| spread.next(blocks, 100, &H100) + 1024);
        assert!(2 * first > room && first + second <= room && first + 2 * second > room);
        assert_eq!([third, few, fourth, many], [first, 1124, first, 1124]);
    }
}
