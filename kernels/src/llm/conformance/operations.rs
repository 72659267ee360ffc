//! Programs of one operation, whose output stands as the logits.

use super::{Open, SHORT, input, matrix, noise};
use crate::llm::{Capacity, DeltaRule, Dtype, Feed, Function, Output, Program, Rope, Value, Want};

const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::F16, Dtype::Bf16];
/// The rows of each input, and so the ids.
const IDS: usize = 3;

type Rows = Vec<Vec<f64>>;

fn wide(numbers: &[f32]) -> Vec<f64> {
    numbers.iter().copied().map(f64::from).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// An operation on random inputs of some widths.
struct Case<'a, const N: usize> {
    widths: [usize; N],
    capacity: Capacity,
    /// For each step, the tokens that two slots are fed.
    steps: &'a [[usize; 2]],
    tolerance: f64,
}

impl<const N: usize> Case<'_, N> {
    fn of(widths: [usize; N]) -> Self {
        Self { widths, capacity: SHORT, steps: &[[1, 0], [1, 1], [2, 1], [4, 7], [0, 2]], tolerance: 1e-4 }
    }

    /// `formula` is given every row of each input that a sequence has read, and returns the output's last row.
    fn check(
        &self,
        open: Open<'_>,
        wire: impl Fn(&mut Program, [Value; N]) -> Value,
        formula: impl Fn([Rows; N]) -> Vec<f64>,
    ) {
        let tables: [_; N] = std::array::from_fn(|index| noise(index as u64, IDS * self.widths[index]));
        let mut program = Program::default();
        let inputs = std::array::from_fn(|index| input(&mut program, &tables[index], self.widths[index]));
        let out = wire(&mut program, inputs);
        program.gather_logits_rows(out);
        let (mut engine, mut texts) = (open(program, self.capacity), [Vec::new(), Vec::new()]);
        for lens in self.steps {
            for (slot, text) in texts.iter_mut().enumerate() {
                let id = |at: usize| (brood_es::noise::split_mix(slot as u64, at as u64) % IDS as u64) as u32;
                text.extend((text.len()..text.len() + lens[slot]).map(id));
            }
            let feed = |slot: usize| Feed { slot, ids: &texts[slot][engine.position(slot)..], want: Want::Logits };
            let feeds: Vec<_> = [1, 0].into_iter().filter(|&slot| lens[slot] > 0).map(feed).collect();
            for (feed, output) in feeds.iter().zip(engine.step(&feeds).unwrap()) {
                let Output::Logits(found) = output else { panic!("logits were wanted") };
                let rows = |index: usize| {
                    let row = |&id: &u32| wide(tables[index].chunks(self.widths[index]).nth(id as usize).unwrap());
                    texts[feed.slot].iter().map(row).collect()
                };
                let expected = formula(std::array::from_fn(rows));
                let error = wide(&found).iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp);
                assert_eq!(found.len(), expected.len());
                assert!(error.unwrap() <= self.tolerance, "{:?} at {lens:?}: off by {error:?}", self.widths);
            }
        }
    }
}

fn last<const N: usize>(inputs: [Rows; N]) -> [Vec<f64>; N] {
    inputs.map(|mut rows| rows.pop().unwrap())
}

pub(crate) fn linear_layers(open: Open<'_>) {
    for dtype in DTYPES {
        for (inputs, outputs) in [(520, 53), (45, 3)] {
            let (weights, bias) = (noise(7, inputs * outputs), (inputs == 45).then(|| noise(8, outputs)));
            let wire = |program: &mut Program, [x]: [Value; 1]| {
                let weights = program.matrix(matrix(&weights, inputs, dtype));
                program.matmul(x, weights, bias.clone())
            };
            // Every partial sum is a multiple of 2⁻¹² below 2¹², so nothing is rounded.
            Case { tolerance: 0.0, ..Case::of([inputs]) }.check(open, wire, |inputs| {
                let ([x], bias) = (last(inputs), wide(bias.as_deref().unwrap_or(&vec![0.0; outputs])));
                weights.chunks(x.len()).zip(bias).map(|(row, bias)| dot(&wide(row), &x) + bias).collect()
            });
        }
    }
}

