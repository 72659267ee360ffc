//! What a program becomes: a few large steps, each of which stands for several of its operations.

use crate::decode::op::{Node, VectorId};
use crate::decode::{Cache, Function, MatrixId, Value};

#[derive(Clone, Copy, Debug)]
pub(super) struct Norm {
    pub(super) gain: VectorId,
    pub(super) epsilon: f32,
}

/// Groups of a value's columns. The first starts at `start`, and each next one `step` further on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Columns {
    pub(super) of: Value,
    pub(super) start: usize,
    pub(super) step: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    pub(super) columns: Columns,
    pub(super) norm: Option<Norm>,
}

/// The work before a product, as `blend.cuh` gives it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blend {
    pub(super) x: Value,
    pub(super) inner: Option<Norm>,
    pub(super) residual: Option<Value>,
    pub(super) scale: f32,
    pub(super) kept: Option<Value>,
    /// Whether it takes only the picked rows of its inputs.
    pub(super) picks: bool,
    pub(super) outer: Option<Norm>,
}

impl Blend {
    /// Whether a block holds the whole row in its registers.
    pub(super) fn is_held(&self) -> bool {
        self.residual.is_some() || self.outer.is_some()
    }
}

/// One of the matrices that a product multiplies the same rows by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Member {
    pub(super) matrix: MatrixId,
    pub(super) bias: Option<VectorId>,
    pub(super) out: Value,
}

#[derive(Clone, Debug)]
pub(super) struct Product {
    /// It makes the operand, unless an earlier step has.
    pub(super) blend: Option<Blend>,
    pub(super) operand: Value,
    pub(super) members: Vec<Member>,
    /// Whether the second member's outputs multiply the activation of the first's. If not, they lie side by side.
    pub(super) is_gated: bool,
    pub(super) activation: Function,
    pub(super) factors: Option<Columns>,
    pub(super) out: Value,
    pub(super) picked: bool,
    /// Whether `out` may be left as several partial sums, since only the next step's blend reads it.
    pub(super) may_split: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Attention {
    pub(super) cache: Cache,
    pub(super) scale: f32,
    pub(super) queries: Heads,
    /// The keys and values, unless an earlier step stores them.
    pub(super) stored: Option<[Heads; 2]>,
    pub(super) gates: Option<(Columns, Function)>,
    pub(super) out: Value,
}

/// As `DeltaNet` in `delta_net.cu`.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeltaNet {
    pub(super) mixed: Value,
    pub(super) times: Value,
    pub(super) strengths: Value,
    pub(super) gates: Value,
    pub(super) taps: VectorId,
    pub(super) rates: VectorId,
    /// Of queries, keys and answers.
    pub(super) norms: [Norm; 3],
    /// Of the convolution and of the gates.
    pub(super) activations: [Function; 2],
    /// The convolution's past, and the state.
    pub(super) memories: [usize; 2],
    pub(super) dim: usize,
    pub(super) key_heads: usize,
    pub(super) out: Value,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    Embed {
        table: MatrixId,
        scale: f32,
        out: Value,
    },
    Product(Product),
    Attention(Attention),
    DeltaNet(DeltaNet),
    /// An operation that no fused kernel takes.
    Plain(Node),
}

impl Step {
    pub(super) fn is_picked(&self) -> bool {
        matches!(self, Self::Product(Product { picked: true, .. }) | Self::Plain(Node { picked: true, .. }))
    }

    pub(super) fn reads(&self) -> Vec<Value> {
        match self {
            Self::Embed { .. } => Vec::new(),
            Self::Product(Product { blend, operand, factors, .. }) => {
                let blended = blend.iter().flat_map(|blend| [Some(blend.x), blend.residual]).flatten();
                blended.chain([*operand]).chain(factors.map(|factors| factors.of)).collect()
            }
            Self::Attention(Attention { queries, stored, gates, .. }) => {
                let heads = stored.iter().flatten().chain([queries]).map(|heads| heads.columns.of);
                heads.chain(gates.map(|(gates, _)| gates.of)).collect()
            }
            Self::DeltaNet(net) => vec![net.mixed, net.times, net.strengths, net.gates],
            Self::Plain(node) => node.op.inputs(),
        }
    }

    pub(super) fn writes(&self) -> Vec<Value> {
        match self {
            Self::Embed { out, .. }
            | Self::Attention(Attention { out, .. })
            | Self::DeltaNet(DeltaNet { out, .. })
            | Self::Plain(Node { out, .. }) => vec![*out],
            Self::Product(Product { blend, operand, out, .. }) => {
                blend.iter().flat_map(|blend| [Some(*operand), blend.kept]).flatten().chain([*out]).collect()
            }
        }
    }
}
