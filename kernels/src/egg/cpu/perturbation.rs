//! A batch's noise, transposed so that each antithetic pair has a lane.

use brood_egg::noise::{linear_gain, vector_offset};
use brood_egg::{ByRole, Matrix, Shape, Vector, round_master};
use brood_es::Q16;

use super::simd::{Block, Isa, Lanes, Sides, each, word};
use super::weights::Linears;

/// Each lane's noise as the recipe gives it.
pub struct Noise {
    /// [lanes][`Shape::noise_len`]. Zeros perturb nothing.
    pub values: Vec<i8>,
    pub len: usize,
    pub scales: ByRole<Q16>,
}

impl Noise {
    /// Four values of each lane, from index `at` of its noise on.
    #[inline(always)]
    fn quad<V: Lanes>(&self, at: usize) -> [V; 4] {
        let quads = self.values.as_chunks::<4>().0;
        V::from_fn(|lane| word(quads[(lane * self.len + at) / 4])).unpack()
    }
}

/// `base` + `offset` for the + members, and `base` − `offset` for the − members.
#[inline(always)]
pub fn signed<V: Lanes>(side: usize, base: V, offset: V) -> V {
    if side == 0 { base.add(offset) } else { base.sub(offset) }
}

/// A linear layer's rank-1 perturbation, ±a·bᵀ.
pub struct Rank1Noise<I: Isa> {
    /// [rows / 4].
    a: Vec<[I::V; 4]>,
    /// [columns / 4].
    b: Vec<I::Quad>,
    /// What x·b starts from: −OFFSET·Σb, which takes the activations' offset back out.
    zero_point_term: I::V,
    scale: Q16,
    /// The requantizing shift. It is in every lane, since x86 shifts faster by a vector than by a scalar.
    shift: I::V,
}

impl<I: Isa> Default for Rank1Noise<I> {
    fn default() -> Self {
        Self { a: Vec::new(), b: Vec::new(), zero_point_term: I::V::splat(0), scale: Q16(0), shift: I::V::splat(0) }
    }
}

impl<I: Isa> Rank1Noise<I> {
    fn load(&mut self, matrices: &[Matrix], noise: &Noise) {
        // Of two concatenated matrices, the one over the input comes first among the weights and has the noise scale.
        let first = matrices.iter().min_by_key(|matrix| matrix.at).expect("a GEMM has a matrix");
        self.scale = noise.scales[first.role];
        self.shift = I::V::splat(first.shift() as i32);
        self.a.clear();
        self.b.clear();
        I::enter(
            #[inline(always)]
            || {
                for row in (0..first.rows).step_by(4) {
                    self.a.push(noise.quad(first.a + row));
                }
                let mut sum = I::V::splat(0);
                for matrix in matrices {
                    for at in (matrix.b..matrix.b + matrix.columns).step_by(4) {
                        let b = noise.quad(at);
                        sum = sum.add(b[0]).add(b[1]).add(b[2]).add(b[3]);
                        self.b.push(I::pack(b));
                    }
                }
                self.zero_point_term = sum.mul(I::V::splat(-I::OFFSET));
            },
        );
    }

    /// What each member adds to W·x, in units of `a`, as a [`Lanes::short`] factor.
    #[inline(always)]
    pub fn gains(&self, x: &[Sides<I::Quad>]) -> Sides<I::V> {
        // Each side has four accumulators, to hide the dot product's latency.
        let zero = I::V::splat(0);
        let mut sums = [[self.zero_point_term, zero, zero, zero]; 2];
        for (x, b) in x.as_chunks::<4>().0.iter().zip(self.b.as_chunks::<4>().0) {
            sums = each!(side < 2 => each!(quad < 4 => I::dot_lanes(sums[side][quad], x[quad][side], b[quad])));
        }
        each!(side < 2 => {
            let dots = sums[side][0].add(sums[side][1]).add(sums[side][2]).add(sums[side][3]);
            signed(side, zero, I::V::from_fn(|lane| linear_gain(dots.lanes()[lane], self.scale))).short()
        })
    }

