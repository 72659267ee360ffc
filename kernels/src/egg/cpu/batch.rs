//! Runs two vectors of members over their windows, from the embedding to the loss.

use brood_egg::loss::{EXP2, log_sum};
use brood_egg::{Shape, VOCABULARY};

use super::layer::{Activations, linear};
use super::perturbation::{Perturbation, signed};
use super::simd::{Block, Isa, Lanes, Sides, each, word};
use super::weights::Weights;

/// Tokens that pass one layer before the next layer starts, so that a deep model's weights are reused in the cache.
const CHUNK_TOKENS: usize = 8;

/// The first octave of [`EXP2`] with one more bit, less 2¹⁶ so that it fits 16 bits. A rounding shift of entry `i % 16`
/// by `i / 16` gives `EXP2[i]`, so the whole table fits in a register. The extra bit is searched for here.
const EXP2_OCTAVE: [u16; 16] = {
    let mut table = [0; 16];
    let mut i = 0;
    while i < 16 {
        let mut doubled = 2 * EXP2[i] - 1;
        let mut octave = 0;
        while octave < 16 {
            if (doubled >> octave).div_ceil(2) != EXP2[16 * octave + i] {
                assert!(doubled < 2 * EXP2[i]);
                doubled += 1;
                octave = 0;
            } else {
                octave += 1;
            }
        }
        table[i] = (doubled - 65536) as u16;
        i += 1;
    }
    table
};

/// One thread's buffers for a batch.
pub struct Batch<I: Isa> {
    pub perturbation: Perturbation<I>,
    activations: Activations<I>,
    /// The GRUs' states, [layers][hidden / 4].
    states: Vec<Block<I::V>>,
    /// The residual stream of a chunk of tokens, [CHUNK_TOKENS][hidden / 4].
    residuals: Vec<Block<I::V>>,
    /// Rows of the embedding, four channels to a lane, [hidden / 4].
    rows: Vec<I::V>,
    /// The head's input, [hidden / 4].
    normed: Vec<Sides<I::Quad>>,
    /// [256 / 4].
    logits: Vec<Block<I::V>>,
}

impl<I: Isa> Batch<I> {
    pub fn new(shape: Shape) -> Self {
        let quads = shape.hidden() / 4;
        let zero = I::V::splat(0);
        let blocks = |len| vec![[[zero; 4]; 2]; len];
        Self {
            perturbation: Perturbation::new(shape),
            activations: Activations::new(shape.hidden()),
            states: blocks(shape.layers() * quads),
            residuals: blocks(CHUNK_TOKENS * quads),
            rows: vec![zero; quads],
            normed: vec![[I::pack([zero; 4]); 2]; quads],
            logits: blocks(VOCABULARY / 4),
        }
    }

    /// Each member's loss on its window. Windows may differ in length, and lanes past the last window stay idle.
    pub fn losses(&mut self, weights: &Weights, windows: Sides<&[&[u8]]>) -> Sides<Vec<u32>> {
        let quads = self.rows.len();
        let tokens = windows.iter().copied().flatten().map(|window| window.len() - 1).max().unwrap_or(0);
        let mut losses = windows.map(|windows| vec![0; windows.len()]);
        self.states.fill([[I::V::splat(0); 4]; 2]);
        for start in (0..tokens).step_by(CHUNK_TOKENS) {
            let chunk_len = CHUNK_TOKENS.min(tokens - start);
            for slot in 0..chunk_len {
                self.embed(weights, windows, start + slot, slot);
            }
            let layers = weights.layers.iter().zip(&self.perturbation.layers);
            for ((matrices, perturbation), state) in layers.zip(self.states.chunks_exact_mut(quads)) {
                self.activations.run(
                    &weights.norm,
                    matrices,
                    perturbation,
                    state,
                    &mut self.residuals[..chunk_len * quads],
                );
            }
            for slot in 0..chunk_len {
                self.compute_logits(weights, slot);
                self.add_losses(windows, start + slot + 1, &mut losses);
            }
        }
        losses
    }

