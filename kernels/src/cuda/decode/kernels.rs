//! The plain kernels, compiled for the format of a cache.

use super::super::Gpu;
use super::super::compile::{Program, Source, embed};
use super::super::launch::Kernel;
use crate::decode::{Dtype, MAX_DELTA_KEY, MAX_HEAD};
use crate::error::Result;

pub(super) const THREADS: usize = 128;

pub(super) struct Kernels {
    pub(super) norm: Kernel,
    pub(super) map: Kernel,
    pub(super) add: Kernel,
    pub(super) select: Kernel,
    pub(super) pick: Kernel,
    pub(super) store: Kernel,
    pub(super) attend: Kernel,
    pub(super) convolve: Kernel,
    pub(super) delta: Kernel,
}

fn program(source: Source, constants: &[(&'static str, usize)]) -> Program {
    Program { source, constants: constants.to_vec() }
}

pub(super) fn programs(cache: Dtype) -> [Program; 3] {
    [
        program(embed!("decode/", "rowwise.cu"), &[("THREADS", THREADS)]),
        program(
            embed!("decode/", "attention.cu"),
            &[("THREADS", THREADS), ("DTYPE", cache as usize), ("MAX_HEAD", MAX_HEAD)],
        ),
        program(embed!("decode/", "recurrent.cu"), &[("THREADS", THREADS), ("MAX_DELTA_KEY", MAX_DELTA_KEY)]),
    ]
}

impl Kernels {
    pub(super) fn load(gpu: &Gpu, cache: Dtype) -> Result<Self> {
        let [rowwise, attention, recurrent] = gpu.load(programs(cache))?;
        let kernel = |module: &_, name| Kernel::new(module, name, THREADS, 0);
        Ok(Self {
            norm: kernel(&rowwise, "norm_groups")?,
            map: kernel(&rowwise, "map_numbers")?,
            add: kernel(&rowwise, "add_numbers")?,
            select: kernel(&rowwise, "select_columns")?,
            pick: kernel(&rowwise, "pick_rows")?,
            store: kernel(&attention, "store_keys")?,
            attend: kernel(&attention, "attend")?,
            convolve: kernel(&recurrent, "convolve")?,
            delta: kernel(&recurrent, "delta_rule")?,
        })
    }
}
