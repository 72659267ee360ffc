//! Test bodies that hold any back end's operations to their formulas, written plainly in `f64`.

pub(crate) mod operations;
pub(crate) mod sampling;

use std::sync::Arc;

use super::{Capacity, Dtype, Engine, Matrix, PoolSize, Program, Value, Values};
use crate::error::Result;

/// Puts a program on the back end under test.
pub(crate) type Open<'a> = &'a dyn Fn(Program, Capacity) -> Engine;

/// Makes a test of each body, which `$on_device` runs.
macro_rules! tests {
    ($on_device:ident) => {
        crate::llm::conformance::tests!($on_device, operations: linear_layers, rowwise, attention, recurrences);
        crate::llm::conformance::tests!($on_device, sampling: draws_follow_the_settings, draws_match_the_host);
    };
    ($on_device:ident, $module:ident: $($body:ident),+) => {$(
        #[test]
        fn $body() {
            $on_device(crate::llm::conformance::$module::$body);
        }
    )+};
}
pub(crate) use tests;

pub(crate) const SHORT: Capacity = Capacity {
    slots: 70,
    context: 1000,
    sinks: None,
    kv_dtype: Dtype::F32,
    kv_pool: PoolSize::Share(0.5),
    is_batch_invariant: false,
};

struct Array(Vec<u8>);

impl Values for Array {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn read(&self, first: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.0[4 * first..][..bytes.len()]);
        Ok(())
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(&self.0)
    }
}

fn matrix(numbers: &[f32], columns: usize, dtype: Dtype) -> Matrix {
    let values = Arc::new(Array(numbers.iter().flat_map(|number| number.to_le_bytes()).collect()));
    Matrix { name: "test".into(), rows: numbers.len() / columns, columns, dtype, values, first: 0 }
}

/// The row of `numbers` that each token's id names.
fn input(program: &mut Program, numbers: &[f32], width: usize) -> Value {
    let table = program.matrix(matrix(numbers, width, Dtype::F32));
    program.embed(table, 1.0)
}

/// Multiples of 1/64 within ±2, which every format holds exactly.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|index| f32::from(brood_es::noise::split_mix(seed, index) as i8) / 64.0).collect()
}
