//! Sums the votes. A matrix's are one int8 GEMM whose K dimension is the antithetic pairs: (fitness·a)ᵀ times b.

use std::ops::Range;

use brood_egg::{Matrix, Shape, Tensor, Vector};
use brood_es::StepSeed;

use super::gemm::PackedMatrix;
use super::simd::{Isa, Lanes, Sides, each, word};
use crate::runtime::cpu::ThreadPool;

/// Pairs summed in 32 bits before the sum is widened; few enough for their noise to stay in the cache.
const BLOCK_PAIRS: usize = 256;
/// The most rows and columns of a matrix in one GEMM.
const TILE_SIDE: usize = 256;

/// A pair and its fitness.
#[derive(Clone, Copy, Default)]
pub struct Voter {
    pub pair: u32,
    pub fitness: i8,
}

/// Sets `votes` to those of pairs `first..first + fitness.len()`.
pub fn sum<I: Isa>(threads: &ThreadPool, shape: Shape, seed: StepSeed, first: u32, fitness: &[i8], votes: &mut [i64]) {
    let voters = voters(first, fitness);
    threads.for_each(jobs(shape, threads.len(), votes), &|(tensor, votes)| {
        votes.fill(0);
        match tensor {
            Tensor::Matrix(matrix) => add_matrix::<I>(matrix, seed, &voters, votes),
            Tensor::Gain(vector) | Tensor::Bias(vector) => add_vector::<I>(vector, seed, &voters, votes),
        }
    });
}

/// The pairs whose fitness is not zero, padded to whole K steps of four.
fn voters(first: u32, fitness: &[i8]) -> Vec<Voter> {
    let mut voters: Vec<Voter> = fitness.iter().zip(first..).map(|(&fitness, pair)| Voter { pair, fitness }).collect();
    voters.retain(|voter| voter.fitness != 0);
    voters.resize(voters.len().next_multiple_of(4), Voter::default());
    voters
}

/// Cuts the tensors, with their votes, into jobs, the largest first. Each job makes its own noise, so jobs are as
/// tall as they can be while every thread still gets a few.
fn jobs(shape: Shape, threads: usize, mut votes: &mut [i64]) -> Vec<(Tensor, &mut [i64])> {
    let job_size = shape.parameters() / (4 * threads);
    let mut jobs = Vec::new();
    for (_, tensor) in shape.tensors() {
        let job_votes = votes.split_off_mut(..tensor.range().len()).expect("there is a vote for each weight");
        let Tensor::Matrix(matrix) = tensor else {
            jobs.push((tensor, job_votes));
            continue;
        };
        let height = (job_size / matrix.columns).next_multiple_of(32).clamp(32, TILE_SIDE);
        for (index, job_votes) in job_votes.chunks_mut(height * matrix.columns).enumerate() {
            let part = Matrix { a: matrix.a + index * height, rows: job_votes.len() / matrix.columns, ..matrix };
            jobs.push((Tensor::Matrix(part), job_votes));
        }
    }
    jobs.sort_by_key(|(_, votes)| std::cmp::Reverse(votes.len()));
    jobs
}

fn add_vector<I: Isa>(vector: Vector, seed: StepSeed, voters: &[Voter], votes: &mut [i64]) {
    let mut e = vec![0; vector.len];
    let mut sums = vec![0_i16; vector.len];
    I::enter(
        #[inline(always)]
        || {
            // 256 terms of at most 4·31 fit i16.
            for voters in voters.chunks(256) {
                for &Voter { pair, fitness } in voters {
                    seed.fill(pair, vector.e, &mut e);
                    for (sum, &e) in sums.iter_mut().zip(&e) {
                        *sum += i16::from(fitness) * i16::from(e);
                    }
                }
                for (vote, sum) in votes.iter_mut().zip(&mut sums) {
                    *vote += i64::from(std::mem::take(sum));
                }
            }
        },
    );
}

pub fn add_matrix<I: Isa>(matrix: Matrix, seed: StepSeed, voters: &[Voter], votes: &mut [i64]) {
    let mut noise = Vec::new();
    let mut weighted_a = PackedMatrix::default();
    let mut b = Vec::new();
    for voters in voters.chunks(BLOCK_PAIRS) {
        interleave::<I>(&mut noise, seed, voters, matrix.a..matrix.a + matrix.rows, true);
        let blocks = noise.as_chunks::<4>().0;
        I::enter(
            #[inline(always)]
            || weighted_a.fill::<I>(matrix.rows, voters.len(), |block, quad| blocks[quad * matrix.rows / 4 + block]),
        );
        for start in (0..matrix.columns).step_by(TILE_SIDE) {
            let width = TILE_SIDE.min(matrix.columns - start);
            interleave::<I>(&mut noise, seed, voters, matrix.b + start..matrix.b + start + width, false);
            for column in (0..width).step_by(2 * I::V::LEN) {
                add_strip::<I>(
                    &weighted_a,
                    noise[column..].chunks(width),
                    &mut b,
                    &mut votes[start + column..],
                    matrix.columns,
                );
            }
        }
    }
}

/// Sets `out` to a `range` of the voters' noise, times their fitness if `weighted`, as [voters / 4][range][4].
fn interleave<I: Isa>(out: &mut Vec<[i8; 4]>, seed: StepSeed, voters: &[Voter], range: Range<usize>, weighted: bool) {
    out.resize(voters.len() / 4 * range.len(), [0; 4]);
    I::enter(
        #[inline(always)]
        || {
            let mut noise = [[0; TILE_SIDE]; 4];
            for (out, voters) in out.chunks_exact_mut(range.len()).zip(voters.as_chunks::<4>().0) {
                for (noise, voter) in noise.iter_mut().zip(voters) {
                    seed.fill(voter.pair, range.start, &mut noise[..range.len()]);
                }
                let factors = each!(voter < 4 => if weighted { voters[voter].fitness } else { 1 });
                for (index, out) in out.iter_mut().enumerate().take(TILE_SIDE) {
                    *out = each!(voter < 4 => factors[voter] * noise[voter][index]);
                }
            }
        },
    );
}

/// Adds the votes of two vectors of columns, whose `b` starts each item of `noise`, to rows that lie `stride` apart.
fn add_strip<'a, I: Isa>(
    weighted_a: &PackedMatrix,
    noise: impl Iterator<Item = &'a [[i8; 4]]>,
    b: &mut Vec<Sides<I::Quad>>,
    votes: &mut [i64],
    stride: usize,
) {
    b.clear();
    I::enter(
        #[inline(always)]
        || {
            for columns in noise {
                b.push(each!(side < 2 => {
                    let columns = &columns[side * I::V::LEN..][..I::V::LEN];
                    I::pack(I::V::from_fn(|lane| word(columns[lane])).unpack())
                }));
            }
            weighted_a.gemm::<I>(
                b,
                #[inline(always)]
                |block, sums| {
                    for row in 0..4 {
                        let votes = &mut votes[(4 * block + row) * stride..][..2 * I::V::LEN];
                        for (votes, sums) in votes.chunks_exact_mut(I::V::LEN).zip(&sums) {
                            for (vote, &sum) in votes.iter_mut().zip(sums[row].lanes()) {
                                *vote += i64::from(sum);
                            }
                        }
                    }
                },
            );
        },
    );
}
