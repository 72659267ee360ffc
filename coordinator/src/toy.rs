//! A task whose state is one word, so that a run takes microseconds and any wrong input shows in its result.

use brood_es::noise::split_mix;
use brood_es::{
    Advantages, Costs, Direction, Fitness, HeldOut, JsonObject, Objective, Profile, Q16, Schedule, Shaping,
};
use brood_proto::wire::Votes;

use crate::{Manifest, RunSpec};

/// Minimizes a loss that is never negative, with snapshots and an all-reduce. Its costs are those of a tiny model.
pub(super) fn loss_profile(pairs: u32, steps: u64) -> Profile {
    Profile {
        task: "toy",
        settings: JsonObject::from([("pairs".into(), pairs.into())]),
        shown_settings: Vec::new(),
        steps,
        time_budget: None,
        pairs,
        seed_stream: split_mix(0, 2),
        schedule: Schedule::LinearDecay(Q16::ONE),
        advantages: Advantages::Integers { limit: 1 << 11, shaping: Shaping::MeanMagnitude },
        objective: Objective {
            name: "loss",
            unit: "nats",
            key: "nats",
            direction: Direction::Minimize,
            scale: 16.0,
            term_range: 0.0..=1024.0,
            terms_per_pair: 2,
        },
        costs: Costs { tokens_per_pair: 128, tokens_per_vote: 1, state_bytes: 1_279_232 },
        held_out: HeldOut { tokens_per_item: 1024, min_sample_items: 48, count_key: "tokens" },
        has_snapshots: true,
        has_all_reduce: true,
        has_rollouts: false,
    }
}

/// Maximizes a reward for rollouts that may be negative, with neither snapshots nor an all-reduce.
pub(super) fn reward_profile(pairs: u32, steps: u64) -> Profile {
    let other = loss_profile(pairs, steps);
    Profile {
        objective: Objective {
            name: "reward",
            unit: "",
            key: "reward",
            direction: Direction::Maximize,
            scale: 1.0,
            term_range: -1024.0..=1024.0,
            terms_per_pair: 2,
        },
        held_out: HeldOut { count_key: "prompts", tokens_per_item: other.costs.tokens_per_pair / 2, ..other.held_out },
        has_snapshots: false,
        has_all_reduce: false,
        has_rollouts: true,
        advantages: Advantages::Floats,
        ..other
    }
}

pub(super) fn spec(profile: Profile) -> RunSpec {
    RunSpec {
        manifest: Manifest::new(7, profile.task, None, &profile.settings),
        profile,
        datasets: Vec::new(),
        held_out_items: 2,
        first_state: None,
        summary_facts: JsonObject::from([("colour".into(), "red".into())]),
        facts: String::new(),
    }
}

/// The value of every term of the objective in `state`. It lies near the least that the profile allows.
pub(super) fn term(profile: &Profile, state: u64) -> f64 {
    profile.objective.term_range.start() + (state >> 56) as f64 / 4.0
}

pub(super) const FIRST_STATE: u64 = 1;

pub(super) fn advantages(state: u64, seed: u64, first: u32, pairs: u32) -> Vec<i32> {
    (first..first + pairs).map(|pair| split_mix(state ^ seed, pair.into()) as i32 >> 20).collect()
}

/// Those advantages as a worker sends them.
pub(super) fn encode(profile: &Profile, advantages: Vec<i32>) -> Vec<u8> {
    match profile.advantages {
        Advantages::Integers { .. } => Advantages::encode(advantages),
        Advantages::Floats => Advantages::encode_floats(advantages.into_iter().map(|value| f64::from(value) / 1e3)),
    }
}

fn sum_votes(seed: u64, first: u32, fitness: &Fitness) -> u64 {
    let vote = |(pair, value): (u32, i8)| split_mix(seed, pair.into()).wrapping_mul(value as u64);
    (first..).zip(fitness.values()).map(vote).fold(0, u64::wrapping_add)
}

/// Linear in the pairs, and so its own checksum.
pub(super) fn votes(votes: &Votes) -> u64 {
    sum_votes(votes.seed, votes.first, &Fitness::from_packed(votes.fitness.to_vec(), votes.pairs as usize).unwrap())
}

pub(super) fn apply(state: u64, votes: u64, energy: u64, steps: u64) -> u64 {
    split_mix(split_mix(state ^ votes, energy), steps)
}

/// Every state of an undisturbed run.
pub(super) fn states(profile: &Profile) -> Vec<u64> {
    let mut states = vec![FIRST_STATE];
    for step in 0..profile.steps {
        let state = states[step as usize];
        let seed = profile.step_seed(step).0;
        let bytes = encode(profile, advantages(state, seed, 0, profile.pairs));
        let fitness = profile.advantages.shape(&[&profile.advantages.check(bytes, profile.pairs as usize).unwrap()]);
        states.push(apply(state, sum_votes(seed, 0, &fitness), fitness.energy(), profile.steps));
    }
    states
}
