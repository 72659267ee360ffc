//! Finds the fused operations in a program. A fused operation runs where the last of its operations stood, but for
//! linear layers side by side, which run where the first did. What matches no pattern stays as it is, so any program
//! runs.

use super::graph::{Graph, Match};
use super::{AddNorm, Attention, DeltaNet, FusedOp, Linear, Projection};
use crate::llm::cuda::linear::packing::{projection_starts, stored_dtype};
use crate::llm::op::Op;
use crate::llm::plan::Plan;
use crate::llm::{DeltaRule, Dtype, Function, KvCache, Value};

/// The most numbers in a row that a block holds in its registers.
const MAX_NORM_WIDTH: usize = 8192;
/// The heads of a DeltaNet that `delta_net.cu` takes, the taps of its convolution, and its value heads to a key head.
const DELTA_DIMS: [usize; 3] = [32, 64, 128];
const TAPS: usize = 4;
const MAX_DELTA_GROUP: usize = 6;

/// A program's fused operations in order.
pub(crate) struct Schedule {
    pub(crate) ops: Vec<FusedOp>,
    /// The program's values, and after them those that only fused operations have.
    pub(crate) values: usize,
}

impl Schedule {
    /// `has_kernel_for` tells whether attention over a cache has a fused kernel.
    pub(crate) fn new(plan: &Plan, has_kernel_for: impl Fn(&KvCache) -> bool) -> Self {
        let count = plan.program.nodes.len();
        let mut fuser = Fuser { plan, graph: Graph::new(&plan.program), ops: vec![None; count], values: count };
        for root in (0..count).rev() {
            fuser.find_mixer(root, &has_kernel_for);
        }
        let by_mixers: Vec<bool> = (0..count).map(|index| fuser.graph.is_taken(index)).collect();
        for root in 0..count {
            fuser.find_activated_linear(root);
        }
        for root in 0..count {
            fuser.find_side_by_side(root, &by_mixers);
        }
        for root in 0..count {
            fuser.find_operand(root);
        }
        let ops = fuser.ops.into_iter().zip(&plan.program.nodes).filter_map(|(fused, &node)| match node.op {
            _ if fuser.graph.is_taken(node.out.index) => fused,
            Op::Embed { table, scale } => Some(FusedOp::Embed { table, scale, out: node.out }),
            _ => Some(FusedOp::Unfused(node)),
        });
        let mut ops: Vec<_> = ops.collect();
        allow_split_k(&mut ops, fuser.values);
        Self { ops, values: fuser.values }
    }
}

struct Fuser<'a> {
    plan: &'a Plan,
    graph: Graph<'a>,
    /// Each at the place of an operation.
    ops: Vec<Option<FusedOp>>,
    values: usize,
}

