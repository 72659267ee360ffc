//! Where the kernels find each weight, and which block sums its votes.

use brood_egg::{Matrix, Shape, Tensor};

use super::tiling::Tilings;
use crate::runtime::cuda::device_types;

/// Packing keeps this many consecutive inputs of a row together: one 32-bit word.
const WORD: usize = 4;

/// The most rows and columns of a [`VoteTile`].
const VOTE_TILE_SIDE: usize = 64;

/// The role of every 32 weights. Each tensor's size is a multiple of that.
pub(super) fn roles(shape: Shape) -> Vec<u8> {
    let mut roles = Vec::new();
    for (_, tensor) in shape.tensors() {
        roles.resize(tensor.range().end / 32, tensor.role() as u8);
    }
    roles
}

/// For each word of the model's weights, its offset in the kernels' copy. The embedding, gains and biases stay where
/// they are. Each other matrix becomes part of a weight stream (see `weight_stream.cuh`) within the range that it had.
pub(super) fn packed_offsets(shape: Shape, tilings: &Tilings) -> Vec<u32> {
    let mut offsets: Vec<u32> = (0..shape.parameters() as u32).step_by(WORD).collect();
    pack(&mut offsets, &[shape.head()], tilings.head.tile_groups);
    for index in 0..shape.layers() {
        let layer = shape.layer(index);
        pack(&mut offsets, &[layer.wf, layer.uf], tilings.gru.tile_groups);
        pack(&mut offsets, &[layer.wh, layer.uh], tilings.gru.tile_groups);
        pack(&mut offsets, &[layer.up], tilings.mlp.tile_groups);
        pack(&mut offsets, &[layer.down], tilings.mlp.tile_groups);
    }
    offsets
}

/// Packs consecutive matrices as one that is concatenated along K, in the order [N tile][K step].
fn pack(offsets: &mut [u32], matrices: &[Matrix], tile_groups: usize) {
    let mut next = matrices[0].at;
    for first_row in (0..matrices[0].rows).step_by(32 * tile_groups) {
        for matrix in matrices {
            for first_column in (0..matrix.columns).step_by(32) {
                for word in 0..32 * tile_groups * 32 / WORD {
                    let (row, column) = source_of(word);
                    let weight = matrix.at + (first_row + row) * matrix.columns + first_column + column;
                    offsets[weight / WORD] = next as u32;
                    next += WORD;
                }
            }
        }
    }
}

/// The row and the first column, within an N tile and a K step, of a word of that K step as `tensor_core.cuh` has it.
///
/// An `mma` takes word q of each half of its inputs from lane q of a quad, and gives that lane outputs 2q and 2q + 1 of
/// each eight. Both must be the channels from 8q on that the lane owns. So word 9, which is word 1 of output 2 in the
/// first core matrix, holds row 8 and columns 8..12.
fn source_of(word: usize) -> (usize, usize) {
    let eight = word / 64;
    let half = word / 32 % 2;
    let output = word / 4 % 8;
    let lane = word % 4;
    let row = 32 * (eight / 4) + 8 * (output / 2) + 2 * (eight % 4) + output % 2;
    (row, 8 * lane + WORD * half)
}

/// `VoteTile` of `votes.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct VoteTile {
    at: u32,
    stride: u32,
    rows: u32,
    columns: u32,
    a: u32,
    b: u32,
}

device_types!(VoteTile);

/// Cuts every tensor into tiles. A gain or a bias counts as a matrix of one column.
pub(super) fn vote_tiles(shape: Shape) -> Vec<VoteTile> {
    let mut tiles = Vec::new();
    for (_, tensor) in shape.tensors() {
        let matrix = match tensor {
            Tensor::Matrix(matrix) => matrix,
            Tensor::Gain(vector) | Tensor::Bias(vector) => {
                Matrix { role: vector.role, at: vector.at, rows: vector.len, columns: 1, a: vector.e, b: 0 }
            }
        };
        for row in (0..matrix.rows).step_by(VOTE_TILE_SIDE) {
            for column in (0..matrix.columns).step_by(VOTE_TILE_SIDE) {
                tiles.push(VoteTile {
                    at: (matrix.at + row * matrix.columns + column) as u32,
                    stride: matrix.columns as u32,
                    rows: (matrix.rows - row).min(VOTE_TILE_SIDE) as u32,
                    columns: (matrix.columns - column).min(VOTE_TILE_SIDE) as u32,
                    a: (matrix.a + row) as u32,
                    b: (matrix.b + column) as u32,
                });
            }
        }
    }
    tiles
}
