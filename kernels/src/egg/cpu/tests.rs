//! Every instruction set of this CPU against the scalar model. `isa::tests` names those that it lacks.

use std::fmt::Debug;

use brood_egg::{Shape, Shard, State, Windows};
use brood_es::noise::split_mix;
use brood_es::{PairRange, Q16, StepSeed};

use super::votes::Voter;
use super::{Cpu, Dispatch, MakeDispatch, isa};
use crate::egg::conformance::{check_evaluation, check_scoring, check_training, random_state, random_text};
use crate::{Error, ScalarTrainer, Trainer, Votes};

fn dispatches() -> impl Iterator<Item = Dispatch> {
    isa::on_each(&MakeDispatch).into_iter().filter_map(|isa| isa.output)
}

fn assert_scalar_bits<T: PartialEq + Debug>(state: &State, threads: usize, run: impl Fn(&mut dyn Trainer) -> T) {
    let expected = run(&mut ScalarTrainer::new(state));
    for dispatch in dispatches() {
        let found = run(&mut *(dispatch.trainer)(state, threads.try_into().unwrap()).unwrap());
        assert!(found == expected, "{} differs at {}: {:.300}", dispatch.name, state.shape(), format!("{found:?}"));
    }
}

/// Master weights drawn from a few int8 `values`.
fn state_of(hidden: u64, layers: u64, values: &[i32]) -> State {
    let shape = Shape::new(hidden, layers).unwrap();
    let master = |index| values[split_mix(hidden, index as u64) as usize % values.len()] << 16;
    State::new(shape, (0..shape.parameters()).map(master).collect()).unwrap()
}

fn uniform(hidden: u64, layers: u64, limit: u64) -> State {
    random_state(Shape::new(hidden, layers).unwrap(), limit)
}

fn fitness(len: u64) -> Vec<i8> {
    (0..len).map(|pair| (split_mix(4, pair) % 9) as i8 - 4).collect()
}

fn assert_evaluates(state: &State, threads: usize, pairs: PairRange, seq_len: usize, noise: Q16) {
    let text = random_text(5000);
    let shard = Shard { seed: StepSeed(11), pairs, seq_len, windows: Windows::ByPair, noise: noise.into() };
    assert_scalar_bits(state, threads, |trainer| trainer.evaluate(&shard, &text).unwrap());
}

fn votes(trainer: &mut dyn Trainer) -> Vec<i64> {
    let Votes::Host(votes) = trainer.votes() else { panic!("a CPU's votes are on the host") };
    votes.to_vec()
}

#[test]
fn the_checks_of_every_back_end() {
    for dispatch in dispatches() {
        let open = |state: &State| (dispatch.trainer)(state, 3.try_into().unwrap()).unwrap();
        check_evaluation(&open, Shape::new(64, 1).unwrap(), 19, 9);
        check_training(&open, Shape::new(96, 1).unwrap(), 18);
        check_scoring(&open, Shape::new(32, 1).unwrap());
    }
}

#[test]
fn too_many_threads_are_refused() {
    assert!(matches!(Cpu::new(100_000.try_into().ok()), Err(Error::Usage(_))));
}

#[test]
fn any_width_depth_and_size_of_weights() {
    for (hidden, layers) in [(32, 3), (64, 1), (96, 2), (288, 1)] {
        for limit in [1, 15, 70, 127] {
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
    // Two neighbours of 64 are the most that AVX2 multiplies without splitting their block.
    let values = [&[127][..], &[-127], &[127, -127], &[64, 65], &[-64, -65], &[64], &[0]];
    for state in values.map(|values| state_of(64, 2, values)).into_iter().chain([uniform(64, 2, 20)]) {
        for noise in [Q16(19661), Q16(100_000), Q16(8 << 16)] {
            assert_evaluates(&state, 1, PairRange::new(0, 17), 3, noise);
        }
    }
}

#[test]
#[ignore = "takes a gigabyte and several seconds"]
fn the_widest_model() {
    for state in [uniform(2048, 1, 127), state_of(2048, 1, &[127])] {
        assert_evaluates(&state, 2, PairRange::new(0, 2), 2, Q16(8 << 16));
    }
}

#[test]
fn scores_of_several_batches_between_evaluations() {
    let text = random_text(34_000);
    let shard = Shard {
        seed: StepSeed(1),
        pairs: PairRange::new(0, 3),
        seq_len: 2,
        windows: Windows::ByPair,
        noise: Q16::ONE.into(),
    };
    assert_scalar_bits(&uniform(32, 1, 30), 1, |trainer| {
        (trainer.evaluate(&shard, &text), trainer.score((*text).as_ref()), trainer.evaluate(&shard, &text))
    });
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
    let voter = |(pair, product): (u32, i64)| Voter { pair, fitness: 4 * product.signum() as i8 };
    let voters: Vec<Voter> = (0..).zip(products.clone()).map(voter).collect();
    let expected: i64 = products.map(|product| 4 * product.abs()).sum();
    assert!(expected > i32::MAX.into());

    struct Corner<'a>(brood_egg::Matrix, StepSeed, &'a [Voter]);
    impl isa::WithIsa for Corner<'_> {
        type Output = i64;

        fn with<I: super::Isa>(&self) -> i64 {
            let mut votes = [0; 8 * 32];
            super::votes::add_matrix::<I>(brood_egg::Matrix { rows: 8, ..self.0 }, self.1, self.2, &mut votes);
            votes[0]
        }
    }
    for isa in isa::on_each(&Corner(matrix, seed, &voters)) {
        assert!(isa.output.is_none_or(|found| found == expected), "{}", isa.name);
    }
}
