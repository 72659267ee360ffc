//! The int8 matrix product, with weights laid out in the order that it reads them.

use super::simd::{Block, Both, Isa, Lanes, each};

/// An int8 matrix whose rows are a multiple of 8 and whose columns are a multiple of 4.
pub struct Packed<I: Isa> {
    /// [rows / 4 / BLOCKS][quads][BLOCKS], each four rows of four columns.
    weights: Vec<[[I::Weight; 4]; 4]>,
    /// Per row, −OFFSET·Σw, which takes the activations' offset back out.
    starts: Vec<[i32; 4]>,
    /// Columns / 4.
    quads: usize,
}

impl<I: Isa> Default for Packed<I> {
    fn default() -> Self {
        Self { weights: Vec::new(), starts: Vec::new(), quads: 0 }
    }
}

impl<I: Isa> Packed<I> {
    /// Replaces the matrix. `block(r, q)` gives rows `4r..4r + 4` of columns `4q..4q + 4`.
    #[inline(always)]
    pub fn fill(&mut self, rows: usize, columns: usize, block: impl Fn(usize, usize) -> [[i8; 4]; 4]) {
        self.quads = columns / 4;
        self.weights.resize(rows / 4 * self.quads, Default::default());
        self.starts.resize(rows / 4, [0; 4]);
        for (index, starts) in self.starts.iter_mut().enumerate() {
            let tile = &mut self.weights[index / I::BLOCKS * I::BLOCKS * self.quads..][..I::BLOCKS * self.quads];
            let mut sums = [[0; 4]; 4];
            for (quad, blocks) in tile.chunks_exact_mut(I::BLOCKS).enumerate() {
                let block = block(index, quad);
                blocks[index % I::BLOCKS] = each!(row < 4 => each!(column < 4 => block[row][column].into()));
                sums = each!(row < 4 => each!(column < 4 => sums[row][column] + i32::from(block[row][column])));
            }
            *starts = sums.map(|sums| -I::OFFSET * sums.iter().sum::<i32>());
        }
    }

    /// Gives `finish` each block of W·x with its index. At most 8,192 terms of 255·127 fit i32.
    #[inline(always)]
    pub fn multiply(&self, x: &[Both<I::Quad>], mut finish: impl FnMut(usize, Block<I::V>)) {
        assert_eq!(x.len(), self.quads);
        let tiles = self.weights.chunks_exact(I::BLOCKS * self.quads).zip(self.starts.chunks_exact(I::BLOCKS));
        for (tile, (weights, starts)) in tiles.enumerate() {
            let mut sums = each!(block < 2 => [each!(row < 4 => I::V::splat(starts[block % I::BLOCKS][row])); 2]);
            for (x, blocks) in x.iter().zip(weights.chunks_exact(I::BLOCKS)) {
                I::dot_block(&mut sums[0], x, &blocks[0]);
                if I::BLOCKS == 2 {
                    I::dot_block(&mut sums[1], x, &blocks[1]);
                }
            }
            finish(tile * I::BLOCKS, sums[0]);
            if I::BLOCKS == 2 {
                finish(tile * I::BLOCKS + 1, sums[1]);
            }
        }
    }
}
