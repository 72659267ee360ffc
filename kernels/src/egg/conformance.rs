//! Test bodies that hold any back end to the bits of the scalar one.

use std::sync::Arc;

use brood_egg::{ByRole, Context, Recipe, Request, Rule, Shape, Shard, State, Windows};
use brood_es::noise::split_mix;
use brood_es::{Fitness, PairRange, Q16, StepSeed};

use crate::egg::scalar::ScalarTrainer;
use crate::egg::{Text, Trainer};

/// Puts a state on the back end under test.
pub(crate) type Open<'a> = &'a dyn Fn(&State) -> Box<dyn Trainer>;

pub(crate) fn random_text(len: u64) -> Text {
    Arc::new((0..len).map(|index| split_mix(11, index) as u8).collect::<Vec<u8>>())
}

/// Master weights uniform within ±`limit`: at 127, most activations saturate.
pub(crate) fn random_state(shape: Shape, limit: u64) -> State {
    let master = |index| (split_mix(limit, index as u64) % (limit << 17)) as i32 - (limit << 16) as i32;
    State::new(shape, (0..shape.parameters()).map(master).collect()).unwrap()
}

/// Evaluates pairs with mild and with saturating weights and noise, and with both kinds of windows.
pub(crate) fn check_evaluation(open: Open<'_>, shape: Shape, pairs: u32, seq_len: usize) {
    let text = random_text(5000);
    let mut trainer = open(&State::initial(shape, 0));
    for (state, noise, windows) in [
        (State::initial(shape, 1), Q16::ONE, Windows::ByPair),
        (random_state(shape, 127), Q16(8 << 16), Windows::ByCohort),
    ] {
        // No two roles have the same scale, so that a back end cannot take one's for another's.
        let (seed, scales) = (StepSeed(noise.0.into()), ByRole::new(|role| Q16(noise.0 / 32 * (32 - role as u32))));
        let shard = Shard { seed, pairs: PairRange::new(3, 3 + pairs), seq_len, windows, noise: scales };
        trainer.restore(&state).unwrap();
        let expected = ScalarTrainer::new(&state).evaluate(&shard, &text).unwrap();
        assert!(expected.advantages.iter().any(|&advantage| advantage != 0));
        assert_eq!(trainer.evaluate(&shard, &text).unwrap(), expected, "{shape} at a noise scale of {noise}");
    }
}

/// Trains three steps under each rule and recipe.
pub(crate) fn check_training(open: Open<'_>, shape: Shape, population: u64) {
    let text = random_text(300);
    for (recipe, rule, state) in [
        (Recipe::One, Rule::Accumulate, random_state(shape, 127)),
        (Recipe::One, Rule::Threshold, State::initial(shape, 2)),
        (Recipe::Two, Rule::Accumulate, random_state(shape, 40)),
        (Recipe::Three, Rule::Accumulate, random_state(shape, 40)),
    ] {
        let (population, seq_len, steps) = (Some(population), Some(3), Some(3));
        let request =
            Request { population, seq_len, steps, recipe: Some(recipe), rule: Some(rule), ..Request::default() };
        let settings = request.resolve(&Context::default()).unwrap();
        let train = |trainer: &mut dyn Trainer| {
            let steps = (0..settings.steps).map(|step| {
                let shard = settings.shard(step, PairRange::new(0, settings.pairs()));
                let evaluation = trainer.evaluate(&shard, &text).unwrap();
                let fitness = Fitness::shape(settings.shaping(), &evaluation.advantages);
                trainer.sum_votes(shard.seed, 1, &fitness.values()[1..]).unwrap();
                let checksum = trainer.votes_checksum().unwrap();
                (evaluation, checksum, trainer.apply(settings.update(step, fitness.energy())).unwrap())
            });
            (steps.collect::<Vec<_>>(), trainer.state().unwrap())
        };
        let (found, expected) = (train(&mut *open(&state)), train(&mut ScalarTrainer::new(&state)));
        assert_eq!(found.0, expected.0, "{shape} under {rule} of recipe {recipe}");
        assert!(found.1 == expected.1 && found.1 != state, "{shape} under {rule} of recipe {recipe}");
    }
}

/// Scores texts that end before, at and after the end of a window.
pub(crate) fn check_scoring(open: Open<'_>, shape: Shape) {
    let state = random_state(shape, 40);
    let mut trainer = open(&state);
    for len in [0, 1, 2, 1025, 2060] {
        let text = random_text(len);
        let text = (*text).as_ref();
        assert_eq!(trainer.score(text), ScalarTrainer::new(&state).score(text), "{shape} on {len} bytes");
    }
}
