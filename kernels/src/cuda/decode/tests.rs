//! Each kernel against its formula, by the bodies that also test the CPU.

use super::super::tests::{gpu, or_skip};
use super::super::{Gpu, Nvrtc};
use super::kernels;
use crate::decode::Dtype;
use crate::decode::twin::{self, Open};

/// The kernels are compiled once for the whole check.
fn on_gpu(check: fn(Open<'_>)) {
    let (Some(gpu), cache) = (gpu(), tempfile::tempdir().unwrap()) else { return };
    let gpu = Gpu { kernel_cache: Some(cache.path().into()), ..gpu };
    check(&|plan| gpu.engine(plan).unwrap());
}

twin::tests!(on_gpu);

#[test]
fn every_kernel_compiles_for_every_generation() {
    let Some(nvrtc) = or_skip(Nvrtc::get(13, 90)) else { return };
    for (architecture, dtype) in [("sm_80", Dtype::F16), ("sm_89", Dtype::F32), ("sm_90a", Dtype::Bf16)] {
        for program in kernels::programs(dtype, dtype) {
            assert!(program.compile(nvrtc, architecture, false).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