/// Each row reaches ±127 steps of a power of two, or is all zeros, so quantising loses nothing.
pub(crate) fn int8_matrices(open: Open<'_>) {
    for (inputs, outputs) in [(576, 72), (520, 53), (45, 3)] {
        let (mut weights, bias) = (noise(7, inputs * outputs), noise(8, outputs));
        for (index, row) in weights.chunks_mut(inputs).enumerate() {
            row[index % inputs] = -2.0;
            row.iter_mut().for_each(|weight| *weight = weight.max(-127.0 / 64.0) * [0.5, 2.0, 0.0, 1.0][index % 4]);
        }
        let wire = |program: &mut Program, [x]: [Value; 1]| {
            let weights = program.matrix(matrix(&weights, inputs, Dtype::Int8));
            program.matmul(x, weights, Some(bias.clone()))
        };
        Case { tolerance: 0.0, ..Case::of([inputs]) }.check(open, wire, |inputs| {
            let [x] = last(inputs);
            weights.chunks(x.len()).zip(wide(&bias)).map(|(row, bias)| dot(&wide(row), &x) + bias).collect()
        });

        let mut program = Program::default();
        let table = program.matrix(matrix(&weights, inputs, Dtype::Int8));
        let x = program.embed(table, 3.0);
        program.gather_logits_rows(x);
        let found = open(program, SHORT).step(&[Feed { slot: 0, ids: &[1], want: Want::Logits }]);
        assert_eq!(found.unwrap(), [Output::Logits(weights[inputs..][..inputs].iter().map(|x| 3.0 * x).collect())]);
    }
}