    /// Adds the rank-1 term to a block of W·x, and shifts it back to the activations' scale.
    #[inline(always)]
    pub fn add_and_shift(&self, block: usize, sums: Block<I::V>, gains: Sides<I::V>) -> Block<I::V> {
        let a = &self.a[block];
        each!(side < 2 => each!(row < 4 => sums[side][row].add(a[row].mul_short(gains[side])).shr_each(self.shift)))
    }
}

/// A gain or a bias as each member has it, [hidden / 4].
pub type Perturbed<V> = Vec<Block<V>>;

pub struct LayerPerturbation<I: Isa> {
    pub gru_norm: Perturbed<I::V>,
    pub bf: Perturbed<I::V>,
    pub bh: Perturbed<I::V>,
    pub mlp_norm: Perturbed<I::V>,
    pub linears: Linears<Rank1Noise<I>>,
}

/// How the members of a batch differ from the model.
pub struct Perturbation<I: Isa> {
    pub noise: Noise,
    /// The embedding's `b`, [hidden / 4]. Its `a` is looked up in `noise`, byte by byte.
    pub embedding: Vec<[I::V; 4]>,
    pub layers: Vec<LayerPerturbation<I>>,
    pub head_norm: Perturbed<I::V>,
    pub head: Rank1Noise<I>,
}

impl<I: Isa> Perturbation<I> {
    /// Empty until it is [loaded](Self::load).
    pub fn new(shape: Shape) -> Self {
        let layer = |_| LayerPerturbation {
            gru_norm: Vec::new(),
            bf: Vec::new(),
            bh: Vec::new(),
            mlp_norm: Vec::new(),
            linears: Linears::default(),
        };
        Self {
            noise: Noise {
                values: vec![0; I::V::LEN * shape.noise_len()],
                len: shape.noise_len(),
                scales: ByRole::default(),
            },
            embedding: Vec::new(),
            layers: (0..shape.layers()).map(layer).collect(),
            head_norm: Vec::new(),
            head: Rank1Noise::default(),
        }
    }

    /// Computes the other fields from `self.noise`.
    pub fn load(&mut self, shape: Shape, master: &[i32]) {
        let noise = &self.noise;
        let indices = (shape.embedding().b..).step_by(4).take(shape.hidden() / 4);
        self.embedding.clear();
        I::enter(
            #[inline(always)]
            || {
                for at in indices {
                    self.embedding.push(noise.quad(at));
                }
            },
        );
        let load = |perturbed: &mut Perturbed<I::V>, vector| perturb::<I>(perturbed, vector, master, noise);
        for (index, perturbation) in self.layers.iter_mut().enumerate() {
            let layer = shape.layer(index);
            load(&mut perturbation.gru_norm, layer.gru_norm);
            load(&mut perturbation.bf, layer.bf);
            load(&mut perturbation.bh, layer.bh);
            load(&mut perturbation.mlp_norm, layer.mlp_norm);
            for (linear, matrices) in perturbation.linears.with_matrices(&layer) {
                linear.load(&matrices, noise);
            }
        }
        load(&mut self.head_norm, shape.head_norm());
        self.head.load(&[shape.head()], noise);
    }
}

fn perturb<I: Isa>(perturbed: &mut Perturbed<I::V>, vector: Vector, master: &[i32], noise: &Noise) {
    perturbed.clear();
    I::enter(
        #[inline(always)]
        || {
            for (quad, master) in master[vector.range()].as_chunks::<4>().0.iter().enumerate() {
                let e: [I::V; 4] = noise.quad(vector.e + 4 * quad);
                let offsets = each!(i < 4 => I::V::from_fn(|lane| vector_offset(e[i].lanes()[lane] as i8, noise.scales[vector.role])));
                let base = each!(i < 4 => I::V::splat(round_master(master[i]).into()));
                perturbed.push(each!(side < 2 => each!(i < 4 => signed(side, base[i], offsets[i]).sat())));
            }
        },
    );
}
