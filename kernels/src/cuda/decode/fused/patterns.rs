//! Finds the steps in a program. A step runs where the last of its operations stood, but for products side by side,
//! which run where the first did. What matches no pattern stays as it is, so any program runs.

use super::graph::{Graph, Match};
use super::packs::{member_starts, stored_dtype};
use super::steps::{Attention, Blend, DeltaNet, Member, Product, Step};
use crate::decode::op::Op;
use crate::decode::plan::Plan;
use crate::decode::{Cache, Delta, Dtype, Function, Value};

/// The most numbers in a row that a block holds in its registers.
const MOST_BLENDED: usize = 8192;
/// The heads of a DeltaNet that `delta_net.cu` takes, the taps of its convolution, and its value heads to a key head.
const DELTA_DIMS: [usize; 3] = [32, 64, 128];
const TAPS: usize = 4;
const MOST_DELTA_GROUP: usize = 6;

/// A program's steps in order.
pub(super) struct Schedule {
    pub(super) steps: Vec<Step>,
    /// The program's values, and after them those that only steps have.
    pub(super) values: usize,
}

impl Schedule {
    /// `is_tiled` tells whether attention over a cache has a fused kernel.
    pub(super) fn new(plan: &Plan, is_tiled: impl Fn(&Cache) -> bool) -> Self {
        let count = plan.program.nodes.len();
        let mut finder = Finder { plan, graph: Graph::new(&plan.program), steps: vec![None; count], values: count };
        (0..count).rev().for_each(|root| finder.find_mixer(root, &is_tiled));
        let by_mixers: Vec<bool> = (0..count).map(|index| finder.graph.is_taken(index)).collect();
        (0..count).for_each(|root| finder.find_activated_product(root));
        (0..count).for_each(|root| finder.find_products(root, &by_mixers));
        (0..count).for_each(|root| finder.find_operand(root));
        let steps = finder.steps.into_iter().zip(&plan.program.nodes).filter_map(|(step, &node)| match node.op {
            _ if finder.graph.is_taken(node.out.index) => step,
            Op::Embed { table, scale } => Some(Step::Embed { table, scale, out: node.out }),
            _ => Some(Step::Plain(node)),
        });
        let mut steps: Vec<_> = steps.collect();
        allow_splits(&mut steps, finder.values);
        Self { steps, values: finder.values }
    }
}

struct Finder<'a> {
    plan: &'a Plan,
    graph: Graph<'a>,
    /// Each at the place of an operation.
    steps: Vec<Option<Step>>,
    values: usize,
}