pub(crate) fn rowwise(open: Open<'_>) {
    let (case, gain) = (Case { tolerance: 1e-5, ..Case::of([210, 210]) }, noise(9, 35));
    type Formula = fn(f64) -> f64;
    let functions: [(Function, Formula); 7] = [
        (Function::Silu, |x| x * sigmoid(x)),
        (Function::Gelu, |x| x * (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0),
        (Function::GeluTanh, |x| {
            x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
        }),
        (Function::Sigmoid, sigmoid),
        (Function::Clamp(0.75), |x| x.clamp(-0.75, 0.75)),
        (Function::SoftCap(1.5), |x| 1.5 * (x / 1.5).tanh()),
        (Function::Scale(-3.0), |x| -3.0 * x),
    ];
    for (function, formula) in functions {
        let wire = |program: &mut Program, [x, y]: [Value; 2]| {
            let (gated, mapped) = (program.gate(x, function, y), program.map(y, function));
            program.add(gated, mapped, 0.5)
        };
        case.check(open, wire, |inputs| {
            let [x, y] = last(inputs);
            x.into_iter().zip(y).map(|(x, y)| (formula(x) * y + formula(y)) / 2.0).collect()
        });
    }
    case.check(
        open,
        |program, [x, _]| program.select(x, 3, 50, 70),
        |inputs| last(inputs)[0].chunks(70).flat_map(|group| group[3..53].to_vec()).collect(),
    );
    case.check(
        open,
        |program, [x, _]| program.norm(x, gain.clone(), 0.25),
        |inputs| {
            let normed = |x: &[f64]| {
                let size = (dot(x, x) / 35.0 + 0.25).sqrt();
                x.iter().zip(wide(&gain)).map(|(x, gain)| gain * x / size).collect::<Vec<_>>()
            };
            last(inputs)[0].chunks(35).flat_map(normed).collect()
        },
    );
}

pub(crate) fn attention(open: Open<'_>) {
    const FREQUENCIES: [f64; 4] = [1.0, 0.37, 0.011, 0.0];
    let rotate = |head: &[f64], position: usize| {
        let mut rotated = head.to_vec();
        for (pair, frequency) in FREQUENCIES.into_iter().enumerate() {
            let ((sin, cos), a, b) = ((frequency * position as f64).sin_cos(), head[pair], head[pair + 4]);
            (rotated[pair], rotated[pair + 4]) = (1.25 * (a * cos - b * sin), 1.25 * (b * cos + a * sin));
        }
        rotated
    };
    // The tolerances follow each format's rounding of the rotated keys.
    for (cache, tolerance, dim, window, context, sinks) in [
        (Dtype::F32, 2e-5, 136, None, 1000, None),
        (Dtype::F32, 2e-5, 10, Some(9), 1000, None),
        (Dtype::F32, 2e-5, 8, Some(18), 20, Some(5)),
        (Dtype::F16, 2e-3, 16, None, 20, Some(3)),
        (Dtype::Bf16, 2e-2, 12, None, 40, Some(0)),
    ] {
        let (capacity, steps) =
            (Capacity { context, sinks, kv_dtype: cache, ..SHORT }, &[[1, 0], [2, 18], [1, 1], [0, 112], [0, 1]]);
        let wire = |program: &mut Program, [queries, keys, values]: [Value; 3]| {
            let cache = program.store_kv([keys, values], dim, &Rope::new(FREQUENCIES, 1.25), window);
            program.attend(queries, cache, 0.2)
        };
        Case { widths: [4 * dim, 2 * dim, 2 * dim], capacity, steps, tolerance }.check(open, wire, |mut inputs| {
            for rows in inputs.iter_mut().filter(|rows| rows.len() > context) {
                rows.drain(sinks.unwrap()..sinks.unwrap() + rows.len() - context);
            }
            let ([queries, keys, values], len) = (&inputs, inputs[0].len());
            let seen = len.saturating_sub(window.unwrap_or(len))..len;
            let head = |(head, query): (usize, &[f64])| {
                let (query, start) = (rotate(query, len - 1), head / 2 * dim);
                let weight = |at: usize| (0.2 * dot(&query, &rotate(&keys[at][start..][..dim], at))).exp();
                let weights: Vec<f64> = seen.clone().map(weight).collect();
                let column = |i: usize| values[seen.clone()].iter().map(|row| row[start + i]).collect::<Vec<_>>();
                (0..dim).map(|i| dot(&weights, &column(i)) / weights.iter().sum::<f64>()).collect::<Vec<_>>()
            };
            queries[len - 1].chunks(dim).enumerate().flat_map(head).collect()
        });
    }
}

pub(crate) fn recurrences(open: Open<'_>) {
    for count in [1, 4] {
        let taps = noise(5, 130 * count);
        Case::of([130]).check(
            open,
            |program, [x]| program.convolve(x, taps.clone()),
            |[x]| {
                let channel = |(channel, taps): (usize, &[f32])| {
                    x.iter().rev().zip(taps.iter().rev()).map(|(row, &tap)| row[channel] * f64::from(tap)).sum::<f64>()
                };
                taps.chunks(count).enumerate().map(channel).collect()
            },
        );
    }
    const A: [f32; 4] = [0.05, 0.2, 0.5, 3.0];
    let (key_dim, value_dim) = (43, 3);
    let wire = |program: &mut Program, [queries, keys, values, dt, beta]: [Value; 5]| {
        let keys = program.map(keys, Function::Scale(0.125));
        program.delta_rule(DeltaRule { queries, keys, values, dt, beta, key_dim }, A.into())
    };
    Case::of([2 * key_dim, 2 * key_dim, 4 * value_dim, 4, 4]).check(open, wire, |[queries, keys, values, dt, beta]| {
        let column = |column: usize| {
            let (head, mut state) = (column / value_dim, vec![0.0; key_dim]);
            for at in 0..keys.len() {
                let key: Vec<f64> = keys[at][head / 2 * key_dim..].iter().map(|key| key / 8.0).collect();
                let decay = (-f64::from(A[head]) * dt[at][head].exp().ln_1p()).exp();
                state.iter_mut().for_each(|state| *state *= decay);
                let correction = sigmoid(beta[at][head]) * (values[at][column] - dot(&state, &key));
                state.iter_mut().zip(key).for_each(|(state, key)| *state += correction * key);
            }
            dot(&state, &queries[keys.len() - 1][head / 2 * key_dim..])
        };
        (0..4 * value_dim).map(column).collect()
    });
}
