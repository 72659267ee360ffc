//! A simple kernel for each operation, for shapes that no fused kernel takes. These never start early.

use super::arguments::{Activation, FunctionCode, PassTables};
use super::launcher::Launcher;
use crate::error::Result;
use crate::llm::kv::{Placement, Ring};
use crate::llm::op::{Node, Op, VectorId};
use crate::llm::{DeltaRule, Dtype, KvCache, MAX_DELTA_KEY, MAX_HEAD};
use crate::runtime::cuda::{Build, Kernel, Ptr, device_types, launch, source};

const THREADS: usize = 128;
const WARPS: usize = THREADS / 32;

/// `KvCache` in `attention.cu`.
#[repr(C)]
struct CacheArgument {
    ring: Ring,
    placement: Placement,
    frequencies: Ptr<u64>,
    pairs: u32,
    gain: f32,
    heads: u32,
    head_dim: u32,
}

/// `DeltaRule` in `recurrent.cu`.
#[repr(C)]
struct DeltaRuleArgument {
    queries: Rows,
    keys: Rows,
    values: Rows,
    dt: Rows,
    beta: Rows,
    a: Ptr<f32>,
    heads: u32,
    key_heads: u32,
    key_dim: u32,
}

device_types!(CacheArgument = "KvCache", DeltaRuleArgument = "DeltaRule");

/// `[rows][width]`. Each kernel that has an output takes it first, and then its width.
type Rows = Ptr<f32>;

pub(super) struct UnfusedKernels {
    rms_norm: Kernel<(Rows, u32, Rows, Ptr<f32>, u32, f32)>,
    activate: Kernel<(Rows, u32, Rows, FunctionCode, f32, Rows)>,
    add: Kernel<(Rows, u32, Rows, Rows, f32)>,
    select: Kernel<(Rows, u32, Rows, u32, u32, u32)>,
    gather: Kernel<(Rows, u32, PassTables, Rows)>,
    store_kv: Kernel<(PassTables, CacheArgument, Rows, Rows)>,
    attend: Kernel<(Rows, u32, PassTables, CacheArgument, Rows, f32)>,
    convolve: Kernel<(Rows, u32, PassTables, Placement, Rows, Ptr<f32>, u32)>,
    delta_rule: Kernel<(Rows, u32, PassTables, Placement, DeltaRuleArgument)>,
}

impl UnfusedKernels {
    pub(super) fn declare(build: &mut Build, kv_dtype: Dtype) -> Self {
        let rowwise = build.module(source!("rowwise.cu"), &[("THREADS", THREADS)]);
        let rms_norm = rowwise.kernel("rms_norm", THREADS, 0);
        let activate = rowwise.kernel("activate", THREADS, 0);
        let add = rowwise.kernel("add_scaled", THREADS, 0);
        let select = rowwise.kernel("select_columns", THREADS, 0);
        let gather = rowwise.kernel("gather_logits_rows", THREADS, 0);
        let constants = [
            ("THREADS", THREADS),
            ("DTYPE", kv_dtype as usize),
            ("MAX_HEAD", MAX_HEAD),
            ("BLOCK_TOKENS", super::BLOCK_TOKENS),
        ];
        let attention = build.module(source!("attention.cu"), &constants);
        let store_kv = attention.kernel("store_kv", THREADS, 0);
        let attend = attention.kernel("attend", THREADS, 0);
        let recurrent =
            build.module(source!("recurrent.cu"), &[("THREADS", THREADS), ("MAX_DELTA_KEY", MAX_DELTA_KEY)]);
        let convolve = recurrent.kernel("convolve", THREADS, 0);
        let delta_rule = recurrent.kernel("delta_rule", THREADS, 0);
        Self { rms_norm, activate, add, select, gather, store_kv, attend, convolve, delta_rule }
    }
}

