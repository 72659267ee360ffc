//! The int8 GEMM, with weights packed in the order that it reads them. A K step is a *quad* of four columns.

use super::simd::{Block, Isa, Lanes, Sides, WeightBlock, each};

/// An int8 matrix whose rows are a multiple of 8 and whose columns are a multiple of 4, packed for one [`Isa`].
#[derive(Default)]
pub struct PackedMatrix {
    /// [rows / 4 / BLOCKS][quads][BLOCKS].
    weights: Vec<WeightBlock>,
    /// What each row's accumulator starts from: −OFFSET·Σw, which takes the activations' offset back out.
    zero_point_terms: Vec<[i32; 4]>,
    /// Columns / 4.
    quads: usize,
    /// The odd columns of blocks that would saturate, each with its quad; in `weights` those columns are 0. About
    /// one block in a hundred of a trained model is here, and at worst every block, which doubles the work.
    split: Vec<(u32, WeightBlock)>,
    /// For every four rows, where their part of `split` ends.
    split_ends: Vec<usize>,
}

/// Whether two neighbouring products with activations of up to 255 could leave i16.
#[inline(always)]
fn saturates(block: &WeightBlock) -> bool {
    // There is no early exit, so that the loop is vectorised.
    let mut found = false;
    for &[even, odd] in block.as_flattened().as_chunks::<2>().0 {
        found |= (i16::from(even) + i16::from(odd)).abs() > 128;
    }
    found
}

impl PackedMatrix {
    /// Replaces the matrix. `block(r, q)` gives rows `4r..4r + 4` of columns `4q..4q + 4`.
    #[inline(always)]
    pub fn fill<I: Isa>(&mut self, rows: usize, columns: usize, block: impl Fn(usize, usize) -> WeightBlock) {
        const { assert!(I::BLOCKS == 1 || !I::SATURATES) };
        self.quads = columns / 4;
        self.weights.resize(rows / 4 * self.quads, WeightBlock::default());
        self.zero_point_terms.resize(rows / 4, [0; 4]);
        self.split.clear();
        self.split_ends.clear();
        for (index, zero_point_terms) in self.zero_point_terms.iter_mut().enumerate() {
            let tile = &mut self.weights[index / I::BLOCKS * I::BLOCKS * self.quads..][..I::BLOCKS * self.quads];
            let mut sums = [0; 16];
            for (quad, blocks) in tile.chunks_exact_mut(I::BLOCKS).enumerate() {
                let packed = &mut blocks[index % I::BLOCKS];
                *packed = block(index, quad);
                for (sum, &weight) in sums.iter_mut().zip(packed.as_flattened()) {
                    *sum += i32::from(weight);
                }
                if I::SATURATES && saturates(packed) {
                    split_off(packed, quad, &mut self.split);
                }
            }
            *zero_point_terms = each!(row < 4 => -I::OFFSET * sums[4 * row..][..4].iter().sum::<i32>());
            self.split_ends.push(self.split.len());
        }
    }

    /// Gives `epilogue` each block of W·x with its index. At most 8,192 terms of 255·127 fit i32.
    #[inline(always)]
    pub fn gemm<I: Isa>(&self, x: &[Sides<I::Quad>], mut epilogue: impl FnMut(usize, Block<I::V>)) {
        assert_eq!(x.len(), self.quads);
        let mut split_start = 0;
        let tiles =
            self.weights.chunks_exact(I::BLOCKS * self.quads).zip(self.zero_point_terms.chunks_exact(I::BLOCKS));
        for (tile, (weights, zero_point_terms)) in tiles.enumerate() {
            let mut sums =
                each!(block < 2 => [each!(row < 4 => I::V::splat(zero_point_terms[block % I::BLOCKS][row])); 2]);
            for (x, blocks) in x.iter().zip(weights.chunks_exact(I::BLOCKS)) {
                I::dot_block(&mut sums[0], x, &blocks[0]);
                if I::BLOCKS == 2 {
                    I::dot_block(&mut sums[1], x, &blocks[1]);
                }
            }
            if I::SATURATES {
                for (quad, block) in &self.split[split_start..self.split_ends[tile]] {
                    I::dot_block(&mut sums[0], &x[*quad as usize], block);
                }
                split_start = self.split_ends[tile];
            }
            epilogue(tile * I::BLOCKS, sums[0]);
            if I::BLOCKS == 2 {
                epilogue(tile * I::BLOCKS + 1, sums[1]);
            }
        }
    }
}

#[cold]
fn split_off(block: &mut WeightBlock, quad: usize, split: &mut Vec<(u32, WeightBlock)>) {
    split.push((quad as u32, block.map(|[_, b, _, d]| [0, b, 0, d])));
    *block = block.map(|[a, _, c, _]| [a, 0, c, 0]);
}
