//! Sums the votes. A matrix's are one int8 product over the pairs: (fitness·a)ᵀ times b.

use std::ops::Range;

use brood_egg::{Matrix, Shape, Tensor, Vector};
use brood_es::StepSeed;

use super::matrix::Packed;
use super::simd::{Both, Isa, Lanes, each, word};
use crate::runtime::cpu::ThreadPool;

/// Pairs summed in 32 bits before the sum is widened; few enough for their noise to stay in the cache.
const PAIRS: usize = 256;
/// The most rows and columns of a matrix in one product.
const SIDE: usize = 256;

/// A pair and its fitness.
type Voter = (u32, i8);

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

/// The pairs that have a say, padded to a multiple of four.
fn voters(first: u32, fitness: &[i8]) -> Vec<Voter> {
    let mut voters: Vec<Voter> = fitness.iter().zip(first..).map(|(&fitness, pair)| (pair, fitness)).collect();
    voters.retain(|&(_, fitness)| fitness != 0);
    voters.resize(voters.len().next_multiple_of(4), (0, 0));
    voters
}

/// Cuts the tensors, with their votes, into jobs, the largest first. Each job makes its own noise, so jobs are as
/// tall as they can be while every thread still gets a few.
fn jobs(shape: Shape, threads: usize, mut votes: &mut [i64]) -> Vec<(Tensor, &mut [i64])> {
    let job_size = shape.parameters() / (4 * threads);
    let mut jobs = Vec::new();
    for (_, tensor) in shape.tensors() {
        let own = votes.split_off_mut(..tensor.range().len()).expect("there is a vote for each weight");
        let Tensor::Matrix(matrix) = tensor else {
            jobs.push((tensor, own));
            continue;
        };
        let height = (job_size / matrix.columns).next_multiple_of(32).clamp(32, SIDE);
        jobs.extend(own.chunks_mut(height * matrix.columns).enumerate().map(|(index, own)| {
            let part = Matrix { a: matrix.a + index * height, rows: own.len() / matrix.columns, ..matrix };
            (Tensor::Matrix(part), own)
        }));
    }
    jobs.sort_by_key(|(_, votes)| std::cmp::Reverse(votes.len()));
    jobs
}

fn add_vector<I: Isa>(vector: Vector, seed: StepSeed, voters: &[Voter], votes: &mut [i64]) {
    let (mut e, mut sums) = (vec![0; vector.len], vec![0_i16; vector.len]);
    I::enter(
        #[inline(always)]
        || {
            // 256 terms of at most 4·31 fit i16.
            for voters in voters.chunks(256) {
                for &(pair, fitness) in voters {
                    seed.fill(pair, vector.e, &mut e);
                    sums.iter_mut().zip(&e).for_each(|(sum, &e)| *sum += i16::from(fitness) * i16::from(e));
                }
                votes.iter_mut().zip(&mut sums).for_each(|(vote, sum)| *vote += i64::from(std::mem::take(sum)));
            }
        },
    );
}

pub fn add_matrix<I: Isa>(matrix: Matrix, seed: StepSeed, voters: &[Voter], votes: &mut [i64]) {
    let (mut noise, mut weighted_a, mut b) = (Vec::new(), Packed::default(), Vec::new());
    for voters in voters.chunks(PAIRS) {
        interleave::<I>(&mut noise, seed, voters, matrix.a..matrix.a + matrix.rows, true);
        let blocks = noise.as_chunks::<4>().0;
        I::enter(
            #[inline(always)]
            || weighted_a.fill::<I>(matrix.rows, voters.len(), |block, quad| blocks[quad * matrix.rows / 4 + block]),
        );
        for start in (0..matrix.columns).step_by(SIDE) {
            let width = SIDE.min(matrix.columns - start);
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

/// Sets `out` to some `places` of the voters' noise, times their fitness if `weighted`, as [voters / 4][places][4].
fn interleave<I: Isa>(out: &mut Vec<[i8; 4]>, seed: StepSeed, voters: &[Voter], places: Range<usize>, weighted: bool) {
    out.resize(voters.len() / 4 * places.len(), [0; 4]);
    I::enter(
        #[inline(always)]
        || {
            let mut noise = [[0; SIDE]; 4];
            for (out, voters) in out.chunks_exact_mut(places.len()).zip(voters.as_chunks::<4>().0) {
                for (noise, &(pair, _)) in noise.iter_mut().zip(voters) {
                    seed.fill(pair, places.start, &mut noise[..places.len()]);
                }
                let factors = each!(voter < 4 => if weighted { voters[voter].1 } else { 1 });
                for (place, out) in out.iter_mut().enumerate().take(SIDE) {
                    *out = each!(voter < 4 => factors[voter] * noise[voter][place]);
                }
            }
        },
    );
}

/// Adds the votes of two vectors of columns, whose `b` starts each item of `noise`, to rows that lie `stride` apart.
fn add_strip<'a, I: Isa>(
    weighted_a: &Packed,
    noise: impl Iterator<Item = &'a [[i8; 4]]>,
    b: &mut Vec<Both<I::Quad>>,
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
            weighted_a.multiply::<I>(
                b,
                #[inline(always)]
                |block, sums| {
                    for row in 0..4 {
                        let votes = &mut votes[(4 * block + row) * stride..][..2 * I::V::LEN];
                        for (votes, sums) in votes.chunks_exact_mut(I::V::LEN).zip(&sums) {
                            votes.iter_mut().zip(sums[row].lanes()).for_each(|(vote, &sum)| *vote += i64::from(sum));
                        }
                    }
                },
            );
        },
    );
}
