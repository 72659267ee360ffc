//! Products of `f32` rows with a matrix of any format.
//!
//! Every sum is taken in the same order whatever tile it falls in, so a row's bits do not depend on its batch.

use super::Cores;
use super::columns::Columns;
use super::lanes::{Job, LANES, Lanes};
use super::weights::Weights;
use crate::decode::{Dtype, Matrix};

/// Outputs in one thread's job: a multiple of each tile's, and few enough for their weights to stay in L2.
const STRIP: usize = 48;

/// `out = x · weightsᵀ + bias`, for weights of `[outputs][inputs]`.
pub(super) fn product(cores: &Cores, x: &[f32], weights: &Weights, bias: Option<&[f32]>, out: &mut [f32]) {
    let Matrix { rows: outputs, columns: inputs, dtype, .. } = weights.matrix;
    cores.each(Columns::split(out, outputs, STRIP), x.len() * outputs, &|out| {
        cores.simd.run(dtype, Strip { x, weights, inputs, bias, out });
    });
}

struct Strip<'a> {
    x: &'a [f32],
    weights: &'a Weights,
    inputs: usize,
    bias: Option<&'a [f32]>,
    out: Columns<'a>,
}

impl Job for Strip<'_> {
    #[inline(always)]
    fn run<L: Lanes>(mut self, dtype: Dtype) {
        let (first, outputs, stride) = (self.out.range.start, self.out.range.len(), self.inputs * dtype.bytes());
        let bytes = self.weights.bytes();
        let weights = |output: usize| &bytes[(first + output) * stride..];
        multiply::<L>(dtype, self.x, self.inputs, outputs, weights, |row, output, sum| {
            self.out.row(row)[output] =
                sum * self.weights.scale(first + output) + self.bias.map_or(0.0, |bias| bias[first + output]);
        });
    }
}

/// Gives `put` the dot product of each row of `x` with the first `inputs` values of each of `weights(0..outputs)`.
#[inline(always)]
pub(super) fn multiply<'a, L: Lanes>(
    dtype: Dtype,
    x: &[f32],
    inputs: usize,
    outputs: usize,
    weights: impl Fn(usize) -> &'a [u8],
    mut put: impl FnMut(usize, usize, f32),
) {
    for (index, x) in x.chunks(4 * inputs).enumerate() {
        let put = |row, output, sum| put(4 * index + row, output, sum);
        match x.len() / inputs {
            1 => tiles::<L, 1, 4>(dtype, x, outputs, &weights, put),
            2 => tiles::<L, 2, 4>(dtype, x, outputs, &weights, put),
            3 => tiles::<L, 3, 3>(dtype, x, outputs, &weights, put),
            _ => tiles::<L, 4, 3>(dtype, x, outputs, &weights, put),
        }
    }
}

#[inline(always)]
fn tiles<'a, L: Lanes, const ROWS: usize, const OUTPUTS: usize>(
    dtype: Dtype,
    x: &[f32],
    outputs: usize,
    weights: &impl Fn(usize) -> &'a [u8],
    mut put: impl FnMut(usize, usize, f32),
) {
    for first in (0..outputs).step_by(OUTPUTS) {
        // A tile that hangs over the edge repeats the last output.
        let mut rows = [&[][..]; OUTPUTS];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = weights((first + index).min(outputs - 1));
        }
        for (row, sums) in tile::<L, ROWS, OUTPUTS>(dtype, x, rows).into_iter().enumerate() {
            for (index, sum) in sums.into_iter().enumerate() {
                if first + index < outputs {
                    put(row, first + index, sum);
                }
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
fn tile<L: Lanes, const ROWS: usize, const OUTPUTS: usize>(
    dtype: Dtype,
    x: &[f32],
    weights: [&[u8]; OUTPUTS],
) -> [[f32; OUTPUTS]; ROWS] {
    let inputs = x.len() / ROWS;
    assert!(weights.iter().all(|row| row.len() >= inputs * dtype.bytes()));
    let mut lanes = [[L::splat(0.0); OUTPUTS]; ROWS];
    for chunk in 0..inputs / LANES {
        let (at, mut widened) = (chunk * LANES, [L::splat(0.0); OUTPUTS]);
        for output in 0..OUTPUTS {
            // SAFETY: `at + LANES` is at most `inputs`, which each row of weights holds.
            widened[output] = unsafe { L::load(dtype, weights[output].as_ptr().add(at * dtype.bytes())) };
        }
        for row in 0..ROWS {
            // SAFETY: as above, and `x` holds `ROWS` rows of `inputs`.
            let x = unsafe { L::load(Dtype::F32, x.as_ptr().add(row * inputs + at).cast()) };
            for output in 0..OUTPUTS {
                lanes[row][output] = lanes[row][output].add_product(x, widened[output]);
            }
        }
    }
    let mut sums = [[0.0; OUTPUTS]; ROWS];
    for row in 0..ROWS {
        for output in 0..OUTPUTS {
            sums[row][output] = lanes[row][output].sum();
        }
    }
    for at in inputs / LANES * LANES..inputs {
        for row in 0..ROWS {
            for output in 0..OUTPUTS {
                sums[row][output] += x[row * inputs + at] * dtype.read(weights[output], at);
            }
        }
    }
    sums
}
