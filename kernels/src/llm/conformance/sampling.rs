//! Draws from logits that a table gives.

use brood_es::noise::split_mix;

use super::{Open, SHORT, input, noise};
use crate::llm::{Engine, Feed, Output, Program, SamplingParams, Want, logprob};

fn engine(open: Open<'_>, logits: &[f32]) -> Engine {
    let mut program = Program::default();
    let x = input(&mut program, logits, logits.len());
    program.gather_logits_rows(x);
    open(program, SHORT)
}

fn tokens(engine: &mut Engine, settings: impl Iterator<Item = SamplingParams>) -> Vec<(u32, f32)> {
    let feeds: Vec<_> =
        settings.enumerate().map(|(slot, sampling)| Feed { slot, ids: &[0], want: Want::Token(sampling) }).collect();
    let token = |output| if let Output::Token { id, logprob } = output { (id, logprob) } else { panic!("{output:?}") };
    engine.step(&feeds).unwrap().into_iter().map(token).collect()
}

/// Evenly spaced random bits give each token exactly its share of the draws.
pub(crate) fn draws_follow_the_settings(open: Open<'_>) {
    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];
    let mut engine = engine(open, &PROBABILITIES.map(|probability| probability.ln() + 1.0));
    for (temperature, top_k, top_p, expected) in [
        (1.0, 0, 1.0, [7, 28, 14, 21]),
        (0.5, 9, 1.0, [1, 16, 4, 9]),
        (1.0, 3, 1.0, [0, 4, 2, 3]),
        (1.0, 0, 0.75, [0, 4, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 3]),
        (1.0, 0, 0.0, [0, 3, 0, 0]),
        (0.0, 0, 1.0, [0, 3, 0, 0]),
        (1e-42, 0, 1.0, [0, 3, 0, 0]),
        (f32::INFINITY, 0, 1.0, [1, 1, 1, 1]),
    ] {
        let (settings, mut counts) = (expected.iter().sum::<u64>(), [0; 4]);
        let sampling =
            |index| SamplingParams { temperature, top_k, top_p, random: u64::MAX / (2 * settings) * (2 * index + 1) };
        for (id, logprob) in tokens(&mut engine, (0..settings).map(sampling)) {
            assert!((logprob - PROBABILITIES[id as usize].ln()).abs() < 1e-5);
            counts[id as usize] += 1;
        }
        assert_eq!(counts, expected, "at {temperature}, {top_k}, {top_p}");
    }
}

/// The logits are full of ties, so the cuts of top-k and top-p fall among equals.
pub(crate) fn draws_match_the_host(open: Open<'_>) {
    let logits = noise(3, 3001);
    let settings = [(0.0, 0, 1.0), (1.0, 0, 1.0), (0.7, 5, 1.0), (2.0, 1600, 1.0), (0.3, 0, 0.3), (1.0, 40, 0.9)];
    let settings = [0, u64::MAX, split_mix(1, 1), split_mix(1, 2)]
        .map(|random| settings.map(|(temperature, top_k, top_p)| SamplingParams { temperature, top_k, top_p, random }));
    let found = tokens(&mut engine(open, &logits), settings.into_iter().flatten());
    for (sampling, &(id, chance)) in settings.as_flattened().iter().zip(&found) {
        assert_eq!(id, sampling.token(&logits), "{sampling:?}");
        assert!((chance - logprob(&logits, id)).abs() < 1e-5);
    }
    let top = logits.iter().copied().fold(0.0, f32::max);
    assert_eq!(Some(found[0].0 as usize), logits.iter().position(|&logit| logit == top));
}
