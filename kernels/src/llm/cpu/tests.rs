//! Each operation against its formula, on each instruction set that this CPU has.

use std::sync::Arc;

use super::{Cpu, Simd};
use crate::llm::conformance::{self, Open};
use crate::llm::{Capacity, Dtype, Feed, Matrix, Output, Program, RandomValues, Rope, Want};

fn on_cpu(check: fn(Open<'_>)) {
    for (simd, threads) in Simd::all().zip([3, 1, 2, 9].into_iter().cycle()) {
        let cpu = Cpu::new(threads.try_into().ok()).unwrap();
        check(&|program, capacity| cpu.engine_on(simd, program, capacity).unwrap());
    }
}

conformance::tests!(on_cpu);
conformance::tests!(on_cpu, operations: int8_matrices);

/// One layer of attention with a ring that wraps. Its matrices and its cache each take more than one block of K.
fn layer() -> Program {
    let (mut program, deep, hidden, head_dim) = (Program::default(), 1030, 70, 72);
    let mut matrix = |seed, rows, columns: usize, dtype| {
        let values = Arc::new(RandomValues { dtype: Dtype::F16, seed, deviation: (columns as f32).sqrt().recip() });
        program.matrix(Matrix { name: "test".into(), rows, columns, dtype, values, first: 0 })
    };
    let (table, narrow) = (matrix(0, 50, deep, Dtype::F16), matrix(1, hidden, deep, Dtype::Int8));
    let [queries, keys, values] =
        [(2, 3), (3, 1), (4, 1)].map(|(seed, heads)| matrix(seed, heads * head_dim, hidden, Dtype::Bf16));
    let head = matrix(5, 50, 3 * head_dim, Dtype::F32);
    let x = program.embed(table, 50.0);
    let x = program.matmul(x, narrow, None);
    let [queries, keys, values] = [queries, keys, values].map(|matrix| program.matmul(x, matrix, None));
    let cache = program.store_kv([keys, values], head_dim, &Rope::new([1.0, 0.1, 0.01], 1.0), None);
    let x = program.attend(queries, cache, 0.1);
    let x = program.gather_logits_rows(x);
    program.matmul(x, head, None);
    program
}

#[test]
fn no_bit_depends_on_the_tiles_or_the_threads() {
    let ids: Vec<u32> = (0..=340).map(|at| at * at % 47).collect();
    let capacity = Capacity { slots: 1, context: 150, sinks: Some(3), kv_dtype: Dtype::F16, ..conformance::SHORT };
    let logprobs = |simd, threads: usize, lens: &[usize]| {
        let mut engine = Cpu::new(threads.try_into().ok()).unwrap().engine_on(simd, layer(), capacity).unwrap();
        let mut all = Vec::new();
        for len in lens.iter().cycle() {
            let (start, end) = (all.len(), (all.len() + len).min(ids.len() - 1));
            if start == end {
                break;
            }
            let feed = Feed { slot: 0, ids: &ids[start..end], want: Want::Logprobs(&ids[start + 1..=end]) };
            let Output::Logprobs(more) = engine.step(&[feed]).unwrap().remove(0) else {
                panic!("logprobs were wanted")
            };
            all.extend(more);
        }
        all
    };
    let best = logprobs(Simd::best(), 2, &[340]);
    for simd in Simd::all() {
        let cut = logprobs(simd, 5, &[2, 3, 4, 5, 6, 7, 61]);
        assert_eq!(cut, logprobs(simd, 1, &[1]));
        // Only the portable code rounds each product, which may tip a cached number over a rounding.
        assert!(cut.iter().zip(&best).all(|(a, b)| (a - b).abs() < 5e-3));
    }
    assert_eq!(best, logprobs(Simd::best(), 7, &[1]));
}
