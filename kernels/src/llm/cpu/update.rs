//! Sums a step's votes, moves the deltas by them, and rewrites the running weights, a panel at a time.
//!
//! The base values and the deltas lie in panels, as the running weights do, so all three are walked in step.

use std::ops::Range;
use std::sync::Mutex;

use brood_es::Applied;
use memmap2::MmapMut;
use multiversion::multiversion;

use super::Cores;
use super::gemm::{Gemm, Panels};
use super::lanes::{LANES, Simd};
use super::weights::{allocate, pack};
use crate::error::Result;
use crate::llm::matrix::quantisation_steps;
use crate::llm::tuning::{DeltaStep, fill_b, fill_noise};
use crate::llm::{Dtype, Matrix, Member, TunedMatrix, Update, tuned_weight};
use crate::runtime::cpu::ThreadPool;

/// The columns whose votes are summed at a time.
const COLUMNS: usize = 256;
/// The pairs whose votes one `f32` GEMM sums. No sum then passes 2²⁴, so all are exact.
const VOTERS: usize = 512;

/// The state of one tuned matrix.
pub(super) struct TunedPanels {
    base: MmapMut,
    deltas: Vec<i16>,
}

/// What one panel's update works on, at some of its columns.
struct PanelPart<'a> {
    first_row: usize,
    base: &'a [u8],
    deltas: &'a mut [i16],
    weights: &'a mut [u8],
}

impl TunedPanels {
    pub(super) fn new(threads: &ThreadPool, matrix: &Matrix) -> Result<Self> {
        let stored = Matrix { dtype: matrix.values.dtype(), ..matrix.clone() };
        let len = matrix.rows.next_multiple_of(LANES) * matrix.columns;
        let mut base = allocate(len * stored.dtype.bytes(), "the base weights")?;
        pack(threads, &stored, &mut base, &mut [])?;
        Ok(Self { base, deltas: vec![0; len] })
    }

    /// As `[rows][columns]`.
    pub(super) fn deltas(&self, matrix: &Matrix) -> Vec<i16> {
        let mut all = Vec::with_capacity(matrix.rows * matrix.columns);
        for row in 0..matrix.rows {
            let panel = &self.deltas[row / LANES * LANES * matrix.columns..][..LANES * matrix.columns];
            all.extend(panel.iter().skip(row % LANES).step_by(LANES));
        }
        all
    }

    /// `weights` are the matrix's running panels, and `scales` its rows' scales if those are in int8.
    pub(super) fn update(
        &mut self,
        cores: &Cores,
        tuned: &TunedMatrix,
        directions: &[i8],
        update: &Update,
        weights: &mut [u8],
        scales: &[f32],
    ) -> Applied {
        let matrix = &tuned.matrix;
        let [base_bytes, weight_bytes] = [matrix.values.dtype().bytes(), matrix.dtype.bytes()];
        let voters: Vec<_> =
            update.voters.iter().map(|&(pair, fitness)| (Member::stream(update.seed, pair), fitness)).collect();
        let (step, panel_len) = (tuned.step(update), LANES * matrix.columns);
        let total = Mutex::new(Applied::default());
        for first in (0..matrix.columns).step_by(COLUMNS) {
            let columns = first..matrix.columns.min(first + COLUMNS);
            let b = transposed_b(tuned, directions, &voters, columns.clone());
            let column_factors: Vec<_> = columns.clone().map(TunedMatrix::column_digest_factor).collect();
            let part = |bytes: usize| columns.start * LANES * bytes..columns.end * LANES * bytes;
            let panels = self.base.chunks(panel_len * base_bytes).zip(self.deltas.chunks_mut(panel_len));
            let panels = panels.zip(weights.chunks_mut(panel_len * weight_bytes)).enumerate();
            let jobs = panels.map(|(index, ((base, deltas), weights))| PanelPart {
                first_row: index * LANES,
                base: &base[part(base_bytes)],
                deltas: &mut deltas[part(1)],
                weights: &mut weights[part(weight_bytes)],
            });
            cores.each(jobs.collect(), (16 + voters.len()) * matrix.rows * columns.len(), &|panel| {
                let votes = sum_votes(cores.simd, tuned, &voters, &b, panel.first_row, columns.len());
                let moved = move_deltas(tuned, step, panel.first_row, &votes, &column_factors, panel.deltas);
                rewrite_weights(tuned, scales, panel);
                *total.lock().expect("nothing panics with the lock") += moved;
            });
        }
        total.into_inner().expect("nothing panics with the lock")
    }
}

