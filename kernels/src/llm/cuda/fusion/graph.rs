//! A program seen as a graph, for patterns to match: who reads each value, and what one fused operation may swallow.

use super::{Columns, FusedOp, Heads, Norm};
use crate::llm::op::Op;
use crate::llm::{Program, Value};

pub(super) struct Graph<'a> {
    pub(super) program: &'a Program,
    /// For each value, the operations that read it, once for each time.
    readers: Vec<Vec<usize>>,
    /// Whether each operation has gone into a fused operation.
    taken: Vec<bool>,
}

impl<'a> Graph<'a> {
    pub(super) fn new(program: &'a Program) -> Self {
        let mut readers = vec![Vec::new(); program.nodes.len()];
        for (index, node) in program.nodes.iter().enumerate() {
            node.op.inputs().iter().for_each(|input| readers[input.index].push(index));
        }
        Self { program, readers, taken: vec![false; program.nodes.len()] }
    }

    pub(super) fn op(&self, index: usize) -> Op {
        self.program.nodes[index].op
    }

    pub(super) fn out(&self, index: usize) -> Value {
        self.program.nodes[index].out
    }

    pub(super) fn readers(&self, value: Value) -> &[usize] {
        &self.readers[value.index]
    }

    pub(super) fn is_taken(&self, index: usize) -> bool {
        self.taken[index]
    }

    /// Tries a pattern that ends with the operation at `root`. It fails if it swallows a value that its fused operation
    /// still reads.
    pub(super) fn attempt(
        &mut self,
        root: usize,
        pattern: impl FnOnce(&mut Match<'_>) -> Option<FusedOp>,
    ) -> Option<FusedOp> {
        let mut found = Match { graph: self, taken: vec![root] };
        let fused = if self.taken[root] { None } else { pattern(&mut found) }?;
        if fused.reads().iter().any(|value| found.taken.contains(&value.index)) {
            return None;
        }
        found.taken.into_iter().for_each(|index| self.taken[index] = true);
        Some(fused)
    }

    /// Takes more operations into a fused operation that was found before.
    pub(super) fn extend<T>(&mut self, pattern: impl FnOnce(&mut Match<'_>) -> T) -> T {
        let mut found = Match { graph: self, taken: Vec::new() };
        let part = pattern(&mut found);
        found.taken.into_iter().for_each(|index| self.taken[index] = true);
        part
    }
}

/// A pattern that is being matched, from its last operation back.
pub(super) struct Match<'a> {
    pub(super) graph: &'a Graph<'a>,
    taken: Vec<usize>,
}

impl Match<'_> {
    /// Takes an operation, whoever else reads its value.
    pub(super) fn take(&mut self, index: usize) {
        self.taken.push(index);
    }

    /// The operations outside the pattern that read a value.
    pub(super) fn outsiders(&self, value: Value) -> impl Iterator<Item = usize> {
        self.graph.readers(value).iter().copied().filter(|reader| !self.taken.contains(reader))
    }

    /// Takes the operation that makes `value`, if nothing outside reads it and `read` accepts it.
    pub(super) fn peel<T>(&mut self, value: Value, read: impl FnOnce(Op) -> Option<T>) -> Option<T> {
        let is_own = !self.graph.is_taken(value.index) && self.outsiders(value).next().is_none();
        let found = read(self.graph.op(value.index)).filter(|_| is_own)?;
        self.take(value.index);
        Some(found)
    }

    /// Peels a norm on groups of `len`, if there is one.
    pub(super) fn norm(&mut self, value: Value, len: usize) -> (Value, Option<Norm>) {
        let vectors = &self.graph.program.vectors;
        let peeled = self.peel(value, |op| match op {
            Op::Norm { x, gain, epsilon } if vectors[gain.0].len() == len => Some((x, Some(Norm { gain, epsilon }))),
            _ => None,
        });
        peeled.unwrap_or((value, None))
    }

    /// Peels a selection of groups of `len`, if there is one and it keeps fours of numbers aligned.
    pub(super) fn columns(&mut self, value: Value, len: usize) -> Columns {
        let peeled = self.peel(value, |op| match op {
            Op::Select { x, start, len: own, stride } if own == len && (start | stride) % 4 == 0 => {
                Some(Columns { of: x, start, step: stride })
            }
            _ => None,
        });
        peeled.unwrap_or(Columns { of: value, start: 0, step: len })
    }

    pub(super) fn heads(&mut self, value: Value, dim: usize) -> Heads {
        let (value, norm) = self.norm(value, dim);
        Heads { columns: self.columns(value, dim), norm }
    }
}
