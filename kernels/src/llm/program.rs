//! Builds the list of operations that makes a model.
//!
//! The kernels trust the shapes that are asserted here. A family checks its config first, so none can fail on input.

use std::collections::BTreeMap;

use super::Dtype;
use super::matrix::Matrix;
use super::op::{DeltaRule, Function, KvCache, MatrixId, Memory, Node, Op, Rope, Value, VectorId};

/// The most numbers in a row, and so the largest vocabulary.
pub const MAX_WIDTH: usize = 1 << 20;
/// The most numbers in an attention head.
pub const MAX_HEAD: usize = 1024;
/// The most numbers in a key head of the delta rule.
pub const MAX_DELTA_KEY: usize = 256;

/// A model as operations in order. The last one gives the logits.
#[derive(Default)]
pub struct Program {
    pub(crate) nodes: Vec<Node>,
    pub(crate) matrices: Vec<Matrix>,
    pub(crate) vectors: Vec<Vec<f32>>,
    pub(crate) ropes: Vec<Rope>,
    pub(crate) memories: Vec<Memory>,
    /// The scale of each matrix that is tuned, by its index.
    pub(crate) tuned: BTreeMap<usize, f32>,
}

impl Program {
    /// Adds a matrix, which any number of operations may use.
    pub fn matrix(&mut self, matrix: Matrix) -> MatrixId {
        assert!([matrix.rows, matrix.columns].iter().all(|side| (1..=MAX_WIDTH).contains(side)));
        MatrixId(push(&mut self.matrices, matrix))
    }

    /// Its matrices, with their ids.
    pub fn matrices(&self) -> impl Iterator<Item = (MatrixId, &Matrix)> {
        self.matrices.iter().enumerate().map(|(index, matrix)| (MatrixId(index), matrix))
    }

    /// Lets members perturb a matrix and updates move it, in proportion to `scale`. It then runs in `dtype`.
    pub fn tune(&mut self, matrix: MatrixId, scale: f32, dtype: Dtype) {
        assert!(scale >= 0.0 && scale.is_finite());
        self.tuned.insert(matrix.0, scale);
        self.matrices[matrix.0].dtype = dtype;
    }

    pub(crate) fn logits(&self) -> Value {
        self.nodes[self.nodes.len() - 1].out
    }

    /// The table's row for each token's id, times `scale`.
    pub fn embed(&mut self, table: MatrixId, scale: f32) -> Value {
        self.node(Op::Embed { table, scale }, self.matrices[table.0].columns)
    }

    /// `matrix · x + bias`.
    pub fn matmul(&mut self, x: Value, matrix: MatrixId, bias: Option<Vec<f32>>) -> Value {
        let Matrix { rows, columns, .. } = self.matrices[matrix.0];
        assert!(x.width == columns && bias.as_ref().is_none_or(|bias| bias.len() == rows));
        let bias = bias.map(|bias| self.vector(bias));
        self.node(Op::Linear { x, matrix, bias }, rows)
    }

    /// `gain · x / √(mean(x²) + epsilon)`, on each group of numbers as long as `gain`.
    pub fn norm(&mut self, x: Value, gain: Vec<f32>, epsilon: f32) -> Value {
        assert!(x.width.is_multiple_of(gain.len()));
        let gain = self.vector(gain);
        self.node(Op::Norm { x, gain, epsilon }, x.width)
    }

    /// `function(x)`.
    pub fn map(&mut self, x: Value, function: Function) -> Value {
        self.node(Op::Map { x, function, factor: None }, x.width)
    }

    /// `function(gate) · x`.
    pub fn gate(&mut self, gate: Value, function: Function, x: Value) -> Value {
        assert_eq!(gate.width, x.width);
        self.node(Op::Map { x: gate, function, factor: Some(x) }, x.width)
    }

    /// `(x + y) · scale`.
    pub fn add(&mut self, x: Value, y: Value, scale: f32) -> Value {
        assert_eq!(x.width, y.width);
        self.node(Op::Add { x, y, scale }, x.width)
    }

