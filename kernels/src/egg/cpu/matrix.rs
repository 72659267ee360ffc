//! The int8 matrix product, with weights laid out in the order that it reads them.

use super::simd::{Block, Both, Isa, Lanes, WeightBlock, each};

/// An int8 matrix whose rows are a multiple of 8 and whose columns are a multiple of 4, packed for one [`Isa`].
#[derive(Default)]
pub struct Packed {
    /// [rows / 4 / BLOCKS][quads][BLOCKS].
    weights: Vec<WeightBlock>,
    /// Per row, −OFFSET·Σw, which takes the activations' offset back out.
    starts: Vec<[i32; 4]>,
    /// Columns / 4.
    quads: usize,
    /// The odd columns of blocks that would saturate, each with its quad; in `weights` those columns are 0. About
    /// one block in a hundred of a trained model is here, and at worst every block, which doubles the work.
    split: Vec<(u32, WeightBlock)>,
    /// Per four rows, where their part of `split` ends.
    split_ends: Vec<usize>,
}

/// Whether two neighbouring products with activations of up to 255 could leave i16.
#[inline(always)]
fn saturates(block: &WeightBlock) -> bool {
    let twos = block.as_flattened().as_chunks::<2>().0;
    twos.iter().fold(false, |found, &[even, odd]| found | ((i16::from(even) + i16::from(odd)).abs() > 128))
}

impl Packed {
    /// Replaces the matrix. `block(r, q)` gives rows `4r..4r + 4` of columns `4q..4q + 4`.
    #[inline(always)]
    pub fn fill<I: Isa>(&mut self, rows: usize, columns: usize, block: impl Fn(usize, usize) -> WeightBlock) {
        const { assert!(I::BLOCKS == 1 || !I::SATURATES) };
        self.quads = columns / 4;
        self.weights.resize(rows / 4 * self.quads, WeightBlock::default());
        self.starts.resize(rows / 4, [0; 4]);
        self.split.clear();
        self.split_ends.clear();
        for (index, starts) in self.starts.iter_mut().enumerate() {
            let tile = &mut self.weights[index / I::BLOCKS * I::BLOCKS * self.quads..][..I::BLOCKS * self.quads];
            let mut sums = [0; 16];
            for (quad, blocks) in tile.chunks_exact_mut(I::BLOCKS).enumerate() {
                let own = &mut blocks[index % I::BLOCKS];
                *own = block(index, quad);
                sums.iter_mut().zip(own.as_flattened()).for_each(|(sum, &weight)| *sum += i32::from(weight));
                if I::SATURATES && saturates(own) {
                    split_off(own, quad, &mut self.split);
                }
            }
            *starts = each!(row < 4 => -I::OFFSET * sums[4 * row..][..4].iter().sum::<i32>());
            self.split_ends.push(self.split.len());
        }
    }

    /// Gives `finish` each block of W·x with its index. At most 8,192 terms of 255·127 fit i32.
    #[inline(always)]
    pub fn multiply<I: Isa>(&self, x: &[Both<I::Quad>], mut finish: impl FnMut(usize, Block<I::V>)) {
        assert_eq!(x.len(), self.quads);
        let mut split_start = 0;
        let tiles = self.weights.chunks_exact(I::BLOCKS * self.quads).zip(self.starts.chunks_exact(I::BLOCKS));
        for (tile, (weights, starts)) in tiles.enumerate() {
            let mut sums = each!(block < 2 => [each!(row < 4 => I::V::splat(starts[block % I::BLOCKS][row])); 2]);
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
            finish(tile * I::BLOCKS, sums[0]);
            if I::BLOCKS == 2 {
                finish(tile * I::BLOCKS + 1, sums[1]);
            }
        }
    }
}

#[cold]
fn split_off(block: &mut WeightBlock, quad: usize, split: &mut Vec<(u32, WeightBlock)>) {
    split.push((quad as u32, block.map(|[_, b, _, d]| [0, b, 0, d])));
    *block = block.map(|[a, _, c, _]| [a, 0, c, 0]);
}
