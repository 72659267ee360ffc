//! The operations that carry a state of fixed size from token to token.

use super::Cores;
use super::columns::Columns;
use super::rows::{dot, exp, sigmoid};

/// Convolves one sequence's rows. `past` is its last `taps − 1` rows, the oldest first.
pub(super) fn convolve(x: &[f32], width: usize, taps: &[f32], past: &mut [f32], out: &mut [f32]) {
    let (all, count) = ([past, x].concat(), taps.len() / width);
    for (row, out) in out.chunks_mut(width).enumerate() {
        for (channel, (out, taps)) in out.iter_mut().zip(taps.chunks(count)).enumerate() {
            *out = taps.iter().enumerate().map(|(age, tap)| tap * all[(row + age) * width + channel]).sum();
        }
    }
    past.copy_from_slice(&all[x.len()..]);
}

/// One sequence's rows of the inputs that `Delta` describes.
pub(super) struct DeltaRows<'a> {
    pub(super) queries: &'a [f32],
    pub(super) keys: &'a [f32],
    pub(super) values: &'a [f32],
    pub(super) times: &'a [f32],
    pub(super) strengths: &'a [f32],
    pub(super) rates: &'a [f32],
    pub(super) key_dim: usize,
}

impl DeltaRows<'_> {
    /// `state` is `[value heads][value_dim][key_dim]`.
    pub(super) fn run(&self, cores: &Cores, state: &mut [f32], out: &mut [f32]) {
        let (width, work) = (state.len() / self.key_dim, 4 * out.len() * self.key_dim);
        let value_dim = width / self.rates.len();
        let heads = state.chunks_mut(value_dim * self.key_dim).zip(Columns::split(out, width, value_dim));
        cores.each(heads.enumerate().collect(), work, &|(head, (state, out))| self.head(head, state, out));
    }

    fn head(&self, head: usize, state: &mut [f32], mut out: Columns<'_>) {
        let (heads, key_dim) = (self.rates.len(), self.key_dim);
        let rows = self.times.len() / heads;
        let key_heads = self.keys.len() / rows / key_dim;
        for row in 0..rows {
            let (at, key_at) = (row * heads + head, (row * key_heads + head / (heads / key_heads)) * key_dim);
            let (query, key) = (&self.queries[key_at..][..key_dim], &self.keys[key_at..][..key_dim]);
            let (decay, strength) = (exp(-self.rates[head] * softplus(self.times[at])), sigmoid(self.strengths[at]));
            let values = &self.values[at * out.range.len()..];
            for ((state, value), out) in state.chunks_mut(key_dim).zip(values).zip(out.row(row)) {
                let correction = strength * (value - decay * dot(state, key));
                state.iter_mut().zip(key).for_each(|(state, key)| *state = *state * decay + correction * key);
                *out = dot(state, query);
            }
        }
    }
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
