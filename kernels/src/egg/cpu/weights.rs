//! A model's matrices, packed for the forward pass.

use brood_egg::{Layer, Matrix, Shape, round_master};

use super::matrix::Packed;
use super::norm::Norm;
use super::simd::{Isa, each};
use crate::runtime::cpu::ThreadPool;

/// The matrices behind each of a layer's products: gate, candidate, up and down. Two in one product lie side by side,
/// in the order in which the forward pass keeps their inputs.
pub fn products(layer: &Layer) -> [Vec<Matrix>; 4] {
    [vec![layer.uf, layer.wf], vec![layer.wh, layer.uh], vec![layer.up], vec![layer.down]]
}

pub struct Weights {
    pub shape: Shape,
    /// [256][hidden].
    pub embedding: Vec<i8>,
    /// In the order of [`products`].
    pub layers: Vec<[Packed; 4]>,
    pub head: Packed,
    pub norm: Norm,
}

impl Weights {
    /// Empty until it is [loaded](Self::load).
    pub fn new(shape: Shape) -> Self {
        let layers = (0..shape.layers()).map(|_| Default::default()).collect();
        Self { shape, embedding: Vec::new(), layers, head: Packed::default(), norm: Norm::new(shape.hidden()) }
    }

    /// Rounds and packs the master weights.
    pub fn load<I: Isa>(&mut self, master: &[i32], threads: &ThreadPool) {
        self.load_by(pack::<I>, master, threads);
    }

    fn load_by(&mut self, pack: fn(&mut Packed, &[Matrix], &[i32]), master: &[i32], threads: &ThreadPool) {
        let shape = self.shape;
        self.embedding.clear();
        self.embedding.extend(master[shape.embedding().range()].iter().map(|&master| round_master(master)));
        let layers = self.layers.iter_mut().enumerate();
        let layers = layers.flat_map(|(index, packed)| packed.iter_mut().zip(products(&shape.layer(index))));
        let jobs = layers.chain([(&mut self.head, vec![shape.head()])]);
        threads.for_each(jobs.collect(), &|(packed, matrices)| pack(packed, &matrices, master));
    }
}

fn pack<I: Isa>(packed: &mut Packed, matrices: &[Matrix], master: &[i32]) {
    let Matrix { rows, columns, .. } = matrices[0];
    let [left, right] = [0, matrices.len() - 1].map(|index| master[matrices[index].range()].as_chunks::<4>().0);
    let quads = columns / 4;
    I::enter(
        #[inline(always)]
        || {
            packed.fill::<I>(
                rows,
                columns * matrices.len(),
                #[inline(always)]
                |block, quad| {
                    let (source, quad) = if quad < quads { (left, quad) } else { (right, quad - quads) };
                    each!(row < 4 => source[(4 * block + row) * quads + quad].map(round_master))
                },
            )
        },
    );
}
