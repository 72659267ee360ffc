//! The EGG model in plain scalar integers. This defines the right answer for every back end.

use brood_es::Q16;

use crate::loss::{byte_loss, score_windows};
use crate::noise::{embedding_offset, linear_gain, vector_offset};
use crate::role::ByRole;
use crate::shape::{Layer, Matrix, VOCABULARY, Vector};
use crate::shard::{Evaluation, Shard};
use crate::state::Model;

/// How one member of the population differs from the model.
#[derive(Clone, Copy, Debug)]
pub struct Perturbation<'a> {
    /// All of its pair's noise.
    pub noise: &'a [i8],
    /// +1 or −1.
    pub sign: i32,
    /// The noise scales.
    pub scales: ByRole<Q16>,
}

/// A model, perturbed or not, as it reads one text.
#[derive(Clone, Debug)]
pub struct Member<'a> {
    model: &'a Model,
    perturbation: Option<Perturbation<'a>>,
    /// Each layer's GRU state, [layers][hidden].
    states: Vec<Vec<i8>>,
}

fn sat(value: i32) -> i8 {
    value.clamp(-128, 127) as i8
}

fn dot(x: &[i8], y: &[i8]) -> i32 {
    // At most 8,192 terms of 2¹⁴: the sum never wraps, and saying so lets the compiler use vectors.
    x.iter().zip(y).fold(0, |sum, (&x, &y)| sum.wrapping_add(i32::from(x) * i32::from(y)))
}

fn zip<A: Copy, B: Copy, C>(a: &[A], b: &[B], combine: impl Fn(A, B) -> C) -> Vec<C> {
    a.iter().zip(b).map(|(&a, &b)| combine(a, b)).collect()
}

impl<'a> Member<'a> {
    /// Starts from a zero state.
    pub fn new(model: &'a Model, perturbation: Option<Perturbation<'a>>) -> Self {
        let shape = model.shape();
        Self { model, perturbation, states: vec![vec![0; shape.hidden()]; shape.layers()] }
    }

    /// Trades its GRU states for `states`, so that a text can be put aside and taken up again.
    pub fn swap_states(&mut self, states: &mut Vec<Vec<i8>>) {
        std::mem::swap(&mut self.states, states);
    }

    /// Reads a byte and gives the logits of the next.
    pub fn forward(&mut self, byte: u8) -> [i8; VOCABULARY] {
        let shape = self.model.shape();
        let mut x = self.embed(byte);
        for index in 0..shape.layers() {
            let layer = shape.layer(index);
            self.states[index] = self.gru(&layer, &self.norm(layer.gru_norm, &x), &self.states[index]);
            x = zip(&x, &self.states[index], i8::saturating_add);
            let wide: Vec<i8> = self.linear(&[(layer.up, &self.norm(layer.mlp_norm, &x))]).map(sat).collect();
            x = self.linear(&[(layer.down, &wide)]).zip(&x).map(|(y, &x)| sat(y + i32::from(x))).collect();
        }
        let logits: Vec<i32> = self.linear(&[(shape.head(), &self.norm(shape.head_norm(), &x))]).collect();
        std::array::from_fn(|byte| sat(logits[byte]))
    }

    /// The summed cost of a window's bytes after the first, in 1/4096 bit.
    pub fn loss(mut self, window: &[u8]) -> u32 {
        window.windows(2).map(|two| byte_loss(&self.forward(two[0]), two[1])).sum()
    }

    fn embed(&self, byte: u8) -> Vec<i8> {
        let table = self.model.shape().embedding();
        let row = usize::from(byte);
        let offset = |column: usize| {
            self.perturbation.map_or(0, |p| {
                p.sign * embedding_offset(p.noise[table.a + row], p.noise[table.b + column], p.scales[table.role])
            })
        };
        let weights = self.model.row(table, row).iter().enumerate();
        weights.map(|(column, &weight)| sat(i32::from(weight) + offset(column))).collect()
    }

    fn vector(&self, vector: Vector) -> Vec<i8> {
        let offset = |i: usize| {
            self.perturbation.map_or(0, |p| p.sign * vector_offset(p.noise[vector.e + i], p.scales[vector.role]))
        };
        let weights = self.model.weights()[vector.range()].iter().enumerate();
        weights.map(|(i, &weight)| sat(i32::from(weight) + offset(i))).collect()
    }

    fn norm(&self, gains: Vector, x: &[i8]) -> Vec<i8> {
        let hidden = x.len() as i32;
        let scale = (hidden << 16) / x.iter().map(|&x| i32::from(x).abs()).sum::<i32>().max(hidden);
        zip(x, &self.vector(gains), |x, gain| sat((i32::from(x) * i32::from(gain) * scale + 32768) >> 16))
    }

    /// A linear layer: (Σ W·x ± (Σ x·b)·a) >> shift, over matrices that share their `a`.
    fn linear(&self, terms: &[(Matrix, &[i8])]) -> impl Iterator<Item = i32> {
        let first = terms[0].0;
        let gain = self.perturbation.map_or(0, |p| {
            p.sign
                * linear_gain(terms.iter().map(|(matrix, x)| dot(x, &p.noise[matrix.b..])).sum(), p.scales[first.role])
        });
        (0..first.rows).map(move |row| {
            let sum: i32 = terms.iter().map(|&(matrix, x)| dot(x, self.model.row(matrix, row))).sum();
            (sum + self.perturbation.map_or(0, |p| gain * i32::from(p.noise[first.a + row]))) >> first.shift()
        })
    }

    fn gru(&self, layer: &Layer, u: &[i8], h: &[i8]) -> Vec<i8> {
        let biased = |terms: &[(Matrix, &[i8])], biases: Vector| -> Vec<i32> {
            self.linear(terms).zip(self.vector(biases)).map(|(y, bias)| sat(y + i32::from(bias)).into()).collect()
        };
        let f: Vec<i32> = biased(&[(layer.wf, u), (layer.uf, h)], layer.bf).iter().map(|gate| gate + 128).collect();
        let gated = zip(&f, h, |f, h| ((f * i32::from(h)) >> 8) as i8);
        let n = biased(&[(layer.wh, u), (layer.uh, &gated)], layer.bh);
        // The new state lies between the old one and the candidate, so it fits int8.
        (0..h.len()).map(|i| (i32::from(h[i]) + ((f[i] * (n[i] - i32::from(h[i]))) >> 8)) as i8).collect()
    }
}

/// Runs both members of each of a shard's antithetic pairs on their windows of `text`.
pub fn evaluate(model: &Model, shard: &Shard, text: &[u8]) -> Evaluation {
    let mut noise = vec![0; model.shape().noise_len()];
    Evaluation::from_losses(shard.pairs.iter().map(|pair| {
        shard.seed.fill(pair, 0, &mut noise);
        let [plus, minus] = shard.windows(pair, text);
        [(1, plus), (-1, minus)].map(|(sign, window)| {
            let perturbation = Perturbation { noise: &noise, sign, scales: shard.noise };
            Member::new(model, Some(perturbation)).loss(window)
        })
    }))
}

/// The summed cost of every byte of `text` but its first, in 1/4096 bit.
pub fn score(model: &Model, text: &[u8]) -> u64 {
    score_windows(text).map(|window| u64::from(Member::new(model, None).loss(window))).sum()
}
