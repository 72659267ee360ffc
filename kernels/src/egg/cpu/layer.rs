//! One token through one layer, for two vectors of members. `brood_egg::member` has the same steps in scalar code.

use super::gemm::PackedMatrix;
use super::norm::Norm;
use super::perturbation::{LayerPerturbation, Rank1Noise};
use super::simd::{Block, Isa, Lanes, Sides, each};
use super::weights::Linears;

/// The activations between a layer's GEMMs.
pub struct Activations<I: Isa> {
    /// The state, the norm's output and the gated state, [3][hidden / 4]: each of the GRU's GEMMs reads two
    /// neighbours.
    inputs: Vec<Sides<I::Quad>>,
    /// The gate, from 0 to 255, [hidden / 4].
    gate: Vec<Block<I::V>>,
    /// The MLP's intermediate activations, [hidden].
    intermediate: Vec<Sides<I::Quad>>,
}

/// A perturbed linear layer. It gives `epilogue`, which must be `#[inline(always)]`, each block of
/// (W·x ± (x·b)·a) >> shift with its index.
#[inline(always)]
pub fn linear<I: Isa>(
    matrix: &PackedMatrix,
    noise: &Rank1Noise<I>,
    x: &[Sides<I::Quad>],
    mut epilogue: impl FnMut(usize, Block<I::V>),
) {
    I::enter(
        #[inline(always)]
        move || {
            let gains = noise.gains(x);
            matrix.gemm::<I>(
                x,
                #[inline(always)]
                |block, sums| epilogue(block, noise.add_and_shift(block, sums, gains)),
            );
        },
    );
}

impl<I: Isa> Activations<I> {
    pub fn new(hidden: usize) -> Self {
        let zeros = [I::V::splat(0); 4];
        let quads = |len| vec![[I::pack(zeros); 2]; len];
        Self { inputs: quads(3 * hidden / 4), gate: vec![[zeros; 2]; hidden / 4], intermediate: quads(hidden) }
    }

    /// Takes consecutive tokens' residual stream through a layer whose GRU has the given `state`.
    pub fn run(
        &mut self,
        norm: &Norm,
        matrices: &Linears<PackedMatrix>,
        perturbation: &LayerPerturbation<I>,
        state: &mut [Block<I::V>],
        residuals: &mut [Block<I::V>],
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
        for x in residuals.chunks_exact_mut(quads) {
            norm.run::<I>(x, &perturbation.gru_norm, &mut self.inputs[quads..]);
            self.compute_gate(&matrices.gate, perturbation, state);
            self.update_state(&matrices.candidate, perturbation, state, x);
            norm.run::<I>(x, &perturbation.mlp_norm, &mut self.inputs[quads..]);
            self.mlp(matrices, perturbation, x);
        }
    }

    fn compute_gate(&mut self, matrix: &PackedMatrix, perturbation: &LayerPerturbation<I>, state: &[Block<I::V>]) {
        let (input, gated) = self.inputs.split_at_mut(2 * state.len());
        let gate = &mut self.gate[..];
        let biases = &perturbation.bf[..];
        linear(
            matrix,
            &perturbation.linears.gate,
            input,
            #[inline(always)]
            move |block, y| {
                let bias = &biases[block];
                let h = &state[block];
                let f = each!(side < 2 => each!(i < 4 => y[side][i].add(bias[side][i]).sat().add(I::V::splat(128))));
                gated[block] = each!(side < 2 => I::pack(each!(i < 4 => h[side][i].mul_short(f[side][i]).shr(8))));
                gate[block] = f;
            },
        );
    }

    fn update_state(
        &mut self,
        matrix: &PackedMatrix,
        perturbation: &LayerPerturbation<I>,
        state: &mut [Block<I::V>],
        x: &mut [Block<I::V>],
    ) {
        let (packed_state, input) = self.inputs.split_at_mut(state.len());
        let gate = &self.gate[..];
        let biases = &perturbation.bh[..];
        linear(
            matrix,
            &perturbation.linears.candidate,
            input,
            #[inline(always)]
            move |block, y| {
                let bias = &biases[block];
                let f = &gate[block];
                let old = &state[block];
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

    fn mlp(&mut self, matrices: &Linears<PackedMatrix>, perturbation: &LayerPerturbation<I>, x: &mut [Block<I::V>]) {
        let intermediate = &mut self.intermediate[..];
        linear(
            &matrices.up,
            &perturbation.linears.up,
            &self.inputs[x.len()..2 * x.len()],
            #[inline(always)]
            move |block, y| intermediate[block] = each!(side < 2 => I::pack(y[side])),
        );
        linear(
            &matrices.down,
            &perturbation.linears.down,
            &self.intermediate,
            #[inline(always)]
            move |block, y| add_residual(&mut x[block], y),
        );
    }
}

#[inline(always)]
fn add_residual<V: Lanes>(x: &mut Block<V>, y: Block<V>) {
    *x = each!(side < 2 => each!(i < 4 => x[side][i].add(y[side][i]).sat()));
}
