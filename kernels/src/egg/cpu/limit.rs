//! Measures a core's peak int8 throughput.

use std::hint::black_box;
use std::time::Instant;

use super::simd::{Isa, Lanes};

/// Independent accumulators, enough to hide the latency of two dot-product units.
const ACCUMULATORS: usize = 10;
/// A trial takes well under a millisecond, so that some trials fit between a busy machine's interruptions.
const ITERATIONS: u32 = 50_000;
/// The trials take a few tenths of a second, since a neighbour on the same core can slow every trial for 50 ms.
const TRIALS: u32 = 2000;

/// One core's int8 operations per second, two to a multiply-add: the best of many short trials.
pub fn one_core<I: Isa>() -> f64 {
    let operations = f64::from(ITERATIONS) * (ACCUMULATORS * I::V::LEN * 4 * 2) as f64;
    (0..TRIALS).map(|_| operations / seconds::<I>()).fold(0.0, f64::max)
}

fn seconds<I: Isa>() -> f64 {
    let start = Instant::now();
    I::enter(
        #[inline(always)]
        || {
            let (x, weights) = black_box((I::V::splat(1), I::V::splat(1)));
            let mut sums = [I::V::splat(0); ACCUMULATORS];
            for _ in 0..ITERATIONS {
                for sum in &mut sums {
                    *sum = I::limit_dot(*sum, x, weights);
                }
            }
            black_box(sums);
        },
    );
    start.elapsed().as_secs_f64()
}
