//! The operations that every family is made of.

/// An activation, `[rows][width]` in `f32`. One operation writes it, and later ones only read it.
#[derive(Clone, Copy, Debug)]
pub struct Value {
    pub(crate) index: usize,
    pub(crate) width: usize,
}

impl Value {
    /// The numbers in each of its rows.
    pub fn width(self) -> usize {
        self.width
    }
}

/// A matrix of a program.
#[derive(Clone, Copy, Debug)]
pub struct MatrixId(pub(crate) usize);

/// A short array of `f32` constants in a program.
#[derive(Clone, Copy, Debug)]
pub(crate) struct VectorId(pub(crate) usize);

/// Rotary position embeddings (RoPE) in the half-split layout: of a head's first `2n` numbers, `i` rotates with `i +
/// n`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// For each pair, its angle per position in units of 2⁻⁶⁴ turns. Products with a position wrap exactly, so
    /// the angle is as precise at the billionth token as at the first.
    pub(crate) frequencies: Vec<u64>,
    pub(crate) gain: f32,
}

impl Rope {
    /// Takes each pair's radians per position, and a gain on the numbers that rotate.
    pub fn new(frequencies: impl IntoIterator<Item = f64>, gain: f32) -> Self {
        let turns = |radians: f64| ((radians / std::f64::consts::TAU).rem_euclid(1.0) * 2f64.powi(64)) as u64;
        Self { frequencies: frequencies.into_iter().map(turns).collect(), gain }
    }
}

/// One layer's KV cache: each sequence's keys after RoPE, and its values, `[places][keys, values][heads][head_dim]`.
#[derive(Clone, Copy, Debug)]
pub struct KvCache {
    pub(crate) memory: usize,
    pub(crate) heads: usize,
    pub(crate) head_dim: usize,
    /// A token sees only this many tokens, itself included.
    pub(crate) window: Option<usize>,
    pub(crate) rope: usize,
}

impl KvCache {
    /// The numbers in one token's keys, or in its values.
    pub(crate) fn width(&self) -> usize {
        self.heads * self.head_dim
    }
}

/// What a sequence keeps from one pass to the next. It starts as zeros.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Memory {
    KvCache(KvCache),
    /// This many `f32`.
    State(usize),
}

/// An activation function, or another function of one number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    /// `x · sigmoid(x)`.
    Silu,
    /// GELU by the error function.
    Gelu,
    /// GELU by its tanh approximation.
    GeluTanh,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x`, held within ± the limit.
    Clamp(f32),
    /// `cap · tanh(x / cap)`.
    SoftCap(f32),
    /// `x` times the factor.
    Scale(f32),
}

/// The inputs of the gated delta rule. For each value head, with a state `S` of `[value_dim][key_dim]`:
///
/// ```text
/// S ← S · exp(−A · softplus(dt))
/// S ← S + sigmoid(beta) · (value − S key) keyᵀ
/// output = S query
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    /// `[key heads][key_dim]`. Neighbouring value heads share a key head.
    pub queries: Value,
    /// `[key heads][key_dim]`.
    pub keys: Value,
    /// `[value heads][value_dim]`.
    pub values: Value,
    /// `[value heads]`.
    pub dt: Value,
    /// `[value heads]`.
    pub beta: Value,
    /// The numbers in a key head.
    pub key_dim: usize,
}

/// One operation. The methods of `Program` that add them say what each computes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Embed { table: MatrixId, scale: f32 },
    Linear { x: Value, matrix: MatrixId, bias: Option<VectorId> },
    Norm { x: Value, gain: VectorId, epsilon: f32 },
    Map { x: Value, function: Function, factor: Option<Value> },
    Add { x: Value, y: Value, scale: f32 },
    Select { x: Value, start: usize, len: usize, stride: usize },
    StoreKv { keys: Value, values: Value, cache: KvCache },
    Attend { queries: Value, cache: KvCache, scale: f32 },
    Convolve { x: Value, taps: VectorId, memory: usize },
    DeltaRule { inputs: DeltaRule, a: VectorId, memory: usize },
    GatherLogitsRows { x: Value },
}

impl Op {
    pub(crate) fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed { .. } => Vec::new(),
            Self::Linear { x, .. }
            | Self::Norm { x, .. }
            | Self::Select { x, .. }
            | Self::Attend { queries: x, .. }
            | Self::Convolve { x, .. }
            | Self::GatherLogitsRows { x } => vec![x],
            Self::Map { x, factor, .. } => [x].into_iter().chain(factor).collect(),
            Self::Add { x, y, .. } | Self::StoreKv { keys: x, values: y, .. } => vec![x, y],
            Self::DeltaRule { inputs: DeltaRule { queries, keys, values, dt, beta, .. }, .. } => {
                vec![queries, keys, values, dt, beta]
            }
        }
    }
}

/// An operation with the value that it writes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    pub(crate) op: Op,
    pub(crate) out: Value,
    /// Whether it belongs to the head, which runs only on the rows whose logits are wanted.
    pub(crate) in_head: bool,
}