    /// Sets a `slot` of the residual stream from byte `at` of each window.
    fn embed(&mut self, weights: &Weights, windows: Sides<&[&[u8]]>, at: usize, slot: usize) {
        let Perturbation { noise, embedding: b, .. } = &self.perturbation;
        let hidden = weights.shape.hidden();
        let table = weights.shape.embedding();
        let rows = &mut self.rows[..];
        let x = &mut self.residuals[slot * hidden / 4..];
        I::enter(
            #[inline(always)]
            || {
                let mut scaled_a = I::V::splat(0);
                for side in 0..2 {
                    // Where both sides read the same windows, their rows are gathered once.
                    if side == 0 || !std::ptr::eq(windows[0], windows[1]) {
                        for (lane, window) in windows[side].iter().enumerate().take(I::V::LEN) {
                            let byte = usize::from(window.get(at).copied().unwrap_or(0));
                            let row = weights.embedding[byte * hidden..][..hidden].as_chunks::<4>().0;
                            for (rows, quad) in rows.iter_mut().zip(row) {
                                rows.lanes_mut()[lane] = word(*quad);
                            }
                            scaled_a.lanes_mut()[lane] = i32::from(noise.values[lane * noise.len + table.a + byte])
                                * noise.scales[table.role].0 as i32;
                        }
                    }
                    for ((x, row), b) in x.iter_mut().zip(&*rows).zip(b) {
                        // This is `brood_egg::noise::embedding_offset`, on vectors.
                        let offsets = each!(i < 4 => scaled_a.mul(b[i]).add(I::V::splat(1 << 22)).shr(23));
                        let row = row.unpack();
                        x[side] = each!(i < 4 => signed(side, row[i], offsets[i]).sat());
                    }
                }
            },
        );
    }

    /// Sets the logits from a `slot` of the residual stream.
    fn compute_logits(&mut self, weights: &Weights, slot: usize) {
        let quads = self.rows.len();
        weights.norm.run::<I>(&self.residuals[slot * quads..][..quads], &self.perturbation.head_norm, &mut self.normed);
        let logits = &mut self.logits[..];
        linear(
            &weights.head,
            &self.perturbation.head,
            &self.normed,
            #[inline(always)]
            move |block, y| logits[block] = each!(side < 2 => each!(i < 4 => y[side][i].sat())),
        );
    }

    /// Adds the cross-entropy of byte `at` of each window that has one.
    fn add_losses(&self, windows: Sides<&[&[u8]]>, at: usize, losses: &mut Sides<Vec<u32>>) {
        I::enter(
            #[inline(always)]
            || {
                for side in 0..2 {
                    let (top, sum) = softmax_sum(&self.logits, side);
                    for (lane, (window, loss)) in windows[side].iter().zip(&mut losses[side]).enumerate() {
                        let Some(&byte) = window.get(at) else { continue };
                        let logit = self.logits[usize::from(byte) / 4][side][usize::from(byte) % 4].lanes()[lane];
                        *loss += log_sum(sum.lanes()[lane] as u32) + 256 * top.lanes()[lane].abs_diff(logit);
                    }
                }
            },
        );
    }
}

/// The top logit, and the sum of [`EXP2`] of each logit's distance below it.
#[inline(always)]
fn softmax_sum<V: Lanes>(logits: &[Block<V>], side: usize) -> (V, V) {
    let mut top = V::splat(-128);
    for block in logits {
        let [a, b, c, d] = block[side];
        top = top.max(a.max(b).max(c.max(d)));
    }
    let mut sum = V::splat(0);
    for block in logits {
        for logit in block[side] {
            let below = top.sub(logit);
            let doubled = below.look_up(&EXP2_OCTAVE).add(V::splat(65536)).shr_each(below.shr(4));
            sum = sum.add(doubled.add(V::splat(1)).shr(1));
        }
    }
    (top, sum)
}
