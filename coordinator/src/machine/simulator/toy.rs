//! A task whose state is one word, so that a run takes microseconds and any wrong input shows in its result.

use brood_egg::Settings;
use brood_es::Fitness;
use brood_es::noise::split_mix;
use brood_proto::wire::Votes;

pub(super) const FIRST_STATE: u64 = 1;

pub(super) fn advantages(state: u64, seed: u64, first: u32, pairs: u32) -> Vec<i32> {
    (first..first + pairs).map(|pair| split_mix(state ^ seed, pair.into()) as i32 >> 20).collect()
}

fn sum_votes(seed: u64, first: u32, fitness: &Fitness) -> u64 {
    let vote = |(pair, value): (u32, i8)| split_mix(seed, pair.into()).wrapping_mul(value as u64);
    (first..).zip(fitness.values()).map(vote).fold(0, u64::wrapping_add)
}

/// Linear in the pairs, and so its own checksum.
pub(super) fn votes(votes: &Votes) -> u64 {
    sum_votes(votes.seed, votes.first, &Fitness::from_packed(votes.fitness.to_vec(), votes.pairs as usize).unwrap())
}

pub(super) fn apply(state: u64, votes: u64, energy: u64) -> u64 {
    split_mix(state ^ votes, energy)
}

/// Every state of an undisturbed run.
pub(super) fn states(settings: &Settings) -> Vec<u64> {
    let mut states = vec![FIRST_STATE];
    for step in 0..settings.steps {
        let (state, seed) = (states[step as usize], settings.step_seed(step).0);
        let fitness = Fitness::shape(settings.rule.shaping(), &advantages(state, seed, 0, settings.pairs()));
        states.push(apply(state, sum_votes(seed, 0, &fitness), fitness.energy()));
    }
    states
}
