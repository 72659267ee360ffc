//! Every instruction set of this CPU against the scalar model.

use std::fmt::Debug;
use std::sync::Arc;

use brood_es::noise::split_mix;
use brood_es::{PairRange, Q16, Shape, Shard, State, StepSeed, Update};

use super::{Cpu, Threads, isa};
use crate::{ScalarTrainer, Text, Trainer, Votes};

fn cpus(threads: usize) -> impl Iterator<Item = Cpu> {
    isa::survey(&Threads(threads.try_into().unwrap())).into_iter().filter_map(|(name, cpu)| {
        cpu.or_else(|| {
            eprintln!("{name}: SKIPPED, since this CPU lacks it");
            None
        })
    })
}

fn assert_scalar_bits<T: PartialEq + Debug>(state: &State, threads: usize, run: impl Fn(&mut dyn Trainer) -> T) {
    let expected = run(&mut ScalarTrainer::new(state));
    for cpu in cpus(threads) {
        let found = run(&mut *cpu.trainer(state).unwrap());
        assert!(found == expected, "{} differs at {}: {:.300}", cpu.name(), state.shape(), format!("{found:?}"));
    }
}

fn state_of(hidden: u64, layers: u64, weight: impl Fn(u64) -> i32) -> State {
    let shape = Shape::new(hidden, layers).unwrap();
    State::new(shape, (0..shape.parameters() as u64).map(|index| weight(split_mix(hidden, index))).collect()).unwrap()
}

/// Master weights uniform within ±`limit`.
fn uniform(hidden: u64, layers: u64, limit: i32) -> State {
    state_of(hidden, layers, |bits| (bits % ((limit as u64) << 17)) as i32 - (limit << 16))
}

fn text(len: u64) -> Vec<u8> {
    (0..len).map(|index| split_mix(3, index) as u8).collect()
}

fn fitness(len: u64) -> Vec<i8> {
    (0..len).map(|pair| (split_mix(4, pair) % 9) as i8 - 4).collect()
}

fn assert_evaluates(state: &State, threads: usize, pairs: PairRange, seq_len: usize, noise: Q16) {
    let text: Text = Arc::new(text(5000));
    let shard = Shard { seed: StepSeed(11), pairs, seq_len, noise };
    assert_scalar_bits(state, threads, |trainer| trainer.evaluate(&shard, &text).unwrap());
}

fn votes(trainer: &mut dyn Trainer) -> Vec<i64> {
    let Votes::Host(votes) = trainer.votes() else { panic!("a CPU's votes are on the host") };
    votes.to_vec()
}

#[test]
fn any_width_depth_and_size_of_weights() {
    for (hidden, layers) in [(32, 3), (64, 1), (96, 2), (288, 1)] {
        for limit in [1, 15, 40, 70, 127] {
            assert_evaluates(&uniform(hidden, layers, limit), 2, PairRange::new(5, 8), 600 / hidden as usize, Q16::ONE);
        }
    }
}

#[test]
fn any_shard_window_and_number_of_threads() {
    let state = State::initial(Shape::new(32, 2).unwrap(), 1);
    for (threads, start, end, seq_len) in [(1, 0, 0, 4), (1, 0, 1, 1), (2, 3, 40, 8), (7, 9, 74, 17)] {
        assert_evaluates(&state, threads, PairRange::new(start, end), seq_len, Q16::ONE);
    }
    assert_evaluates(&uniform(32, 1, 30), 3, PairRange::new(0, 1), 4096, Q16::ONE);
    assert_evaluates(&state, 2, PairRange::new((1 << 25) - 3, 1 << 25), 3, Q16::ONE);
}

#[test]
fn saturating_weights_at_any_noise_scale() {
    let extreme = |bits: u64| if bits & 1 == 0 { 127 << 16 } else { -127 << 16 };
    let alike = [127, -127, 65, -65, 64, 0].map(|weight| state_of(64, 2, |_| weight << 16));
    for state in alike.into_iter().chain([state_of(64, 2, extreme), uniform(64, 2, 20)]) {
        for noise in [Q16(19661), Q16(100_000), Q16(8 << 16)] {
            assert_evaluates(&state, 1, PairRange::new(0, 17), 3, noise);
        }
    }
}

