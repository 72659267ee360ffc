//! Curves against a file whose every step is known.

use std::time::Instant;

use brood_es::{Direction, Objective};
use tempfile::NamedTempFile;

use super::*;

const STEPS: u64 = 20_000;
const SPIKE: u64 = 12_345;

/// A step takes half a second, and twice that when it is even. Its reward is minus its last digit.
fn line(step: u64) -> String {
    let penalty = if step == SPIKE { 99 } else { step % 10 };
    let valid = if step % 5000 == 7 { format!(r#""valid_reward":{},"#, step / 5000) } else { String::new() };
    let (tokens, seconds, speed) = (100 * step, step as f64 * 0.75, 100 + 100 * (step % 2));
    let rest = format!(r#""train_reward":-{penalty},"tokens_per_second":{speed}"#);
    format!("{{\"step\":{step},\"tokens\":{tokens},\"seconds\":{seconds},{valid}{rest}}}\n")
}

fn parser() -> LineParser {
    LineParser::new(&Objective {
        name: "reward",
        unit: "",
        key: "reward",
        direction: Direction::Maximize,
        scale: 1.0,
        term_range: -99.0..=99.0,
        terms_per_pair: 2,
    })
}

fn read(steps: impl IntoIterator<Item = u64>) -> (Tail<Curves>, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, steps.into_iter().map(line).collect::<String>()).unwrap();
    let mut tail = Tail::new(file.path().into(), Curves::new(parser()));
    while tail.catch_up(Instant::now()).unwrap() < 1.0 {}
    (tail, file)
}

#[test]
fn a_whole_run_keeps_its_means_its_spike_and_its_scores_and_a_zoom_has_every_step() {
    let (tail, _file) = read(1..=STEPS);
    let whole = points(&tail, Window::default()).unwrap();
    assert_eq!((whole.steps_per_point, whole.x.len(), whole.step.last()), (32, 625, Some(&STEPS)));
    assert_eq!(whole.train[0], -((1..=32).map(|step| step % 10).sum::<u64>() as f32) / 32.0);
    assert_eq!(whole.lowest.iter().position(|&reward| reward == -99.0), Some(SPIKE as usize / 32));
    assert!(whole.tokens_per_second.iter().all(|speed| (speed - 100.0 / 0.75).abs() < 1e-3));
    assert_eq!((whole.valid_x, whole.valid), (vec![7.0, 5007.0, 10_007.0, 15_007.0], vec![0.0, 1.0, 2.0, 3.0]));
    assert!((tail.lines.recent_speed().unwrap() - 100.0 / 0.75).abs() < 1e-6);

    for (axis, scale) in [(Axis::Steps, 1.0), (Axis::Tokens, 100.0), (Axis::Seconds, 0.75)] {
        let window = Window { axis, from: 12_343.0 * scale, to: 12_346.0 * scale, points: 500 };
        let zoomed = points(&tail, window).unwrap();
        assert_eq!((zoomed.x[0], zoomed.train), (12_342.0 * scale, vec![-2.0, -3.0, -4.0, -99.0, -6.0, -7.0]));
    }
    for (from, to, limit) in [(9e9, 1e10, 9), (-5.0, -1.0, 9), (900.0, 3.0, 9), (f64::NAN, f64::NAN, 9), (0.0, 9e9, 0)]
    {
        let odd = points(&tail, Window { axis: Axis::Steps, from, to, points: limit }).unwrap();
        assert!(odd.x.len() <= 2, "from {from} to {to}");
    }
}

#[test]
fn memory_does_not_grow_with_the_run() {
    let (mut bins, mut step) = (Bins::new(KEPT_BINS, 0), parser().parse(line(1).as_bytes(), 0).unwrap());
    for number in (1..=1_000_000).chain([u64::MAX]) {
        step.step = number;
        bins.push(Bin::of(&step, 0));
    }
    assert!(bins.bins.capacity() * size_of::<Bin>() <= 2 << 20);
    assert_eq!(bins.bins.iter().map(|bin| bin.steps).sum::<u64>(), 1_000_001);
}

#[test]
fn a_step_out_of_order_is_counted_as_damage() {
    let (tail, _file) = read([1, 2, 2, 1, 3]);
    assert_eq!((points(&tail, Window::default()).unwrap().step, tail.damaged), (vec![1, 2, 3], 2));
    assert_eq!(points(&read([]).0, Window::default()).unwrap().x.len(), 0);
}
