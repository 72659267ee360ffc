//! The operations that carry a state of fixed size from token to token.

use std::iter::repeat;

use multiversion::multiversion;

use super::Cores;
use super::columns::Columns;
use super::rows::{dot, sigmoid};
use crate::llm::exponential::exp;

/// The channels in one thread's job of a convolution.
const CHANNELS: usize = 512;

/// Convolves one sequence's rows. `past` is its last `taps − 1` rows, the oldest first.
pub(super) fn convolve(cores: &Cores, x: &[f32], taps: &[f32], past: &mut [f32], out: &mut [f32]) {
    let (all, width) = ([past, x].concat(), taps.len() - past.len());
    let count = taps.len() / width;
    cores.each(Columns::split(out, width, repeat(CHANNELS)), 4 * count * x.len(), &|mut out| {
        let channels = out.range.clone();
        let by_age = |age: usize| {
            taps[channels.start * count..channels.end * count].chunks(count).map(|taps| taps[age]).collect()
        };
        let taps: Vec<Vec<f32>> = (0..count).map(by_age).collect();
        for row in 0..x.len() / width {
            let out = out.row(row);
            out.fill(0.0);
            for (taps, x) in taps.iter().zip(all[row * width..].chunks(width)) {
                out.iter_mut().zip(taps).zip(&x[channels.clone()]).for_each(|((out, tap), x)| *out += tap * x);
            }
        }
    });
    past.copy_from_slice(&all[x.len()..]);
}

/// One sequence's rows of the inputs that `DeltaRule` describes.
pub(super) struct DeltaRows<'a> {
    pub(super) queries: &'a [f32],
    pub(super) keys: &'a [f32],
    pub(super) values: &'a [f32],
    pub(super) dt: &'a [f32],
    pub(super) beta: &'a [f32],
    pub(super) a: &'a [f32],
    pub(super) key_dim: usize,
}

impl DeltaRows<'_> {
    /// `state` is `[value heads][value_dim][key_dim]`.
    pub(super) fn run(&self, cores: &Cores, state: &mut [f32], out: &mut [f32]) {
        let (width, work) = (state.len() / self.key_dim, 4 * out.len() * self.key_dim);
        let value_dim = width / self.a.len();
        let heads = state.chunks_mut(value_dim * self.key_dim).zip(Columns::split(out, width, repeat(value_dim)));
        cores.each(heads.enumerate().collect(), work, &|(head, (state, out))| self.head(head, state, out));
    }

    fn head(&self, head: usize, state: &mut [f32], mut out: Columns<'_>) {
        let (heads, key_dim) = (self.a.len(), self.key_dim);
        let rows = self.dt.len() / heads;
        let key_heads = self.keys.len() / rows / key_dim;
        for row in 0..rows {
            let (at, key_at) = (row * heads + head, (row * key_heads + head / (heads / key_heads)) * key_dim);
            let (query, key) = (&self.queries[key_at..][..key_dim], &self.keys[key_at..][..key_dim]);
            let (decay, beta) = (exp(-self.a[head] * softplus(self.dt[at])), sigmoid(self.beta[at]));
            let values = &self.values[at * out.range.len()..];
            correct(state, [query, key, values], decay, beta, out.row(row));
        }
    }
}

/// Takes one head's state past one token.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn correct(state: &mut [f32], token: [&[f32]; 3], decay: f32, beta: f32, out: &mut [f32]) {
    let [query, key, values] = token;
    for ((state, value), out) in state.chunks_mut(key.len()).zip(values).zip(out) {
        let correction = beta * (value - decay * dot(state, key));
        state.iter_mut().zip(key).for_each(|(state, key)| *state = *state * decay + correction * key);
        *out = dot(state, query);
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
