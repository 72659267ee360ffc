//! Where the kernels find each weight, and which block sums its votes.

use brood_egg::{Matrix, Shape, Tensor};

use super::plan::Plan;
use crate::runtime::cuda::device_types;

/// Weights move to their places in runs of this many inputs of one row.
const RUN: usize = 4;

/// The role of each run of 32 weights, which every tensor is made of.
pub(super) fn roles(shape: Shape) -> Vec<u8> {
    shape.tensors().flat_map(|(_, tensor)| tensor.range().step_by(32).map(move |_| tensor.role() as u8)).collect()
}

/// For each run of the model's weights, its place in the kernels' copy. The embedding, gains and biases stay where they
/// are. Each other matrix becomes a piece of tape (see `tape.cuh`) within the range that it had.
pub(super) fn places(shape: Shape, plan: &Plan) -> Vec<u32> {
    let mut places: Vec<u32> = (0..shape.parameters() as u32).step_by(RUN).collect();
    lay_tape(&mut places, &[shape.head()], plan.head.chunk);
    for layer in (0..shape.layers()).map(|index| shape.layer(index)) {
        lay_tape(&mut places, &[layer.wf, layer.uf], plan.gru.chunk);
        lay_tape(&mut places, &[layer.wh, layer.uh], plan.gru.chunk);
        lay_tape(&mut places, &[layer.up], plan.mlp.chunk);
        lay_tape(&mut places, &[layer.down], plan.mlp.chunk);
    }
    places
}

/// Lays out consecutive matrices as one, side by side: [chunk of outputs][group of inputs] of slabs.
fn lay_tape(places: &mut [u32], matrices: &[Matrix], chunk: usize) {
    let mut next = matrices[0].at;
    for first_row in (0..matrices[0].rows).step_by(32 * chunk) {
        for (matrix, first_column) in matrices.iter().flat_map(|m| (0..m.columns).step_by(32).map(move |c| (m, c))) {
            for run in 0..256 * chunk {
                // Lane q of a quad holds run q of each side of the inputs, and gets outputs 2q and 2q + 1 of each
                // eight. Both must be the channels from 8q that it owns.
                let (eight, side, output, lane) = (run / 64, run / 32 % 2, run / 4 % 8, run % 4);
                let row = first_row + 32 * (eight / 4) + 8 * (output / 2) + 2 * (eight % 4) + output % 2;
                places[(matrix.at + row * matrix.columns + first_column + 8 * lane) / RUN + side] = next as u32;
                next += RUN;
            }
        }
    }
}

/// `Patch` of `votes.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Patch {
    at: u32,
    stride: u32,
    rows: u32,
    columns: u32,
    a: u32,
    b: u32,
}

device_types!(Patch);

/// Cuts every tensor into patches of up to 64 × 64.
pub(super) fn patches(shape: Shape) -> Vec<Patch> {
    let matrices = shape.tensors().map(|(_, tensor)| match tensor {
        Tensor::Matrix(matrix) => matrix,
        Tensor::Gain(vector) | Tensor::Bias(vector) => {
            Matrix { role: vector.role, at: vector.at, rows: vector.len, columns: 1, a: vector.e, b: 0 }
        }
    });
    let cut = |matrix: Matrix| {
        let corners = (0..matrix.rows).step_by(64);
        let corners = corners.flat_map(move |row| (0..matrix.columns).step_by(64).map(move |column| (row, column)));
        corners.map(move |(row, column)| Patch {
            at: (matrix.at + row * matrix.columns + column) as u32,
            stride: matrix.columns as u32,
            rows: (matrix.rows - row).min(64) as u32,
            columns: (matrix.columns - column).min(64) as u32,
            a: (matrix.a + row) as u32,
            b: (matrix.b + column) as u32,
        })
    };
    matrices.flat_map(cut).collect()
}
