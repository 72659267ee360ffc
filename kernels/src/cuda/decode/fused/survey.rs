//! The kernels that choose tokens from the logits.

use super::launcher::{Launcher, start};
use super::{Loader, THREADS, WARPS, arguments, source};
use crate::cuda::compile::Program;
use crate::cuda::launch::Kernel;
use crate::decode::pass::PASS_PICKS;
use crate::error::Result;

/// The logits that a warp sums up.
const GROUP: usize = THREADS;

pub(super) struct SurveyKernels {
    survey: Kernel,
    weigh: Kernel,
    choose: Kernel,
}

impl SurveyKernels {
    pub(super) fn program() -> Program {
        Program { source: source!("survey.cu"), constants: vec![("THREADS", THREADS)] }
    }

    pub(super) fn new(loader: &mut Loader) -> Result<Self> {
        let module = loader.next();
        let kernel = |name| module.kernel(name, THREADS, 0);
        Ok(Self {
            survey: kernel("survey_groups")?,
            weigh: kernel("weigh_groups")?,
            choose: kernel("choose_surveyed")?,
        })
    }
}

/// The words in a survey of rows of `count` logits.
pub(super) fn scratch_len(count: usize) -> usize {
    PASS_PICKS * (4 * count.div_ceil(GROUP) + 2 * count)
}

impl Launcher<'_> {
    pub(super) fn choose(&self) -> Result<()> {
        let (logits, picks, tables) = (self.backend.plan.logits(), self.shape.picks, self.backend.tables());
        let (kernels, groups) = (&self.fused.kernels.survey, logits.width.div_ceil(GROUP));
        let survey = arguments::Survey {
            logits: self.address(logits),
            masses: self.scratch(0),
            tops: self.scratch(picks * 2 * groups),
            totals: self.scratch(picks * 3 * groups),
            kept_logits: self.scratch(picks * 4 * groups),
            kept_ids: self.scratch(picks * (4 * groups + logits.width)),
            count: logits.width as u32,
            groups: groups as u32,
        };
        let by_groups = [groups.div_ceil(WARPS), picks];
        // SAFETY: as in `launch_all`, and there is an answer for each pick.
        unsafe {
            start!(self, kernels.survey, by_groups, survey)?;
            if self.shape.has_temperature {
                start!(self, kernels.weigh, by_groups, survey, tables)?;
            }
            start!(self, kernels.choose, [picks, 1], self.fused.mailbox.answers_address(), survey, tables)
        }
    }
}
