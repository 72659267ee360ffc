//! All the kernels that a model needs, each found by what it is specialised for.

use std::collections::{BTreeMap, BTreeSet};

use super::attention::AttentionKernels;
use super::delta_net::DeltaNetKernels;
use super::fusion::FusedOp;
use super::linear::packing::{PackingKernels, stored_dtype};
use super::linear::{AddNormKernels, LinearKernels, ProjectNoiseKernel};
use super::sampler::SamplerKernels;
use super::spread::wide_bytes;
use super::staging::StagingKernels;
use super::unfused::UnfusedKernels;
use super::update::UpdateKernel;
use crate::llm::Dtype;
use crate::llm::plan::Plan;
use crate::runtime::cuda::{Build, Limits, Source, source};

const HEADERS: &[Source] = &[
    source!("activation.cuh"),
    source!("floats.cuh"),
    source!("functions.cuh"),
    source!("half.cuh"),
    source!("instructions.cuh"),
    source!("noise.cuh"),
    source!("operands.cuh"),
    source!("pass.cuh"),
    source!("ring.cuh"),
    source!("attention/heads.cuh"),
    source!("attention/split_softmax.cuh"),
    source!("linear/add_norm.cuh"),
    source!("linear/epilogue.cuh"),
    source!("linear/gemm_tile.cuh"),
    source!("linear/packing.cuh"),
    source!("linear/perturbation.cuh"),
    source!("linear/weight_stream.cuh"),
    source!("sampler/sampling.cuh"),
];

/// What a model's kernels are specialised for.
pub(super) struct Needs {
    pub(super) kv_dtype: Dtype,
    pub(super) weight_dtypes: BTreeSet<Dtype>,
    /// The numbers in the widest row that an add-and-norm holds in registers.
    pub(super) norm_width: usize,
    pub(super) head_dims: BTreeSet<usize>,
    pub(super) delta_net_dims: BTreeSet<usize>,
    pub(super) has_unfused: bool,
    pub(super) is_batch_invariant: bool,
    pub(super) is_tuned: bool,
}

impl Needs {
    pub(super) fn of(plan: &Plan, ops: &[FusedOp]) -> Self {
        let mut needs = Self {
            kv_dtype: plan.capacity.kv_dtype,
            weight_dtypes: BTreeSet::new(),
            norm_width: 0,
            head_dims: BTreeSet::new(),
            delta_net_dims: BTreeSet::new(),
            has_unfused: false,
            is_batch_invariant: plan.capacity.is_batch_invariant,
            is_tuned: plan.tuned_matrices().next().is_some(),
        };
        for op in ops {
            match op {
                FusedOp::Embed { .. } => {}
                FusedOp::Linear(linear) => {
                    needs.weight_dtypes.insert(stored_dtype(plan, linear.projections[0].matrix));
                    if let Some(add_norm) = linear.add_norm.filter(|add_norm| add_norm.needs_whole_row()) {
                        needs.norm_width = needs.norm_width.max(add_norm.x.width);
                    }
                }
                FusedOp::Attention(attention) => _ = needs.head_dims.insert(attention.cache.head_dim),
                FusedOp::DeltaNet(net) => _ = needs.delta_net_dims.insert(net.dim),
                FusedOp::Unfused(_) => needs.has_unfused = true,
            }
        }
        needs
    }
}

pub(super) struct Kernels {
    pub(super) staging: StagingKernels,
    pub(super) packing: PackingKernels,
    pub(super) add_norm: AddNormKernels,
    /// By the format of the weights.
    pub(super) linear: BTreeMap<Dtype, LinearKernels>,
    /// Here and below, by the size of a head.
    pub(super) attention: BTreeMap<usize, AttentionKernels>,
    pub(super) delta_net: BTreeMap<usize, DeltaNetKernels>,
    pub(super) sampler: SamplerKernels,
    pub(super) unfused: Option<UnfusedKernels>,
    pub(super) project_noise: Option<ProjectNoiseKernel>,
    pub(super) update: Option<UpdateKernel>,
}

impl Kernels {
    /// They can be launched once the build is loaded.
    pub(super) fn declare(needs: &Needs, limits: &Limits) -> (Self, Build) {
        let mut build = Build::new(HEADERS).co_resident(wide_bytes(limits));
        let mut kernels = Self {
            staging: StagingKernels::declare(&mut build),
            packing: PackingKernels::declare(&mut build),
            add_norm: AddNormKernels::declare(&mut build, needs),
            linear: BTreeMap::new(),
            attention: BTreeMap::new(),
            delta_net: BTreeMap::new(),
            sampler: SamplerKernels::declare(&mut build),
            unfused: needs.has_unfused.then(|| UnfusedKernels::declare(&mut build, needs.kv_dtype)),
            project_noise: needs.is_tuned.then(|| ProjectNoiseKernel::declare(&mut build)),
            update: needs.is_tuned.then(|| UpdateKernel::declare(&mut build)),
        };
        for &dtype in &needs.weight_dtypes {
            kernels.linear.insert(dtype, LinearKernels::declare(&mut build, dtype, needs, limits));
        }
        for &dim in &needs.head_dims {
            kernels.attention.insert(dim, AttentionKernels::declare(&mut build, dim, needs, limits));
        }
        for &dim in &needs.delta_net_dims {
            kernels.delta_net.insert(dim, DeltaNetKernels::declare(&mut build, dim));
        }
        (kernels, build)
    }
}
