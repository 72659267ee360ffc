//! Which tokens a query sees, and where a cache keeps them.
//!
//! Once the context is full, a token attends as if the sinks and the newest tokens were the whole text. Rotary scores
//! depend only on distances, so a key is rotated once, to its true position, and never touched again. The query is
//! rotated twice: to its true position for the newest tokens, and to the context's last position for the sinks.

use std::ops::Range;

use crate::llm::Capacity;

/// The geometry of one cache, as `Ring` in `ring.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Ring {
    sinks: u64,
    context: u64,
    window: u64,
    /// The places after the sinks.
    len: u64,
}

impl Ring {
    /// A pass stores up to `max_chunk` tokens before the first of them attends, so the ring has that much slack.
    pub(crate) fn new(capacity: &Capacity, window: Option<usize>, max_chunk: usize) -> Self {
        let (context, sinks) = (capacity.context, capacity.sinks.unwrap_or(0));
        let window = window.unwrap_or(context).min(context);
        let len = match capacity.sinks {
            Some(_) => window.min(context - sinks) + max_chunk - 1,
            None => context.min(window + max_chunk - 1),
        };
        Self { sinks: sinks as u64, context: context as u64, window: window as u64, len: len as u64 }
    }

    /// The most places that it uses. Until they are all taken, a token's place is its position.
    pub(crate) fn places(&self) -> usize {
        (self.sinks + self.len) as usize
    }

    pub(crate) fn place(&self, position: u64) -> usize {
        (if position < self.sinks { position } else { self.sinks + (position - self.sinks) % self.len }) as usize
    }

    /// The places of some sinks, or of some tokens that the ring holds together, in order: one range, or two if they
    /// wrap.
    pub(crate) fn places_of(&self, positions: Range<u64>) -> impl Iterator<Item = Range<usize>> + use<> {
        let (first, sinks) = (self.place(positions.start), self.sinks as usize);
        let end = first + positions.end.saturating_sub(positions.start) as usize;
        let ranges = [first..end.min(self.places()), sinks..sinks + end.saturating_sub(self.places())];
        ranges.into_iter().filter(|range| !range.is_empty())
    }

    /// The places that the tokens at `positions` are written to: among the sinks, and before and after the ring wraps.
    pub(crate) fn written_places(&self, positions: Range<usize>) -> [Range<usize>; 3] {
        let sinks = self.sinks as usize;
        let start = positions.start.max(sinks);
        let first = self.place(start as u64);
        let end = first + positions.end.saturating_sub(start).min(self.len as usize);
        let wrapped = end.saturating_sub(self.places());
        [positions.start..positions.end.min(sinks), first..end - wrapped, sinks..sinks + wrapped]
    }

    /// For the sinks and then the newest tokens: the position to rotate a query to, and the positions that it sees.
    pub(crate) fn visible(&self, position: u64) -> [(u64, Range<u64>); 2] {
        let (held, end) = (position.min(self.context - 1), position + 1);
        let newest = self.window.min(self.context - self.sinks);
        [
            (held, (held + 1).saturating_sub(self.window)..self.sinks.min(end)),
            (position, end.saturating_sub(newest).max(self.sinks)..end),
        ]
    }
}
