//! Moves the master weights by their votes, and takes digests, on all threads.

use brood_es::{Applied, Shape, Tensor, Update, digest_weight, round_master};

use super::simd::Isa;
use super::team::Team;

/// Weights in one job.
const PART: usize = 1 << 14;

/// Moves some consecutive weights of one tensor, given whether it is a matrix and the first weight's index.
type Part = fn(Update, bool, usize, &mut [i32], &[i64]) -> Applied;

pub fn apply<I: Isa>(team: &Team, shape: Shape, update: Update, master: &mut [i32], votes: &[i64]) -> Applied {
    apply_by(apply_part::<I>, team, shape, update, master, votes)
}

fn apply_by(part: Part, team: &Team, shape: Shape, update: Update, mut master: &mut [i32], votes: &[i64]) -> Applied {
    let mut jobs = Vec::new();
    for (_, tensor) in shape.tensors() {
        let own = master.split_off_mut(..tensor.range().len()).expect("the tensors tile the weights");
        let in_matrix = matches!(tensor, Tensor::Matrix(_));
        jobs.extend(own.chunks_mut(PART).zip(tensor.range().step_by(PART)).map(|(part, at)| (part, at, in_matrix)));
    }
    let mut totals = vec![Applied::default(); team.len()];
    team.share(&mut totals, jobs.into_iter(), &|total, (master, at, in_matrix)| {
        *total = add(*total, part(update, in_matrix, at, master, &votes[at..]));
    });
    totals.into_iter().fold(Applied::default(), add)
}

fn add(a: Applied, b: Applied) -> Applied {
    Applied { up: a.up + b.up, down: a.down + b.down, digest: a.digest.wrapping_add(b.digest) }
}

fn apply_part<I: Isa>(update: Update, in_matrix: bool, at: usize, master: &mut [i32], votes: &[i64]) -> Applied {
    I::enter(
        #[inline(always)]
        || {
            let mut applied = Applied::default();
            for (index, (master, &votes)) in master.iter_mut().zip(votes).enumerate() {
                let before = round_master(*master);
                *master = update.moved(*master, votes, in_matrix);
                let after = round_master(*master);
                let digest = (*master as u64).wrapping_mul(digest_weight(at + index));
                applied = add(applied, Applied { up: (after > before).into(), down: (after < before).into(), digest });
            }
            applied
        },
    )
}

/// [`brood_es::votes_checksum`], on all threads.
pub fn checksum(team: &Team, votes: &[i64]) -> u64 {
    let mut totals = vec![0_u64; team.len()];
    team.share(&mut totals, votes.chunks(PART).enumerate(), &|total, (part, votes)| {
        let terms =
            votes.iter().zip(part * PART..).map(|(&vote, index)| (vote as u64).wrapping_mul(digest_weight(index)));
        *total = terms.fold(*total, u64::wrapping_add);
    });
    totals.into_iter().fold(0, u64::wrapping_add)
}
