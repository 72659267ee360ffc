//! Each operation against its formula, on the best instruction set and on the portable one.

use super::{Cpu, Simd};
use crate::decode::twin::{self, Open};

fn on_cpu(check: fn(Open<'_>)) {
    for (simd, threads) in [(Simd::best(), 3), (Simd::PORTABLE, 1)] {
        let cpu = Cpu::new(threads.try_into().ok()).unwrap();
        check(&|plan| cpu.engine_on(simd, plan).unwrap());
    }
}

twin::tests!(on_cpu);
twin::tests!(on_cpu, operations: int8_matrices);