impl Finder<'_> {
    fn value(&mut self, width: usize) -> Value {
        self.values += 1;
        Value { index: self.values - 1, width }
    }

    fn dtype(&self, member: &Member) -> Dtype {
        stored_dtype(self.plan, member.matrix)
    }

    /// Attention, or a DeltaNet.
    fn find_mixer(&mut self, root: usize, is_tiled: impl Fn(&Cache) -> bool) {
        let tiled = |found: &mut Match<'_>| attention(found, root).filter(|step| is_tiled(&step.cache));
        let step = self.graph.attempt(root, |found| tiled(found).map(Step::Attention));
        self.steps[root] =
            step.or_else(|| self.graph.attempt(root, |found| delta_net(found, root).map(Step::DeltaNet)));
    }

    /// A function of a product, which may be times a second product or another value.
    fn find_activated_product(&mut self, root: usize) {
        let (plan, node) = (self.plan, self.plan.program.nodes[root]);
        let Op::Map { x, function, times } = node.op else { return };
        let step = self.graph.attempt(root, |found| {
            let (input, first) = found.peel(x, |op| member(op, x))?;
            let is_twin = |(other, second): &(Value, Member)| {
                other.index == input.index && stored_dtype(plan, second.matrix) == stored_dtype(plan, first.matrix)
            };
            let second = times.and_then(|times| found.peel(times, |op| member(op, times).filter(is_twin)));
            let factors = times.filter(|_| second.is_none()).map(|times| found.columns(times, times.width));
            let members = [first].into_iter().chain(second.map(|(_, second)| second)).collect();
            let plain = product(input, members, node.out, node.picked);
            Some(Step::Product(Product { is_gated: second.is_some(), activation: function, factors, ..plain }))
        });
        self.steps[root] = self.steps[root].take().or(step);
    }

    /// A product, and beside it the others of the same rows. Only mixers can read columns within wider rows.
    fn find_products(&mut self, root: usize, by_mixers: &[bool]) {
        let (graph, node) = (&self.graph, self.plan.program.nodes[root]);
        let Some((input, first)) = member(node.op, node.out).filter(|_| !graph.is_taken(root)) else { return };
        let can_join = |member: &Member| {
            let readers = graph.readers(member.out);
            let is_for_mixers = !readers.is_empty() && readers.iter().all(|&reader| by_mixers[reader]);
            is_for_mixers && !graph.is_taken(member.out.index) && self.dtype(member) == self.dtype(&first)
        };
        let all = graph.readers(input).iter().filter_map(|&reader| member(graph.op(reader), graph.out(reader)));
        let members: Vec<_> =
            if can_join(&first) { all.map(|(_, member)| member).filter(can_join).collect() } else { vec![first] };
        self.graph.extend(|found| members.iter().for_each(|member| found.take(member.out.index)));
        let out = match members.len() {
            1 => first.out,
            count => self.value(member_starts(members.iter().map(|member| member.out.width))[count]),
        };
        self.steps[root] = Some(Step::Product(product(input, members, out, node.picked)));
    }

    /// Lets a product take its rows straight from the step that makes them, or else gives it a blend.
    fn find_operand(&mut self, root: usize) {
        let Some(Step::Product(product)) = &self.steps[root] else { return };
        let (x, members) = (product.operand, product.members.clone());
        let is_member = |reader: &usize| members.iter().any(|member| member.out.index == *reader);
        if self.steps[x.index].is_some() && self.graph.readers(x).iter().all(is_member) {
            return;
        }
        let blend = self.graph.extend(|found| {
            members.iter().for_each(|member| found.take(member.out.index));
            blend(found, x, root)
        });
        let operand = self.value(x.width);
        if let Some(Step::Product(product)) = &mut self.steps[root] {
            (product.blend, product.operand) = (Some(blend), operand);
        }
    }
}

/// A product's input, and the rest of it.
fn member(op: Op, out: Value) -> Option<(Value, Member)> {
    let Op::Product { x, matrix, bias } = op else { return None };
    Some((x, Member { matrix, bias, out }))
}

fn product(operand: Value, members: Vec<Member>, out: Value, picked: bool) -> Product {
    let activation = Function::Scale(1.0);
    Product { blend: None, operand, members, is_gated: false, activation, factors: None, out, picked, may_split: false }
}

fn allow_splits(steps: &mut [Step], values: usize) {
    let mut reads = vec![0; values];
    steps.iter().flat_map(Step::reads).for_each(|value| reads[value.index] += 1);
    for at in 1..steps.len() {
        if let [Step::Product(own), Step::Product(Product { blend: Some(blend), picked: false, .. })] =
            &mut steps[at - 1..=at]
        {
            let is_linear = matches!(own.activation, Function::Scale(_)) && own.members.len() == 1;
            let is_blended = blend.is_held() && blend.x.index == own.out.index && reads[own.out.index] == 1;
            own.may_split = is_linear && own.factors.is_none() && is_blended;
        }
    }
}

