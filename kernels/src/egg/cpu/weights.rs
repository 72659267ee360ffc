//! A model's matrices, packed for the forward pass.

use brood_egg::{Layer, Matrix, Shape, round_master};

use super::gemm::PackedMatrix;
use super::norm::Norm;
use super::simd::{Isa, each};
use crate::runtime::cpu::ThreadPool;

/// Something for each of a layer's four GEMMs.
#[derive(Default)]
pub struct Linears<T> {
    pub gate: T,
    pub candidate: T,
    pub up: T,
    pub down: T,
}

impl<T> Linears<T> {
    /// Each with the matrices behind it. Two in one GEMM are concatenated along K, in the order in which the forward
    /// pass keeps their inputs.
    pub fn with_matrices(&mut self, layer: &Layer) -> [(&mut T, Vec<Matrix>); 4] {
        [
            (&mut self.gate, vec![layer.uf, layer.wf]),
            (&mut self.candidate, vec![layer.wh, layer.uh]),
            (&mut self.up, vec![layer.up]),
            (&mut self.down, vec![layer.down]),
        ]
    }
}

pub struct Weights {
    pub shape: Shape,
    /// [256][hidden].
    pub embedding: Vec<i8>,
    pub layers: Vec<Linears<PackedMatrix>>,
    pub head: PackedMatrix,
    pub norm: Norm,
}

impl Weights {
    /// Empty until it is [loaded](Self::load).
    pub fn new(shape: Shape) -> Self {
        let layers = (0..shape.layers()).map(|_| Default::default()).collect();
        Self { shape, embedding: Vec::new(), layers, head: PackedMatrix::default(), norm: Norm::new(shape.hidden()) }
    }

    /// Rounds and packs the master weights.
    pub fn load<I: Isa>(&mut self, master: &[i32], threads: &ThreadPool) {
        self.load_by(pack::<I>, master, threads);
    }

    /// This is not generic, so that it is compiled once for all instruction sets.
    fn load_by(&mut self, pack: fn(&mut PackedMatrix, &[Matrix], &[i32]), master: &[i32], threads: &ThreadPool) {
        let shape = self.shape;
        self.embedding.clear();
        self.embedding.extend(master[shape.embedding().range()].iter().map(|&master| round_master(master)));
        let mut jobs = Vec::new();
        for (index, linears) in self.layers.iter_mut().enumerate() {
            jobs.extend(linears.with_matrices(&shape.layer(index)));
        }
        jobs.push((&mut self.head, vec![shape.head()]));
        threads.for_each(jobs, &|(packed, matrices)| pack(packed, &matrices, master));
    }
}

fn pack<I: Isa>(packed: &mut PackedMatrix, matrices: &[Matrix], master: &[i32]) {
    let Matrix { rows, columns, .. } = matrices[0];
    let left = master[matrices[0].range()].as_chunks::<4>().0;
    let right = master[matrices[matrices.len() - 1].range()].as_chunks::<4>().0;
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
