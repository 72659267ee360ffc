//! Moves the master weights by their votes, and takes digests, on all threads.

use brood_egg::{Move, Shape, Update, round_master};
use brood_es::{Applied, digest_weight};

use super::simd::Isa;
use crate::runtime::cpu::ThreadPool;

/// Weights in one job.
const JOB_WEIGHTS: usize = 1 << 14;

/// Moves some consecutive weights of one tensor, given the first one's index.
type ApplyPart = fn(Move, usize, &mut [i32], &[i64]) -> Applied;

pub fn apply<I: Isa>(threads: &ThreadPool, shape: Shape, update: Update, master: &mut [i32], votes: &[i64]) -> Applied {
    apply_by(apply_part::<I>, threads, shape, update, master, votes)
}

/// This is not generic, so that it is compiled once for all instruction sets.
fn apply_by(
    apply_part: ApplyPart,
    threads: &ThreadPool,
    shape: Shape,
    update: Update,
    mut master: &mut [i32],
    votes: &[i64],
) -> Applied {
    let mut jobs = Vec::new();
    for (_, tensor) in shape.tensors() {
        let weights = master.split_off_mut(..tensor.range().len()).expect("the tensors tile the weights");
        let rule = update.of(tensor.role());
        for (part, at) in weights.chunks_mut(JOB_WEIGHTS).zip(tensor.range().step_by(JOB_WEIGHTS)) {
            jobs.push((part, at, rule));
        }
    }
    let mut totals = vec![Applied::default(); threads.len()];
    threads.share(&mut totals, jobs.into_iter(), &|total, (master, at, rule)| {
        *total = add(*total, apply_part(rule, at, master, &votes[at..]));
    });
    totals.into_iter().fold(Applied::default(), add)
}

fn add(a: Applied, b: Applied) -> Applied {
    Applied { up: a.up + b.up, down: a.down + b.down, digest: a.digest.wrapping_add(b.digest) }
}

fn apply_part<I: Isa>(rule: Move, at: usize, master: &mut [i32], votes: &[i64]) -> Applied {
    I::enter(
        #[inline(always)]
        || {
            let mut applied = Applied::default();
            for (index, (master, &votes)) in master.iter_mut().zip(votes).enumerate() {
                let before = round_master(*master);
                *master = rule.moved(*master, votes);
                let after = round_master(*master);
                let digest = (*master as u64).wrapping_mul(digest_weight(at + index));
                applied = add(applied, Applied { up: (after > before).into(), down: (after < before).into(), digest });
            }
            applied
        },
    )
}

/// [`brood_es::votes_checksum`], on all threads.
pub fn checksum(threads: &ThreadPool, votes: &[i64]) -> u64 {
    let mut totals = vec![0_u64; threads.len()];
    threads.share(&mut totals, votes.chunks(JOB_WEIGHTS).enumerate(), &|total, (part, votes)| {
        for (&vote, index) in votes.iter().zip(part * JOB_WEIGHTS..) {
            *total = total.wrapping_add((vote as u64).wrapping_mul(digest_weight(index)));
        }
    });
    totals.into_iter().fold(0, u64::wrapping_add)
}