/// As much of the making of `x` as can move to the step at `place`.
fn blend(found: &mut Match<'_>, x: Value, place: usize) -> Blend {
    let can_hold = x.width.is_multiple_of(4) && x.width <= MOST_BLENDED;
    let (normed, outer) = if can_hold { found.norm(x, x.width) } else { (x, None) };
    let unpicked = found.peel(normed, |op| if let Op::Pick { x } = op { Some(x) } else { None });
    let (sum, picks) = (unpicked.unwrap_or(normed), unpicked.is_some());
    let plain = Blend { x: sum, inner: None, residual: None, scale: 1.0, kept: None, picks, outer };
    // Others may read the sum as well, if they come later and it has all its rows.
    let first_outsider = found.outsiders(sum).min();
    let can_move =
        can_hold && !found.graph.is_taken(sum.index) && first_outsider.is_none_or(|first| first > place && !picks);
    let (Op::Add { x: residual, y, scale }, true) = (found.graph.op(sum.index), can_move) else { return plain };
    found.take(sum.index);
    let (x, inner) = if y.index == residual.index { (y, None) } else { found.norm(y, y.width) };
    Blend { x, inner, residual: Some(residual), scale, kept: first_outsider.map(|_| sum), ..plain }
}

/// Attention, with the gate that follows it at once, and with the store if it is the first to read that cache.
fn attention(found: &mut Match<'_>, root: usize) -> Option<Attention> {
    let graph = found.graph;
    let attend = |op| if let Op::Attend { queries, cache, scale } = op { Some((queries, cache, scale)) } else { None };
    let (own, gate) = match graph.op(root) {
        Op::Map { x, function, times: Some(y) } if y.index + 1 == root => {
            found.peel(y, attend).map(|_| (y.index, Some((x, function))))?
        }
        _ => (root, None),
    };
    let (queries, cache, scale) = attend(graph.op(own))?;
    let dim = cache.head_dim;
    let previous_use = (0..own).rev().find(|&index| match graph.op(index) {
        Op::Store { cache: used, .. } | Op::Attend { cache: used, .. } => used.memory == cache.memory,
        _ => false,
    })?;
    let queries = found.heads(queries, dim);
    let gates = gate.map(|(gates, function)| (found.columns(gates, dim), function));
    let stored = if let Op::Store { keys, values, .. } = graph.op(previous_use) {
        found.take(previous_use);
        Some([keys, values].map(|heads| found.heads(heads, dim)))
    } else {
        None
    };
    Some(Attention { cache, scale, queries, stored, gates, out: graph.out(root) })
}

fn delta_net(found: &mut Match<'_>, root: usize) -> Option<DeltaNet> {
    let graph = found.graph;
    let Op::Map { x: gates, function: gate_activation, times: Some(normed) } = graph.op(root) else { return None };
    let Op::Norm { x: answers, .. } = graph.op(normed.index) else { return None };
    let Op::Delta { inputs, rates, memory: state } = graph.op(answers.index) else { return None };
    let Delta { queries, keys, values, times, strengths, key_dim: dim } = inputs;
    let answer_norm = found.norm(normed, dim).1?;
    found.peel(answers, |_| Some(()))?;
    let ((queries, query_norm), (keys, key_norm)) = (found.norm(queries, dim), found.norm(keys, dim));
    let parts = [queries, keys, values].map(|part| found.columns(part, part.width));
    let (activated, key_heads) = (parts[0].of, keys.width / dim);
    let (convolved, activation) = found.peel(activated, |op| match op {
        Op::Map { x, function, times: None } => Some((x, function)),
        _ => None,
    })?;
    let (mixed, taps, past) = found.peel(convolved, |op| match op {
        Op::Convolve { x, taps, memory } => Some((x, taps, memory)),
        _ => None,
    })?;
    let lie_in_order =
        parts.iter().zip(0..).all(|(part, at)| part.of.index == activated.index && part.start == at * keys.width);
    let has_kernel = DELTA_DIMS.contains(&dim)
        && values.width == times.width * dim
        && mixed.width == 2 * keys.width + values.width
        && times.width <= MOST_DELTA_GROUP * key_heads
        && graph.program.vectors[taps.0].len() == TAPS * mixed.width;
    let (norms, activations) = ([query_norm?, key_norm?, answer_norm], [activation, gate_activation]);
    let (memories, out) = ([past, state], graph.out(root));
    let net =
        DeltaNet { mixed, times, strengths, gates, taps, rates, norms, activations, memories, dim, key_heads, out };
    (lie_in_order && has_kernel).then_some(net)
}