    /// Of each `stride` numbers, the `len` from `start` on.
    pub fn select(&mut self, x: Value, start: usize, len: usize, stride: usize) -> Value {
        assert!(len > 0 && start + len <= stride && x.width.is_multiple_of(stride));
        self.node(Op::Select { x, start, len, stride }, x.width / stride * len)
    }

    /// Applies RoPE to the keys, and keeps them with the values in a new KV cache.
    pub fn store_kv(
        &mut self,
        [keys, values]: [Value; 2],
        head_dim: usize,
        rope: &Rope,
        window: Option<usize>,
    ) -> KvCache {
        assert!(keys.width == values.width && keys.width.is_multiple_of(head_dim) && window != Some(0));
        assert!((2 * rope.frequencies.len()..=MAX_HEAD).contains(&head_dim));
        let known = self.ropes.iter().position(|known| known == rope);
        let rope = known.unwrap_or_else(|| push(&mut self.ropes, rope.clone()));
        let cache = KvCache { memory: self.memories.len(), heads: keys.width / head_dim, head_dim, window, rope };
        self.memories.push(Memory::KvCache(cache));
        self.node(Op::StoreKv { keys, values, cache }, 0);
        cache
    }

    /// Applies RoPE to the queries, and attends causally with scores times `scale`. Neighbouring heads share a head of
    /// the cache.
    pub fn attend(&mut self, queries: Value, cache: KvCache, scale: f32) -> Value {
        assert!(queries.width.is_multiple_of(cache.width()));
        self.node(Op::Attend { queries, cache, scale }, queries.width)
    }

    /// Convolves each channel with its own past. `taps` is `[channels][taps]`, the oldest first.
    pub fn convolve(&mut self, x: Value, taps: Vec<f32>) -> Value {
        assert!(!taps.is_empty() && taps.len().is_multiple_of(x.width));
        let memory = push(&mut self.memories, Memory::State(taps.len() - x.width));
        let taps = self.vector(taps);
        self.node(Op::Convolve { x, taps, memory }, x.width)
    }

    /// The gated delta rule, with each value head's rate of decay `A`.
    pub fn delta_rule(&mut self, inputs: DeltaRule, a: Vec<f32>) -> Value {
        let DeltaRule { queries, keys, values, dt, beta, key_dim } = inputs;
        assert!(key_dim <= MAX_DELTA_KEY && queries.width == keys.width && keys.width.is_multiple_of(key_dim));
        assert!([dt.width, beta.width] == [a.len(); 2] && values.width.is_multiple_of(a.len()));
        assert!(a.len().is_multiple_of(keys.width / key_dim));
        let memory = push(&mut self.memories, Memory::State(values.width * key_dim));
        let a = self.vector(a);
        self.node(Op::DeltaRule { inputs, a, memory }, values.width)
    }

    /// Keeps only the rows whose logits are wanted. What follows is the head, and must treat each row alone.
    pub fn gather_logits_rows(&mut self, x: Value) -> Value {
        self.node(Op::GatherLogitsRows { x }, x.width)
    }

    /// The format of the first matrix, which in every family is the table of embeddings. For int8 it is the format
    /// that the table was stored in, so a cache can always take it.
    pub fn dtype(&self) -> Dtype {
        let Matrix { dtype, values, .. } = &self.matrices[0];
        if *dtype == Dtype::Int8 { values.dtype() } else { *dtype }
    }

    fn vector(&mut self, vector: Vec<f32>) -> VectorId {
        VectorId(push(&mut self.vectors, vector))
    }

    fn node(&mut self, op: Op, width: usize) -> Value {
        let in_head = self.nodes.last().is_some_and(|last| last.in_head);
        let is_rowwise = matches!(op, Op::Linear { .. } | Op::Norm { .. } | Op::Map { .. } | Op::Add { .. });
        assert!(is_rowwise || !in_head);
        assert!(op.inputs().iter().all(|input| self.nodes[input.index].in_head == in_head));
        let out = Value { index: self.nodes.len(), width };
        self.nodes.push(Node { op, out, in_head: in_head || matches!(op, Op::GatherLogitsRows { .. }) });
        out
    }
}

fn push<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}