/// `[columns][voters]`.
fn transposed_b(tuned: &TunedMatrix, directions: &[i8], voters: &[(u64, i8)], columns: Range<usize>) -> Vec<f32> {
    let mut all = vec![0.0; columns.len() * voters.len()];
    let mut b = [0; COLUMNS];
    for (voter, &(stream, _)) in voters.iter().enumerate() {
        fill_b(stream, &tuned.input, directions, columns.start, &mut b);
        for (own, &b) in all[voter..].iter_mut().step_by(voters.len()).zip(&b) {
            *own = b.into();
        }
    }
    all
}

/// `[columns][LANES]`, for the panel that starts at `first_row`. The rows that pad the last panel get no votes.
fn sum_votes(
    simd: Simd,
    tuned: &TunedMatrix,
    voters: &[(u64, i8)],
    b: &[f32],
    first_row: usize,
    columns: usize,
) -> Vec<i32> {
    let rows = LANES.min(tuned.matrix.rows - first_row);
    let mut votes = vec![0; columns * LANES];
    for (index, some) in voters.chunks(VOTERS).enumerate() {
        let mut weighted_a = vec![[0; LANES]; some.len()];
        for (a, &(stream, fitness)) in weighted_a.iter_mut().zip(some) {
            fill_noise(stream, tuned.a_key, first_row, a);
            *a = a.map(|a| a * fitness);
            a[rows..].fill(0);
        }
        let weights = Panels::packed(bytemuck::cast_slice(&weighted_a), Dtype::Int8, some.len());
        let mut sums = vec![0.0; votes.len()];
        simd.gemm(Gemm { rows: columns, x: (&b[index * VOTERS..], voters.len()), sums: (&mut sums, LANES), weights });
        for (vote, sum) in votes.iter_mut().zip(sums) {
            *vote += sum as i32;
        }
    }
    votes
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn move_deltas(
    tuned: &TunedMatrix,
    step: DeltaStep,
    first_row: usize,
    votes: &[i32],
    column_factors: &[i32],
    deltas: &mut [i16],
) -> Applied {
    let (mut up, mut down, mut sums) = ([0u32; LANES], [0u32; LANES], [0i64; LANES]);
    let columns = deltas.as_chunks_mut::<LANES>().0.iter_mut().zip(votes.as_chunks::<LANES>().0);
    for ((deltas, votes), &factor) in columns.zip(column_factors) {
        for lane in 0..LANES {
            let moved = step.apply(deltas[lane], votes[lane]);
            up[lane] += u32::from(moved > deltas[lane]);
            down[lane] += u32::from(moved < deltas[lane]);
            sums[lane] += i64::from(moved) * i64::from(factor);
            deltas[lane] = moved;
        }
    }
    let mut applied = Applied::default();
    for lane in 0..LANES {
        let digest = (sums[lane] as u64).wrapping_mul(tuned.row_digest_factor(first_row + lane));
        applied += Applied { up: up[lane].into(), down: down[lane].into(), digest };
    }
    applied
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn rewrite_weights<'a>(tuned: &TunedMatrix, scales: &[f32], panel: PanelPart<'a>) {
    let unit = tuned.unit();
    let steps: [f32; LANES] =
        std::array::from_fn(|lane| scales.get(panel.first_row + lane).map_or(1.0, |&scale| quantisation_steps(scale)));
    let mut numbers = [0.0; COLUMNS * LANES];
    let numbers = &mut numbers[..panel.deltas.len()];
    tuned.matrix.values.dtype().read_all(panel.base, numbers);
    for (numbers, deltas) in numbers.as_chunks_mut::<LANES>().0.iter_mut().zip(panel.deltas.as_chunks::<LANES>().0) {
        for lane in 0..LANES {
            numbers[lane] = tuned_weight(numbers[lane], unit, deltas[lane]) * steps[lane];
        }
    }
    tuned.matrix.dtype.write_all(panel.weights, numbers.iter().copied());
}
