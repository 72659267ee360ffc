//! The CUDA back end against the scalar one. With `BROOD_TEST_GPU=1`, a missing GPU or NVRTC fails instead of skipping.

use std::io::Write;

use brood_egg::{Shape, Shard, State};
use brood_es::{PairRange, Q16, StepSeed};

use super::*;
use crate::scalar::ScalarTrainer;
use crate::trainer::Text;
use crate::twin::{self, Open};

/// Writes straight to stderr, which the harness does not capture.
pub(super) fn say_skipped(cause: impl std::fmt::Display) {
    writeln!(std::io::stderr(), "SKIPPED {}: {cause}", std::thread::current().name().unwrap_or_default()).unwrap();
}

pub(super) fn or_skip<T>(found: Result<T>) -> Option<T> {
    found
        .inspect_err(|cause| {
            assert!(std::env::var_os("BROOD_TEST_GPU").is_none(), "{cause}");
            say_skipped(cause);
        })
        .ok()
}

pub(super) fn gpu() -> Option<Gpu> {
    or_skip(match count() {
        Ok(0) => Err(Error::Usage("no GPU".into())),
        counted => counted.and_then(|_| Gpu::open(0, None)),
    })
}

/// The shared memory of an Ampere or Ada card for desktops.
pub(super) const SMALL_SHARED_BYTES: usize = 99 << 10;

/// Runs a check on the GPU as it is, and as an Ampere card so small that it has to work in parts.
fn on_each_gpu(check: impl Fn(Open<'_>) + Sync) {
    let Some(gpu) = gpu() else { return };
    let limits = Limits { warpgroups: false, multiprocessors: 1, shared_bytes: SMALL_SHARED_BYTES, memory_bytes: 4096 };
    std::thread::scope(|scope| {
        for (name, gpu) in [("a small Ampere", Gpu { limits, ..gpu.clone() }), ("this GPU", gpu)] {
            let (thread, check) = (std::thread::Builder::new().name(name.into()), &check);
            thread.spawn_scoped(scope, move || check(&|state| gpu.trainer(state).unwrap())).unwrap();
        }
    });
}

fn shape(layers: u64, hidden: u64) -> Shape {
    Shape::new(hidden, layers).unwrap()
}

macro_rules! evaluation_tests {
    ($($name:ident: $layers:literal x $hidden:literal, $pairs:literal pairs of $seq_len:literal;)+) => {$(
        #[test]
        fn $name() {
            on_each_gpu(|open| twin::check_evaluation(open, shape($layers, $hidden), $pairs, $seq_len));
        }
    )+};
}

evaluation_tests! {
    evaluates_the_narrowest_model: 3 x 32, 150 pairs of 40;
    evaluates_tiny: 1 x 64, 70 pairs of 9;
    evaluates_an_odd_number_of_groups: 2 x 96, 9 pairs of 5;
    evaluates_small: 4 x 128, 70 pairs of 7;
    evaluates_between_the_presets: 1 x 192, 9 pairs of 3;
    evaluates_large: 2 x 256, 66 pairs of 4;
    evaluates_a_prime_number_of_groups: 1 x 544, 9 pairs of 3;
    evaluates_from_local_memory: 1 x 512, 9 pairs of 3;
    evaluates_the_widest_model: 1 x 2048, 2 pairs of 2;
}

#[test]
fn trains_under_both_rules() {
    on_each_gpu(|open| twin::check_training(open, shape(2, 96), 150));
}

#[test]
fn scores_held_out_text() {
    on_each_gpu(|open| twin::check_scoring(open, shape(1, 32)));
}

#[test]
fn sums_votes_over_many_blocks_or_none() {
    let state = State::initial(shape(1, 32), 0);
    on_each_gpu(|open| {
        let mut trainer = open(&state);
        for pairs in [5001, 0] {
            let fitness: Vec<i8> = (0..pairs).map(|pair| (pair % 9) as i8 - 4).collect();
            let checksum = |trainer: &mut dyn Trainer| {
                trainer.sum_votes(StepSeed(5), (1 << 25) - 5001, &fitness).and_then(|()| trainer.votes_checksum())
            };
            assert_eq!(checksum(&mut *trainer), checksum(&mut ScalarTrainer::new(&state)));
        }
    });
}

#[test]
fn a_new_thread_may_start_by_freeing_a_buffer() {
    let Some(gpu) = gpu() else { return };
    let on_a_new_thread = |call: &mut (dyn FnMut() + Send)| {
        std::thread::scope(|scope| drop(scope.spawn(call)));
        gpu.context.check_err().unwrap();
    };
    let mut trainer = gpu.trainer(&State::initial(shape(1, 32), 0)).unwrap();
    on_a_new_thread(&mut || assert!(trainer.score(b"longer than any text before it").unwrap() > 0));
    let shard = Shard { seed: StepSeed(1), pairs: PairRange::new(0, 1), seq_len: 2, noise: Q16::ONE.into() };
    for text in ["one text", "and another"].map(|text| Arc::new(text) as Text) {
        on_a_new_thread(&mut || assert!(trainer.evaluate(&shard, &text).unwrap().loss > 0));
    }
    let mut trainer = Some(trainer);
    on_a_new_thread(&mut || drop(trainer.take()));
}

#[test]
fn nccl_with_one_rank_keeps_the_votes() {
    let Some(gpu) = gpu() else { return };
    let Some(id) = or_skip(gpu.group_id()) else { return };
    let mut trainer = gpu.trainer(&State::initial(shape(1, 32), 0)).unwrap();
    trainer.sum_votes(StepSeed(1), 0, &[3, -1]).unwrap();
    let before = trainer.votes_checksum().unwrap();
    gpu.join_group(&id, 0, 1, &|| false).unwrap().all_reduce(trainer.votes(), &|| false).unwrap();
    assert_eq!(trainer.votes_checksum(), Ok(before));
}

#[test]
fn every_kernel_compiles_for_every_generation() {
    let Some(nvrtc) = or_skip(Nvrtc::get(13, 90)) else { return };
    for (architecture, shared_bytes, hidden) in
        [("sm_80", 163 << 10, 64), ("sm_89", SMALL_SHARED_BYTES, 288), ("sm_90a", 227 << 10, 128)]
    {
        let warpgroups = architecture == "sm_90a";
        let plan = plan::Plan::new(hidden, &Limits { warpgroups, multiprocessors: 1, shared_bytes, memory_bytes: 0 });
        let others = [compile::VOTES, compile::UPDATE, compile::LIMIT].map(compile::Program::from);
        for program in plan.cuts().map(|cut| cut.program()).into_iter().chain(others) {
            assert!(program.compile(nvrtc, architecture, warpgroups).unwrap().starts_with(b"\x7fELF"));
        }
    }
}

#[test]
fn every_width_fits_the_smallest_card_and_places_each_weight_once() {
    let limits = Limits { warpgroups: false, multiprocessors: 1, shared_bytes: SMALL_SHARED_BYTES, memory_bytes: 0 };
    for hidden in (32..=2048).step_by(32) {
        let plan = plan::Plan::new(hidden, &limits);
        assert!(plan.cuts().iter().all(|cut| cut.shared_bytes <= SMALL_SHARED_BYTES));
        if hidden <= 512 {
            let shape = shape(2, hidden as u64);
            let mut places = layout::places(shape, &plan);
            places.sort_unstable();
            assert!(places.into_iter().eq((0..shape.parameters() as u32).step_by(4)));
        }
    }
}
