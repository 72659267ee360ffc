//! The kernels that sample tokens from the logits.

use super::arguments::PassTables;
use super::launcher::Launcher;
use super::{THREADS, WARPS};
use crate::error::Result;
use crate::llm::pass::Sampled;
use crate::llm::plan::Plan;
use crate::runtime::ProfilerRange;
use crate::runtime::cuda::{Build, Kernel, Ptr, device_types, launch, source};

/// The logits that a warp reduces.
const GROUP: usize = THREADS;

/// `Sampler` in `sampler.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Sampler {
    logits: Ptr<f32>,
    maxima: Ptr<f32>,
    totals: Ptr<f32>,
    masses: Ptr<u64>,
    kept_logits: Ptr<f32>,
    kept_ids: Ptr<u32>,
    count: u32,
    groups: u32,
}

device_types!(Sampler);

pub(super) struct SamplerKernels {
    reduce: Kernel<(Sampler,)>,
    weigh: Kernel<(Sampler, PassTables)>,
    sample: Kernel<(Ptr<Sampled>, Sampler, PassTables)>,
}

impl SamplerKernels {
    pub(super) fn declare(build: &mut Build) -> Self {
        let module = build.module(source!("sampler.cu"), &[("THREADS", THREADS)]);
        Self {
            reduce: module.kernel("reduce_groups", THREADS, 0),
            weigh: module.kernel("weigh_groups", THREADS, 0),
            sample: module.kernel("sample_tokens", THREADS, 0),
        }
    }
}

/// The words that the sampler works in.
pub(super) fn scratch_len(plan: &Plan) -> usize {
    let count = plan.logits().width;
    plan.sizes.head_rows * (4 * count.div_ceil(GROUP) + 2 * count)
}

impl Launcher<'_> {
    /// The head's rows are those of the pass from `first_row` on.
    pub(super) fn sample(&self, first_row: usize) -> Result<()> {
        let _range = ProfilerRange::new("sampler");
        let kernels = &self.kernels.sampler;
        let logits = self.plan.logits();
        let rows = self.shape.logits_rows;
        let groups = logits.width.div_ceil(GROUP);
        let sampler = Sampler {
            logits: self.address(logits),
            masses: self.scratch(0).cast(),
            maxima: self.scratch(rows * 2 * groups),
            totals: self.scratch(rows * 3 * groups),
            kept_logits: self.scratch(rows * 4 * groups),
            kept_ids: self.scratch(rows * (4 * groups + logits.width)).cast(),
            count: logits.width as u32,
            groups: groups as u32,
        };
        let by_groups = [groups.div_ceil(WARPS), rows];
        // SAFETY: see `Launcher`. The staging buffer has a place for each row's token.
        unsafe {
            launch!(self, kernels.reduce, by_groups, sampler)?;
            if self.shape.has_temperature {
                launch!(self, kernels.weigh, by_groups, sampler, self.tables)?;
            }
            launch!(
                self,
                kernels.sample,
                [rows, 1],
                self.backend.staging.sampled_pointer().offset(first_row),
                sampler,
                self.tables
            )
        }
    }
}
