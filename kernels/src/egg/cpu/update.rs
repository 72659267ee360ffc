//! Moves the master weights by their votes, and takes digests, on all threads.

use brood_egg::{Move, Shape, Update, round_master};
use brood_es::{Applied, digest_weight};

use super::simd::Isa;
use crate::runtime::cpu::ThreadPool;

/// Weights in one job.
const PART: usize = 1 << 14;

/// Moves some consecutive weights of one tensor, given the first one's index.
type Part = fn(Move, usize, &mut [i32], &[i64]) -> Applied;

pub fn apply<I: Isa>(threads: &ThreadPool, shape: Shape, update: Update, master: &mut [i32], votes: &[i64]) -> Applied {
    apply_by(apply_part::<I>, threads, shape, update, master, votes)
}

fn apply_by(
    part: Part,
    threads: &ThreadPool,
    shape: Shape,
    update: Update,
    mut master: &mut [i32],
    votes: &[i64],
) -> Applied {
    let mut jobs = Vec::new();
    for (_, tensor) in shape.tensors() {
        let own = master.split_off_mut(..tensor.range().len()).expect("the tensors tile the weights");
        let how = update.of(tensor.role());
        jobs.extend(own.chunks_mut(PART).zip(tensor.range().step_by(PART)).map(|(part, at)| (part, at, how)));
    }
    let mut totals = vec![Applied::default(); threads.len()];
    threads.share(&mut totals, jobs.into_iter(), &|total, (master, at, how)| {
        *total = add(*total, part(how, at, master, &votes[at..]));
    });
    totals.into_iter().fold(Applied::default(), add)
}

fn add(a: Applied, b: Applied) -> Applied {
    Applied { up: a.up + b.up, down: a.down + b.down, digest: a.digest.wrapping_add(b.digest) }
}

fn apply_part<I: Isa>(how: Move, at: usize, master: &mut [i32], votes: &[i64]) -> Applied {
    I::enter(
        #[inline(always)]
        || {
            let mut applied = Applied::default();
            for (index, (master, &votes)) in master.iter_mut().zip(votes).enumerate() {
                let before = round_master(*master);
                *master = how.moved(*master, votes);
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
    threads.share(&mut totals, votes.chunks(PART).enumerate(), &|total, (part, votes)| {
        let terms =
            votes.iter().zip(part * PART..).map(|(&vote, index)| (vote as u64).wrapping_mul(digest_weight(index)));
        *total = terms.fold(*total, u64::wrapping_add);
    });
    totals.into_iter().fold(0, u64::wrapping_add)
}
