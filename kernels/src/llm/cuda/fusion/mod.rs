//! Kernel fusion: a program becomes a few large operations, each of which stands for several of its own.

mod graph;
mod patterns;

pub(super) use self::patterns::Schedule;
use crate::llm::op::{Node, VectorId};
use crate::llm::plan::Plan;
use crate::llm::{Function, KvCache, MatrixId, Value};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub(crate) gain: VectorId,
    pub(crate) epsilon: f32,
}

/// Groups of a value's columns. The first starts at `start`, and each next one `step` further on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Columns {
    pub(crate) of: Value,
    pub(crate) start: usize,
    pub(crate) step: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub(crate) columns: Columns,
    pub(crate) norm: Option<Norm>,
}

/// The residual add and the norms before a linear layer, as `add_norm.cuh` gives them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AddNorm {
    pub(crate) x: Value,
    pub(crate) branch_norm: Option<Norm>,
    pub(crate) residual: Option<Value>,
    pub(crate) scale: f32,
    pub(crate) new_residual: Option<Value>,
    /// Whether it takes only the rows whose logits are wanted.
    pub(crate) gathers: bool,
    pub(crate) output_norm: Option<Norm>,
}

impl AddNorm {
    /// Whether a block holds the whole row in its registers.
    pub(crate) fn needs_whole_row(&self) -> bool {
        self.residual.is_some() || self.output_norm.is_some()
    }
}

/// One of the matrices that a linear layer multiplies the same rows by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Projection {
    pub(crate) matrix: MatrixId,
    pub(crate) bias: Option<VectorId>,
    pub(crate) out: Value,
}

#[derive(Clone, Debug)]
pub(crate) struct Linear {
    /// It makes the operand, unless an earlier fused operation has.
    pub(crate) add_norm: Option<AddNorm>,
    pub(crate) operand: Value,
    pub(crate) projections: Vec<Projection>,
    /// Whether the second projection's outputs multiply the activation of the first's. If not, they lie side by side.
    pub(crate) is_gated: bool,
    pub(crate) activation: Function,
    pub(crate) factors: Option<Columns>,
    pub(crate) out: Value,
    pub(crate) in_head: bool,
    /// Whether `out` may be left as the partial sums of split-K, since only the next operation's add-and-norm reads it.
    pub(crate) may_split_k: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    pub(crate) cache: KvCache,
    pub(crate) scale: f32,
    pub(crate) queries: Heads,
    /// The keys and values, unless an earlier fused operation stores them.
    pub(crate) stored: Option<[Heads; 2]>,
    pub(crate) gates: Option<(Columns, Function)>,
    pub(crate) out: Value,
}

/// As `DeltaNet` in `delta_net.cu`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeltaNet {
    pub(crate) mixed: Value,
    pub(crate) dt: Value,
    pub(crate) beta: Value,
    pub(crate) gates: Value,
    pub(crate) taps: VectorId,
    pub(crate) a: VectorId,
    /// Of queries, keys and outputs.
    pub(crate) norms: [Norm; 3],
    /// Of the convolution and of the gates.
    pub(crate) activations: [Function; 2],
    /// The convolution's past, and the state.
    pub(crate) memories: [usize; 2],
    pub(crate) dim: usize,
    pub(crate) key_heads: usize,
    pub(crate) out: Value,
}

#[derive(Clone, Debug)]
pub(crate) enum FusedOp {
    Embed {
        table: MatrixId,
        scale: f32,
        out: Value,
    },
    Linear(Linear),
    Attention(Attention),
    DeltaNet(DeltaNet),
    /// An operation that no fused kernel takes.
    Unfused(Node),
}

impl FusedOp {
    /// What a profiler calls it.
    pub(crate) fn name<'a>(&self, plan: &'a Plan) -> &'a str {
        match self {
            Self::Embed { .. } => "embedding",
            Self::Linear(linear) => &plan.program.matrices[linear.projections[0].matrix.0].name,
            Self::Attention(_) => "attention",
            Self::DeltaNet(_) => "DeltaNet",
            Self::Unfused(_) => "unfused",
        }
    }

    pub(crate) fn in_head(&self) -> bool {
        matches!(self, Self::Linear(Linear { in_head: true, .. }) | Self::Unfused(Node { in_head: true, .. }))
    }

    pub(crate) fn reads(&self) -> Vec<Value> {
        match self {
            Self::Embed { .. } => Vec::new(),
            Self::Linear(Linear { add_norm, operand, factors, .. }) => {
                let blended = add_norm.iter().flat_map(|add_norm| [Some(add_norm.x), add_norm.residual]).flatten();
                blended.chain([*operand]).chain(factors.map(|factors| factors.of)).collect()
            }
            Self::Attention(Attention { queries, stored, gates, .. }) => {
                let heads = stored.iter().flatten().chain([queries]).map(|heads| heads.columns.of);
                heads.chain(gates.map(|(gates, _)| gates.of)).collect()
            }
            Self::DeltaNet(net) => vec![net.mixed, net.dt, net.beta, net.gates],
            Self::Unfused(node) => node.op.inputs(),
        }
    }

    pub(crate) fn writes(&self) -> Vec<Value> {
        match self {
            Self::Embed { out, .. }
            | Self::Attention(Attention { out, .. })
            | Self::DeltaNet(DeltaNet { out, .. })
            | Self::Unfused(Node { out, .. }) => vec![*out],
            Self::Linear(Linear { add_norm, operand, out, .. }) => add_norm
                .iter()
                .flat_map(|add_norm| [Some(*operand), add_norm.new_residual])
                .flatten()
                .chain([*out])
                .collect(),
        }
    }
}
