//! Shares a few buffers among a program's activations: a buffer is used again after its value's last reader.

use std::ops::RangeInclusive;

/// Values share a buffer only if they are of the same `Class`.
pub(crate) struct BufferPlanner<Class = ()> {
    buffers: Vec<Buffer<Class>>,
}

struct Buffer<Class> {
    class: Class,
    bytes: usize,
    last_use: usize,
}

impl<Class: PartialEq> BufferPlanner<Class> {
    pub(crate) fn new() -> Self {
        Self { buffers: Vec::new() }
    }

    /// The buffer for a value that is live from the operation that writes it to the last that reads it. Values must
    /// come in the order in which they are written, and none then shares a buffer with an input of its operation.
    pub(crate) fn assign(&mut self, class: Class, bytes: usize, live: RangeInclusive<usize>) -> usize {
        let is_free = |buffer: &Buffer<Class>| buffer.class == class && buffer.last_use < *live.start();
        let index = self.buffers.iter().position(is_free).unwrap_or(self.buffers.len());
        if index == self.buffers.len() {
            self.buffers.push(Buffer { class, bytes: 0, last_use: 0 });
        }
        let buffer = &mut self.buffers[index];
        buffer.bytes = buffer.bytes.max(bytes);
        buffer.last_use = *live.end().max(live.start());
        index
    }

    /// The bytes in each buffer: enough for any pass, so that none ever moves.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        self.buffers.iter().map(|buffer| buffer.bytes).collect()
    }
}
