//! One token through one layer, for two vectors of members. `brood_egg::member` has the same steps in plain words.

use super::matrix::Packed;
use super::norm::Norm;
use super::perturbation::{Factors, LayerPerturbation};
use super::simd::{Block, Both, Isa, Lanes, each};

/// The activations between a layer's products.
pub struct Activations<I: Isa> {
    /// The state, the norm's output and the gated state, [3][hidden / 4]: each GRU product reads two neighbours.
    inputs: Vec<Both<I::Quad>>,
    /// The gate, from 0 to 255, [hidden / 4].
    gate: Vec<Block<I::V>>,
    /// The MLP's wide activations, [hidden].
    wide: Vec<Both<I::Quad>>,
}

/// Gives `finish`, which must be `#[inline(always)]`, each block of (W·x ± (x·b)·a) >> shift with its index.
#[inline(always)]
pub fn product<I: Isa>(
    matrix: &Packed,
    factors: &Factors<I>,
    x: &[Both<I::Quad>],
    mut finish: impl FnMut(usize, Block<I::V>),
) {
    I::enter(
        #[inline(always)]
        move || {
            let gains = factors.gains(x);
            matrix.multiply::<I>(
                x,
                #[inline(always)]
                |block, sums| finish(block, factors.finish(block, sums, gains)),
            );
        },
    );
}

impl<I: Isa> Activations<I> {
    pub fn new(hidden: usize) -> Self {
        let zeros = [I::V::splat(0); 4];
        let quads = |len| vec![[I::pack(zeros); 2]; len];
        Self { inputs: quads(3 * hidden / 4), gate: vec![[zeros; 2]; hidden / 4], wide: quads(hidden) }
    }

    /// Takes consecutive tokens' residual streams through a layer whose GRU has the given `state`.
    pub fn run(
        &mut self,
        norm: &Norm,
        matrices: &[Packed; 4],
        own: &LayerPerturbation<I>,
        state: &mut [Block<I::V>],
        streams: &mut [Block<I::V>],
    ) {
        let quads = state.len();
        I::enter(
            #[inline(always)]
            || {
                for (input, h) in self.inputs.iter_mut().zip(&*state) {
                    *input = each!(side < 2 => I::pack(h[side]));
                }
            },
        );
        for x in streams.chunks_exact_mut(quads) {
            norm.run::<I>(x, &own.gru_norm, &mut self.inputs[quads..]);
            self.open_gate(&matrices[0], own, state);
            self.update_state(&matrices[1], own, state, x);
            norm.run::<I>(x, &own.mlp_norm, &mut self.inputs[quads..]);
            self.mlp(matrices, own, x);
        }
    }

    fn open_gate(&mut self, matrix: &Packed, own: &LayerPerturbation<I>, state: &[Block<I::V>]) {
        let (input, gated) = self.inputs.split_at_mut(2 * state.len());
        let (gate, biases) = (&mut self.gate[..], &own.bf[..]);
        product(
            matrix,
            &own.factors[0],
            input,
            #[inline(always)]
            move |block, y| {
                let (bias, h) = (&biases[block], &state[block]);
                let f = each!(side < 2 => each!(i < 4 => y[side][i].add(bias[side][i]).sat().add(I::V::splat(128))));
                gated[block] = each!(side < 2 => I::pack(each!(i < 4 => h[side][i].mul_short(f[side][i]).shr(8))));
                gate[block] = f;
            },
        );
    }

    fn update_state(
        &mut self,
        matrix: &Packed,
        own: &LayerPerturbation<I>,
        state: &mut [Block<I::V>],
        x: &mut [Block<I::V>],
    ) {
        let (packed_state, input) = self.inputs.split_at_mut(state.len());
        let (gate, biases) = (&self.gate[..], &own.bh[..]);
        product(
            matrix,
            &own.factors[1],
            input,
            #[inline(always)]
            move |block, y| {
                let (bias, f, old) = (&biases[block], &gate[block], &state[block]);
                let h = each!(side < 2 => each!(i < 4 => {
                    let n = y[side][i].add(bias[side][i]).sat();
                    old[side][i].add(n.sub(old[side][i]).mul_short(f[side][i]).shr(8))
                }));
                state[block] = h;
                packed_state[block] = each!(side < 2 => I::pack(h[side]));
                add_residual(&mut x[block], h);
            },
        );
    }

    fn mlp(&mut self, matrices: &[Packed; 4], own: &LayerPerturbation<I>, x: &mut [Block<I::V>]) {
        let wide = &mut self.wide[..];
        product(
            &matrices[2],
            &own.factors[2],
            &self.inputs[x.len()..2 * x.len()],
            #[inline(always)]
            move |block, y| wide[block] = each!(side < 2 => I::pack(y[side])),
        );
        product(
            &matrices[3],
            &own.factors[3],
            &self.wide,
            #[inline(always)]
            move |block, y| add_residual(&mut x[block], y),
        );
    }
}

#[inline(always)]
fn add_residual<V: Lanes>(x: &mut Block<V>, y: Block<V>) {
    *x = each!(side < 2 => each!(i < 4 => x[side][i].add(y[side][i]).sat()));
}