#[test]
#[ignore = "takes a gigabyte and several seconds"]
fn the_widest_model() {
    for state in [uniform(2048, 1, 127), state_of(2048, 1, |_| 127 << 16)] {
        assert_evaluates(&state, 2, PairRange::new(0, 2), 2, Q16(8 << 16));
    }
}

#[test]
fn scores_of_any_length_between_evaluations() {
    let (text, state) = (text(34_000), uniform(32, 1, 30));
    let shard = Shard { seed: StepSeed(1), pairs: PairRange::new(0, 3), seq_len: 2, noise: Q16::ONE };
    let shared: Text = Arc::new(text.clone());
    for lengths in [&[0, 1, 2, 1026][..], &[34_000]] {
        assert_scalar_bits(&state, 3, |trainer| {
            let both = |&len| (trainer.evaluate(&shard, &shared).unwrap(), trainer.score(&text[..len]).unwrap());
            lengths.iter().map(both).collect::<Vec<_>>()
        });
    }
}

#[test]
fn votes_of_any_pairs() {
    for (hidden, threads, pairs) in [(32, 1, 700), (96, 5, 37), (288, 2, 6)] {
        assert_scalar_bits(&uniform(hidden, 1, 15), threads, |trainer| {
            [fitness(pairs), vec![-4; pairs as usize], vec![0; 5], vec![]].map(|fitness| {
                trainer.sum_votes(StepSeed(5), 77, &fitness).unwrap();
                (votes(trainer), trainer.votes_checksum().unwrap())
            })
        });
    }
}

#[test]
fn votes_past_32_bits() {
    // Fitness follows the sign of one weight's a·b, so that its votes grow by about 1,000 a pair.
    const PAIRS: u32 = 2_200_000;
    let (seed, matrix) = (StepSeed(9), Shape::new(32, 1).unwrap().layer(0).wf);
    let first = |pair, at| {
        let mut values = [0; 8];
        seed.fill(pair, at, &mut values);
        i64::from(values[0])
    };
    let products = (0..PAIRS).map(|pair| first(pair, matrix.a) * first(pair, matrix.b));
    let voters: Vec<(u32, i8)> = (0..).zip(products.clone().map(|product| 4 * product.signum() as i8)).collect();
    let expected: i64 = products.map(|product| 4 * product.abs()).sum();
    assert!(expected > i32::MAX.into());

    struct Corner<'a>(brood_es::Matrix, StepSeed, &'a [(u32, i8)]);
    impl isa::WithIsa for Corner<'_> {
        type Output = i64;

        fn with<I: super::Isa>(&self) -> i64 {
            let mut votes = [0; 8 * 32];
            super::votes::add_matrix::<I>(brood_es::Matrix { rows: 8, ..self.0 }, self.1, self.2, &mut votes);
            votes[0]
        }
    }
    for (name, found) in isa::survey(&Corner(matrix, seed, &voters)) {
        assert!(found.is_none_or(|found| found == expected), "{name}");
    }
}

#[test]
fn whole_steps_under_both_rules_and_a_restore() {
    let (text, first): (Text, _) = (Arc::new(text(500)), uniform(96, 1, 127));
    let updates = [
        Update::Accumulate { matrix: 1 << 30, vector: 1 << 34, decay: 6000 },
        Update::Threshold { matrix: 900, vector: 40 },
        Update::Accumulate { matrix: 1 << 38, vector: 1 << 42, decay: 0 },
    ];
    assert_scalar_bits(&first, 3, |trainer| {
        let shard = Shard { seed: StepSeed(2), pairs: PairRange::new(0, 9), seq_len: 2, noise: Q16::ONE };
        let steps = updates.map(|update| {
            trainer.sum_votes(shard.seed, 0, &fitness(9)).unwrap();
            (trainer.apply(update).unwrap(), trainer.evaluate(&shard, &text).unwrap(), trainer.state().unwrap())
        });
        trainer.restore(&first).unwrap();
        (steps, trainer.evaluate(&shard, &text).unwrap())
    });
}