impl Launcher<'_> {
    pub(super) fn unfused(&self, node: &Node) -> Result<()> {
        let kernels = self.kernels.unfused.as_ref().expect("a model with such an operation has the kernels");
        let (stream, tables) = (&self.backend.stream, self.tables);
        let (out, width) = (self.address(node.out), node.out.width as u32);
        let (rows, chunks) = (self.rows(node.in_head), self.shape.chunks);
        let by_thread = node.out.width.div_ceil(THREADS);
        // SAFETY: see `Launcher`.
        unsafe {
            match node.op {
                Op::Embed { .. } | Op::Linear { .. } => unreachable!("every matrix is packed for a fused kernel"),
                Op::Norm { x, gain, epsilon } => {
                    let len = self.plan.program.vectors[gain.0].len();
                    let grid = [(node.out.width / len).div_ceil(WARPS), rows];
                    launch!(
                        stream,
                        kernels.rms_norm,
                        grid,
                        out,
                        width,
                        self.address(x),
                        self.vector(gain),
                        len as u32,
                        epsilon
                    )
                }
                Op::Map { x, function, factor } => {
                    let factors = factor.map(|factor| self.address(factor)).unwrap_or_default();
                    let Activation { function, parameter } = function.into();
                    launch!(
                        stream,
                        kernels.activate,
                        [by_thread, rows],
                        out,
                        width,
                        self.address(x),
                        function,
                        parameter,
                        factors
                    )
                }
                Op::Add { x, y, scale } => {
                    launch!(stream, kernels.add, [by_thread, rows], out, width, self.address(x), self.address(y), scale)
                }
                Op::Select { x, start, len, stride } => {
                    let [start, len, stride] = [start, len, stride].map(|size| size as u32);
                    launch!(stream, kernels.select, [by_thread, rows], out, width, self.address(x), start, len, stride)
                }
                Op::StoreKv { keys, values, cache } => {
                    let grid = [cache.width().div_ceil(THREADS), rows];
                    let [keys, values] = [keys, values].map(|value| self.address(value));
                    launch!(stream, kernels.store_kv, grid, tables, self.cache_argument(&cache), keys, values)
                }
                Op::Attend { queries, cache, scale } => {
                    let grid = [queries.width / cache.head_dim, rows];
                    let cache = self.cache_argument(&cache);
                    launch!(stream, kernels.attend, grid, out, width, tables, cache, self.address(queries), scale)
                }
                Op::Convolve { x, taps, memory } => {
                    let count = self.plan.program.vectors[taps.0].len() as u32 / width;
                    let (x, taps) = (self.address(x), self.vector(taps));
                    launch!(
                        stream,
                        kernels.convolve,
                        [by_thread, chunks],
                        out,
                        width,
                        tables,
                        self.plan.kv.placements[memory],
                        x,
                        taps,
                        count
                    )
                }
                Op::DeltaRule { inputs, a, memory } => {
                    let grid = [node.out.width.div_ceil(WARPS), chunks];
                    let inputs = self.delta_rule_argument(&inputs, a);
                    launch!(
                        stream,
                        kernels.delta_rule,
                        grid,
                        out,
                        width,
                        tables,
                        self.plan.kv.placements[memory],
                        inputs
                    )
                }
                Op::GatherLogitsRows { x } => {
                    launch!(stream, kernels.gather, [by_thread, rows], out, width, tables, self.address(x))
                }
            }
        }
    }

    fn cache_argument(&self, cache: &KvCache) -> CacheArgument {
        let rope = &self.plan.program.ropes[cache.rope];
        CacheArgument {
            ring: self.plan.ring(cache),
            frequencies: self.backend.ropes[cache.rope].frequencies(),
            pairs: rope.frequencies.len() as u32,
            gain: rope.gain,
            placement: self.plan.kv.placements[cache.memory],
            heads: cache.heads as u32,
            head_dim: cache.head_dim as u32,
        }
    }

    fn delta_rule_argument(&self, inputs: &DeltaRule, a: VectorId) -> DeltaRuleArgument {
        DeltaRuleArgument {
            queries: self.address(inputs.queries),
            keys: self.address(inputs.keys),
            values: self.address(inputs.values),
            dt: self.address(inputs.dt),
            beta: self.address(inputs.beta),
            a: self.vector(a),
            heads: inputs.dt.width as u32,
            key_heads: (inputs.keys.width / inputs.key_dim) as u32,
            key_dim: inputs.key_dim as u32,
        }
    }
}