impl Fuser<'_> {
    fn value(&mut self, width: usize) -> Value {
        self.values += 1;
        Value { index: self.values - 1, width }
    }

    fn dtype(&self, projection: &Projection) -> Dtype {
        stored_dtype(self.plan, projection.matrix)
    }

    /// Attention, or a DeltaNet.
    fn find_mixer(&mut self, root: usize, has_kernel_for: impl Fn(&KvCache) -> bool) {
        let tiled = |found: &mut Match<'_>| attention(found, root).filter(|fused| has_kernel_for(&fused.cache));
        let fused = self.graph.attempt(root, |found| tiled(found).map(FusedOp::Attention));
        self.ops[root] =
            fused.or_else(|| self.graph.attempt(root, |found| delta_net(found, root).map(FusedOp::DeltaNet)));
    }

    /// A function of a linear layer, which may be times a second linear layer or another value.
    fn find_activated_linear(&mut self, root: usize) {
        let (plan, node) = (self.plan, self.plan.program.nodes[root]);
        let Op::Map { x, function, factor } = node.op else { return };
        let fused = self.graph.attempt(root, |found| {
            let (input, first) = found.peel(x, |op| projection(op, x))?;
            let is_partner = |(other, second): &(Value, Projection)| {
                other.index == input.index && stored_dtype(plan, second.matrix) == stored_dtype(plan, first.matrix)
            };
            let second = factor.and_then(|factor| found.peel(factor, |op| projection(op, factor).filter(is_partner)));
            let factors = factor.filter(|_| second.is_none()).map(|factor| found.columns(factor, factor.width));
            let projections = [first].into_iter().chain(second.map(|(_, second)| second)).collect();
            let plain = linear(input, projections, node.out, node.in_head);
            Some(FusedOp::Linear(Linear { is_gated: second.is_some(), activation: function, factors, ..plain }))
        });
        self.ops[root] = self.ops[root].take().or(fused);
    }

    /// A linear layer, and beside it the others of the same rows. Only mixers can read columns within wider rows.
    fn find_side_by_side(&mut self, root: usize, by_mixers: &[bool]) {
        let (graph, node) = (&self.graph, self.plan.program.nodes[root]);
        let Some((input, first)) = projection(node.op, node.out).filter(|_| !graph.is_taken(root)) else { return };
        let can_join = |projection: &Projection| {
            let readers = graph.readers(projection.out);
            let is_for_mixers = !readers.is_empty() && readers.iter().all(|&reader| by_mixers[reader]);
            is_for_mixers && !graph.is_taken(projection.out.index) && self.dtype(projection) == self.dtype(&first)
        };
        let all = graph.readers(input).iter().filter_map(|&reader| projection(graph.op(reader), graph.out(reader)));
        let projections: Vec<_> = if can_join(&first) {
            all.map(|(_, projection)| projection).filter(can_join).collect()
        } else {
            vec![first]
        };
        self.graph.extend(|found| projections.iter().for_each(|projection| found.take(projection.out.index)));
        let out = match projections.len() {
            1 => first.out,
            count => self.value(projection_starts(projections.iter().map(|projection| projection.out.width))[count]),
        };
        self.ops[root] = Some(FusedOp::Linear(linear(input, projections, out, node.in_head)));
    }

    /// Lets a linear layer take its rows straight from the fused operation that makes them, or else gives it an
    /// add-and-norm.
    fn find_operand(&mut self, root: usize) {
        let Some(FusedOp::Linear(linear)) = &self.ops[root] else { return };
        let (x, projections) = (linear.operand, linear.projections.clone());
        let is_member = |reader: &usize| projections.iter().any(|projection| projection.out.index == *reader);
        if self.ops[x.index].is_some() && self.graph.readers(x).iter().all(is_member) {
            return;
        }
        let add_norm = self.graph.extend(|found| {
            projections.iter().for_each(|projection| found.take(projection.out.index));
            add_norm(found, x, root)
        });
        let operand = self.value(x.width);
        if let Some(FusedOp::Linear(linear)) = &mut self.ops[root] {
            (linear.add_norm, linear.operand) = (Some(add_norm), operand);
        }
    }
}

/// A linear layer's input, and the rest of it.
fn projection(op: Op, out: Value) -> Option<(Value, Projection)> {
    let Op::Linear { x, matrix, bias } = op else { return None };
    Some((x, Projection { matrix, bias, out }))
}

fn linear(operand: Value, projections: Vec<Projection>, out: Value, in_head: bool) -> Linear {
    let activation = Function::Scale(1.0);
    Linear {
        add_norm: None,
        operand,
        projections,
        is_gated: false,
        activation,
        factors: None,
        out,
        in_head,
        may_split_k: false,
    }
}

fn allow_split_k(ops: &mut [FusedOp], values: usize) {
    let mut reads = vec![0; values];
    ops.iter().flat_map(FusedOp::reads).for_each(|value| reads[value.index] += 1);
    for at in 1..ops.len() {
        if let [FusedOp::Linear(own), FusedOp::Linear(Linear { add_norm: Some(add_norm), in_head: false, .. })] =
            &mut ops[at - 1..=at]
        {
            let is_linear = matches!(own.activation, Function::Scale(_)) && own.projections.len() == 1;
            let feeds_add_norm =
                add_norm.needs_whole_row() && add_norm.x.index == own.out.index && reads[own.out.index] == 1;
            own.may_split_k = is_linear && own.factors.is_none() && feeds_add_norm;
        }
    }
}

