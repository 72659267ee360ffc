//! Adds each row's rank-1 perturbation to the outputs of a linear layer.

use multiversion::multiversion;

use super::Cores;
use super::lanes::LANES;
use crate::llm::TunedMatrix;
use crate::llm::pass::RowNoise;
use crate::llm::tuning::{fill_b, fill_noise};

/// The noise values that are made at a time.
const PIECE: usize = 256;
const JOB_ROWS: usize = 8;

/// `out += amplitude · scale · (b·x) · a`, for each row that has noise.
pub(super) fn perturb(
    cores: &Cores,
    tuned: &TunedMatrix,
    directions: &[i8],
    noise: &[RowNoise],
    x: &[f32],
    out: &mut [f32],
) {
    let (inputs, outputs) = (tuned.matrix.columns, tuned.matrix.rows);
    let work = 16 * (x.len() + out.len());
    let jobs = noise.chunks(JOB_ROWS).zip(x.chunks(JOB_ROWS * inputs)).zip(out.chunks_mut(JOB_ROWS * outputs));
    cores.each(jobs.collect(), work, &|((noise, x), out)| {
        for ((noise, x), out) in noise.iter().zip(x.chunks(inputs)).zip(out.chunks_mut(outputs)) {
            if noise.amplitude != 0.0 {
                perturb_row(tuned, directions, *noise, x, out);
            }
        }
    });
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn perturb_row(tuned: &TunedMatrix, directions: &[i8], noise: RowNoise, x: &[f32], out: &mut [f32]) {
    let mut values = [0; PIECE];
    let mut sums = [0.0; LANES];
    for (index, x) in x.chunks(PIECE).enumerate() {
        fill_b(noise.stream, &tuned.input, directions, index * PIECE, &mut values[..x.len().next_multiple_of(8)]);
        for (x, b) in x.chunks(LANES).zip(values.as_chunks::<LANES>().0) {
            for ((sum, x), &b) in sums.iter_mut().zip(x).zip(b) {
                *sum += x * f32::from(b);
            }
        }
    }
    let gain = noise.amplitude * sums.iter().sum::<f32>() * tuned.scale;
    for (index, out) in out.chunks_mut(PIECE).enumerate() {
        fill_noise(noise.stream, tuned.a_key, index * PIECE, &mut values[..out.len().next_multiple_of(8)]);
        for (out, &a) in out.iter_mut().zip(&values) {
            *out += gain * f32::from(a);
        }
    }
}
