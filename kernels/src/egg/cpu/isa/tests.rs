//! Each instruction set's operations against their definitions, so that a fault is found where it lies.

use std::array::from_fn;
use std::io::Write;

use brood_es::noise::split_mix;

use super::{WithIsa, on_each};
use crate::egg::cpu::gemm::PackedMatrix;
use crate::egg::cpu::simd::{Isa, Lanes};

/// Random lanes of `bits` bits, with the sign.
fn random<V: Lanes>(seed: &mut u64, bits: u32) -> V {
    *seed += 1;
    V::from_fn(|lane| split_mix(*seed, lane as u64) as i32 >> (32 - bits))
}

fn assert_lanes<I: Isa>(operation: &str, found: I::V, expected: impl Fn(usize) -> i32) {
    assert_eq!(found.lanes(), Vec::from_iter((0..I::V::LEN).map(expected)), "{operation} on {}", I::NAME);
}

fn check_arithmetic<I: Isa>(seed: &mut u64) {
    let [x, y, short_x, short_y, bits] = [32, 32, 16, 16, 5].map(|bits| random::<I::V>(seed, bits));
    let (a, b) = (x.lanes(), y.lanes());
    let bits = bits.add(I::V::splat(16));
    let table = from_fn(|index| split_mix(*seed, index as u64) as u16);
    assert_lanes::<I>("add", x.add(y), |lane| a[lane].wrapping_add(b[lane]));
    assert_lanes::<I>("sub", x.sub(y), |lane| a[lane].wrapping_sub(b[lane]));
    assert_lanes::<I>("mul", x.mul(y), |lane| a[lane].wrapping_mul(b[lane]));
    assert_lanes::<I>("min", x.min(y), |lane| a[lane].min(b[lane]));
    assert_lanes::<I>("max", x.max(y), |lane| a[lane].max(b[lane]));
    assert_lanes::<I>("abs", x.abs(), |lane| a[lane].wrapping_abs());
    assert_lanes::<I>("shl", x.shl(9), |lane| a[lane] << 9);
    assert_lanes::<I>("shr", x.shr_each(bits), |lane| a[lane] >> bits.lanes()[lane]);
    assert_lanes::<I>("look_up", x.look_up(&table), |lane| table[a[lane] as usize & 15].into());
    assert_lanes::<I>("mul_short", short_x.mul_short(short_y.short()), |lane| {
        short_x.lanes()[lane] * short_y.lanes()[lane]
    });
}

fn check_dots<I: Isa>(seed: &mut u64) {
    let x = [8, 9, 10, 32].map(|bits| random::<I::V>(seed, bits));
    let b = [6; 4].map(|bits| random::<I::V>(seed, bits));
    let start = random::<I::V>(seed, 30);
    let expected = |lane: usize, weights: [i32; 4]| {
        start.lanes()[lane]
            + (0..4).map(|i| (x[i].lanes()[lane].clamp(-128, 127) + I::OFFSET) * weights[i]).sum::<i32>()
    };
    let found = I::dot_lanes(start, I::pack(x), I::pack(b));
    assert_lanes::<I>("dot_lanes", found, |lane| expected(lane, b.map(|b| b.lanes()[lane])));

    let most = if I::SATURATES { 64 } else { 127 };
    let rows = [[most; 4], [-most; 4], [1, -2, 3, -4], [127, -127, 0, 64]];
    let mut sums = [[start; 4]; 2];
    I::dot_block(&mut sums, &[I::pack(b), I::pack(x)], &rows);
    for (found, row) in sums[1].into_iter().zip(rows) {
        assert_lanes::<I>("dot_block", found, |lane| expected(lane, row.map(Into::into)));
    }
}

/// A GEMM with the longest K that a model can have, and values at the ends of int8.
fn check_longest_k<I: Isa>() {
    const COLUMNS: usize = 8192;
    let rows: [i8; 8] = [127, -127, 65, -65, 64, -64, 1, 0];
    let mut matrix = PackedMatrix::default();
    matrix.fill::<I>(8, COLUMNS, |block, _| from_fn(|row| [rows[4 * block + row]; 4]));
    let x = [127, -128];
    let mut blocks = Vec::new();
    matrix.gemm::<I>(&[x.map(|x| I::pack([I::V::splat(x); 4])); COLUMNS / 4], |_, sums| blocks.push(sums));
    for row in 0..8 {
        for side in 0..2 {
            assert_lanes::<I>("gemm", blocks[row / 4][side][row % 4], |_| {
                COLUMNS as i32 * i32::from(rows[row]) * x[side]
            });
        }
    }
}

struct Operations;

impl WithIsa for Operations {
    type Output = ();

    fn with<I: Isa>(&self) {
        check_longest_k::<I>();
        let mut seed = 0;
        for _ in 0..200 {
            check_arithmetic::<I>(&mut seed);
            check_dots::<I>(&mut seed);
        }
    }
}

#[test]
fn operations_follow_their_definitions() {
    for isa in on_each(&Operations) {
        let outcome = if isa.output.is_some() { "checked" } else { "SKIPPED in all tests, since this CPU lacks it" };
        // The test harness would capture `eprintln!`, and hide the skip.
        writeln!(std::io::stderr(), "{}: {outcome}", isa.name).unwrap();
    }
}
