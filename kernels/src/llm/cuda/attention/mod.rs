//! Fused attention. A small decoding batch splits each sequence's KV cache among blocks, to fill the GPU. Prefill and
//! large batches use FlashAttention, which is also batch-invariant.

mod flash;
mod split_kv;

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream};

use self::flash::FlashKernels;
use self::split_kv::SplitKvKernels;
use super::BLOCK_TOKENS;
use super::arguments::{Activation, InputRows, Norm, OutputRows};
use super::fusion::{Attention, FusedOp, Heads};
use super::kernels::Needs;
use super::launcher::Launcher;
use super::memory::{allocate, upload};
use crate::error::Result;
use crate::llm::kv::{Placement, Ring};
use crate::llm::plan::Plan;
use crate::llm::{Dtype, KvCache, Rope};
use crate::runtime::cuda::{Build, Limits, Ptr, device_types, launch};

const MAX_DIM: usize = 512;
/// With this many KV heads of a batch for each multiprocessor, one warp to a head keeps the memory busy.
const FLASH_HEADS_PER_MULTIPROCESSOR: usize = 4;

pub(super) fn has_kernel(plan: &Plan, cache: &KvCache, limits: &Limits) -> bool {
    let (dim, kv_dtype) = (cache.head_dim, plan.capacity.kv_dtype);
    dim.is_multiple_of(16)
        && dim <= MAX_DIM
        && plan.program.ropes[cache.rope].frequencies.len().is_multiple_of(4)
        && flash::Geometry::new(dim, kv_dtype, limits).is_some()
        && split_kv::Geometry::new(dim, kv_dtype, limits).is_some()
}

/// The `f32` that one kernel hands to the next: the queries after RoPE, or the splits' partial outputs.
pub(super) fn scratch_len(plan: &Plan, attention: &Attention, limits: &Limits) -> usize {
    let queries = plan.sizes.rows * flash::query_versions(plan.capacity.sinks) * attention.out.width;
    (queries * plan.capacity.kv_dtype.bytes() / size_of::<f32>())
        .max(split_kv::scratch_len(attention.cache.head_dim, limits))
}

/// What `heads.cuh` needs.
fn head_constants(dim: usize, kv_dtype: Dtype, subwarp: usize) -> Vec<(&'static str, usize)> {
    vec![("DIM", dim), ("DTYPE", kv_dtype as usize), ("BLOCK_TOKENS", BLOCK_TOKENS), ("SUBWARP", subwarp)]
}

/// One RoPE on the device.
pub(super) struct RopeTable {
    frequencies: CudaSlice<u64>,
    /// The cosines and sines of the rows of this pass, which every layer shares.
    angles: CudaSlice<[f32; 2]>,
}

impl RopeTable {
    pub(super) fn new(stream: &Arc<CudaStream>, rope: &Rope, rows: usize) -> Result<Self> {
        let angles = allocate(stream, rows * 2 * rope.frequencies.len())?;
        Ok(Self { frequencies: upload(stream, &rope.frequencies)?, angles })
    }

    pub(super) fn frequencies(&self) -> Ptr<u64> {
        Ptr::to(&self.frequencies)
    }
}

/// `Heads` in `heads.cuh`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct HeadsArgument {
    rows: InputRows,
    norm: Norm,
    step: u32,
}

/// `Attention` in `heads.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Argument {
    ring: Ring,
    placement: Placement,
    angles: Ptr<[f32; 2]>,
    scratch: Ptr<f32>,
    queries: HeadsArgument,
    keys: HeadsArgument,
    values: HeadsArgument,
    gates: HeadsArgument,
    out: OutputRows,
    activation: Activation,
    pairs: u32,
    kv_heads: u32,
    group: u32,
    splits: u32,
    scale: f32,
}

device_types!(Argument = "Attention");

pub(super) struct AttentionKernels {
    flash: FlashKernels,
    /// A batch-invariant model has none.
    split_kv: Option<SplitKvKernels>,
}

impl AttentionKernels {
    pub(super) fn declare(build: &mut Build, dim: usize, needs: &Needs, limits: &Limits) -> Self {
        let flash = flash::Geometry::new(dim, needs.kv_dtype, limits).expect("only such heads are fused");
        let split_kv = split_kv::Geometry::new(dim, needs.kv_dtype, limits).filter(|_| !needs.is_batch_invariant);
        Self {
            flash: FlashKernels::declare(build, flash, limits),
            split_kv: split_kv.map(|geometry| SplitKvKernels::declare(build, geometry)),
        }
    }
}

impl Launcher<'_> {
    pub(super) fn fill_rope_tables(&self) -> Result<()> {
        for (index, (rope, table)) in self.plan.program.ropes.iter().zip(&self.backend.ropes).enumerate() {
            let first_user = self.backend.ops.iter().find_map(|op| match op {
                FusedOp::Attention(attention) if attention.cache.rope == index => Some(attention.cache),
                _ => None,
            });
            let Some(cache) = first_user.filter(|_| !rope.frequencies.is_empty()) else { continue };
            let kernel = &self.kernels.attention[&cache.head_dim].flash.rope_table;
            let (rows, pairs) = (self.shape.rows, rope.frequencies.len());
            let grid = [(rows * 2 * pairs).div_ceil(flash::ROPE_THREADS), 1];
            let (angles, frequencies) = (Ptr::to(&table.angles), table.frequencies());
            let ring = self.plan.ring(&cache);
            // SAFETY: see `Launcher`.
            unsafe {
                launch!(
                    self,
                    kernel,
                    grid,
                    angles,
                    self.tables,
                    rows as u32,
                    ring,
                    frequencies,
                    pairs as u32,
                    rope.gain
                )
            }?;
        }
        Ok(())
    }

    pub(super) fn attention(&self, attention: &Attention) -> Result<()> {
        let cache = attention.cache;
        let kernels = &self.kernels.attention[&cache.head_dim];
        let argument = self.attention_argument(attention);
        let is_small = self.shape.rows * cache.heads < FLASH_HEADS_PER_MULTIPROCESSOR * self.limits.multiprocessors;
        match &kernels.split_kv {
            Some(split_kv) if self.shape.is_decode() && is_small => {
                split_kv.launch(self, argument, self.shape.max_kv_len.min(cache.window.unwrap_or(usize::MAX)))
            }
            _ => kernels.flash.launch(self, argument, attention.stored.is_some()),
        }
    }

    fn attention_argument(&self, attention: &Attention) -> Argument {
        let Attention { cache, scale, queries, stored, gates, out } = *attention;
        let [keys, values] = stored.map(|both| both.map(|heads| self.heads(heads))).unwrap_or_default();
        Argument {
            ring: self.plan.ring(&cache),
            angles: Ptr::to(&self.backend.ropes[cache.rope].angles),
            scratch: self.scratch(0),
            queries: self.heads(queries),
            keys,
            values,
            gates: gates.map(|(columns, _)| self.heads(Heads { columns, norm: None })).unwrap_or_default(),
            out: self.output(out, self.shape.rows),
            activation: gates.map(|(_, function)| function.into()).unwrap_or_default(),
            pairs: self.plan.program.ropes[cache.rope].frequencies.len() as u32,
            placement: self.plan.kv.placements[cache.memory],
            kv_heads: cache.heads as u32,
            group: (out.width / cache.width()) as u32,
            splits: 1,
            scale,
        }
    }

    fn heads(&self, Heads { columns, norm }: Heads) -> HeadsArgument {
        HeadsArgument { rows: self.columns(columns), norm: self.norm(norm), step: columns.step as u32 }
    }
}