/// As much of the making of `x` as can move to the fused operation at `place`.
fn add_norm(found: &mut Match<'_>, x: Value, place: usize) -> AddNorm {
    let can_hold = x.width.is_multiple_of(4) && x.width <= MAX_NORM_WIDTH;
    let (normed, output_norm) = if can_hold { found.norm(x, x.width) } else { (x, None) };
    let ungathered = found.peel(normed, |op| if let Op::GatherLogitsRows { x } = op { Some(x) } else { None });
    let (sum, gathers) = (ungathered.unwrap_or(normed), ungathered.is_some());
    let plain =
        AddNorm { x: sum, branch_norm: None, residual: None, scale: 1.0, new_residual: None, gathers, output_norm };
    // Others may read the sum as well, if they come later and it has all its rows.
    let first_outsider = found.outsiders(sum).min();
    let can_move =
        can_hold && !found.graph.is_taken(sum.index) && first_outsider.is_none_or(|first| first > place && !gathers);
    let (Op::Add { x: residual, y, scale }, true) = (found.graph.op(sum.index), can_move) else { return plain };
    found.take(sum.index);
    let (x, branch_norm) = if y.index == residual.index { (y, None) } else { found.norm(y, y.width) };
    AddNorm { x, branch_norm, residual: Some(residual), scale, new_residual: first_outsider.map(|_| sum), ..plain }
}

/// Attention, with the gate that follows it at once, and with the store if it is the first to read that cache.
fn attention(found: &mut Match<'_>, root: usize) -> Option<Attention> {
    let graph = found.graph;
    let attend = |op| if let Op::Attend { queries, cache, scale } = op { Some((queries, cache, scale)) } else { None };
    let (own, gate) = match graph.op(root) {
        Op::Map { x, function, factor: Some(y) } if y.index + 1 == root => {
            found.peel(y, attend).map(|_| (y.index, Some((x, function))))?
        }
        _ => (root, None),
    };
    let (queries, cache, scale) = attend(graph.op(own))?;
    let dim = cache.head_dim;
    let previous_use = (0..own).rev().find(|&index| match graph.op(index) {
        Op::StoreKv { cache: used, .. } | Op::Attend { cache: used, .. } => used.memory == cache.memory,
        _ => false,
    })?;
    let queries = found.heads(queries, dim);
    let gates = gate.map(|(gates, function)| (found.columns(gates, dim), function));
    let stored = if let Op::StoreKv { keys, values, .. } = graph.op(previous_use) {
        found.take(previous_use);
        Some([keys, values].map(|heads| found.heads(heads, dim)))
    } else {
        None
    };
    Some(Attention { cache, scale, queries, stored, gates, out: graph.out(root) })
}

fn delta_net(found: &mut Match<'_>, root: usize) -> Option<DeltaNet> {
    let graph = found.graph;
    let Op::Map { x: gates, function: gate_activation, factor: Some(normed) } = graph.op(root) else { return None };
    let Op::Norm { x: outputs, .. } = graph.op(normed.index) else { return None };
    let Op::DeltaRule { inputs, a, memory: state } = graph.op(outputs.index) else { return None };
    let DeltaRule { queries, keys, values, dt, beta, key_dim: dim } = inputs;
    let out_norm = found.norm(normed, dim).1?;
    found.peel(outputs, |_| Some(()))?;
    let ((queries, query_norm), (keys, key_norm)) = (found.norm(queries, dim), found.norm(keys, dim));
    let parts = [queries, keys, values].map(|part| found.columns(part, part.width));
    let (activated, key_heads) = (parts[0].of, keys.width / dim);
    let (convolved, activation) = found.peel(activated, |op| match op {
        Op::Map { x, function, factor: None } => Some((x, function)),
        _ => None,
    })?;
    let (mixed, taps, past) = found.peel(convolved, |op| match op {
        Op::Convolve { x, taps, memory } => Some((x, taps, memory)),
        _ => None,
    })?;
    let lie_in_order =
        parts.iter().zip(0..).all(|(part, at)| part.of.index == activated.index && part.start == at * keys.width);
    let has_kernel = DELTA_DIMS.contains(&dim)
        && values.width == dt.width * dim
        && mixed.width == 2 * keys.width + values.width
        && dt.width <= MAX_DELTA_GROUP * key_heads
        && graph.program.vectors[taps.0].len() == TAPS * mixed.width;
    let (norms, activations) = ([query_norm?, key_norm?, out_norm], [activation, gate_activation]);
    let (memories, out) = ([past, state], graph.out(root));
    let net = DeltaNet { mixed, dt, beta, gates, taps, a, norms, activations, memories, dim, key_heads, out };
    (lie_in_order && has_kernel).then_some(net)
}
