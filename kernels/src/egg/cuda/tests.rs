//! The CUDA back end against the scalar one.

use std::sync::Arc;

use brood_egg::{Shape, Shard, State, Windows};
use brood_es::{PairRange, Q16, StepSeed};

use super::*;
use crate::egg::Text;
use crate::egg::conformance::{self, Open};
use crate::egg::scalar::ScalarTrainer;
use crate::runtime::cuda::Limits;
use crate::runtime::cuda::testing::{self, SMALL_SHARED_BYTES, gpu, or_skip};

/// Runs a check on the GPU as it is, and as an Ampere card so small that it has to work in micro-batches.
fn on_each_gpu(check: impl Fn(Open<'_>) + Sync) {
    let Some(gpu) = gpu() else { return };
    let limits = Limits { has_wgmma: false, multiprocessors: 1, shared_bytes: SMALL_SHARED_BYTES, memory_bytes: 4096 };
    std::thread::scope(|scope| {
        for (name, gpu) in [("a small Ampere", Gpu { limits, ..gpu.clone() }), ("this GPU", gpu)] {
            let thread = std::thread::Builder::new().name(name.into());
            let check = &check;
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
            on_each_gpu(|open| conformance::check_evaluation(open, shape($layers, $hidden), $pairs, $seq_len));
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

/// With few multiprocessors, a block has pairs for several of its warpgroups, though not always for all.
#[test]
fn evaluates_in_crowded_blocks() {
    let Some(gpu) = gpu() else { return };
    let gpu = Gpu { limits: Limits { multiprocessors: 2, ..gpu.limits }, ..gpu };
    for (hidden, pairs) in [(96, 150), (128, 250)] {
        conformance::check_evaluation(&|state| gpu.trainer(state).unwrap(), shape(1, hidden), pairs, 4);
    }
}

#[test]
fn trains_under_both_rules() {
    on_each_gpu(|open| conformance::check_training(open, shape(2, 96), 150));
}

#[test]
fn scores_held_out_text() {
    on_each_gpu(|open| conformance::check_scoring(open, shape(1, 32)));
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
    let shard = Shard {
        seed: StepSeed(1),
        pairs: PairRange::new(0, 1),
        seq_len: 2,
        windows: Windows::ByPair,
        noise: Q16::ONE.into(),
    };
    for text in ["one text", "and another"].map(|text| Arc::new(text) as Text) {
        on_a_new_thread(&mut || assert!(trainer.evaluate(&shard, &text).unwrap().loss > 0));
    }
    let mut trainer = Some(trainer);
    on_a_new_thread(&mut || drop(trainer.take()));
}

#[test]
fn nccl_with_one_rank_keeps_the_votes() {
    let Some(gpu) = gpu() else { return };
    let Some(id) = or_skip(gpu.group_id(), "BROOD_TEST_GPU") else { return };
    let mut trainer = gpu.trainer(&State::initial(shape(1, 32), 0)).unwrap();
    trainer.sum_votes(StepSeed(1), 0, &[3, -1]).unwrap();
    let before = trainer.votes_checksum().unwrap();
    gpu.join_group(&id, 0, 1, &|| false).unwrap().all_reduce(trainer.votes(), &|| false).unwrap();
    assert_eq!(trainer.votes_checksum(), Ok(before));
}

#[test]
fn every_kernel_compiles_for_every_generation() {
    let Some(nvrtc) = testing::nvrtc() else { return };
    for (architecture, shared_bytes, hidden) in
        [("sm_80", 163 << 10, 64), ("sm_89", SMALL_SHARED_BYTES, 288), ("sm_90a", 227 << 10, 128)]
    {
        let has_wgmma = architecture == "sm_90a";
        let tilings =
            tiling::Tilings::new(hidden, &Limits { has_wgmma, multiprocessors: 1, shared_bytes, memory_bytes: 0 });
        let mut build = new_build();
        forward::ForwardKernels::declare(&mut build, &tilings);
        trainer::UpdateKernels::declare(&mut build);
        limit::declare(&mut build);
        build.assert_compiles(nvrtc, architecture);
    }
}

#[test]
fn every_stash_fits_hopper() {
    let limits = Limits { has_wgmma: true, multiprocessors: 1, shared_bytes: 227 << 10, memory_bytes: 0 };
    for hidden in (32..=128).step_by(32) {
        let tiling::Tilings { gru, mlp, head, .. } = tiling::Tilings::new(hidden, &limits);
        let most = gru.shared_bytes.max(mlp.shared_bytes).max(head.shared_bytes + tiling::HEAD_TABLE_BYTES);
        assert!(most <= limits.shared_bytes, "{most} bytes at a width of {hidden}");
    }
}

#[test]
fn every_width_fits_the_smallest_card_and_packs_each_weight_once() {
    let limits = Limits { has_wgmma: false, multiprocessors: 1, shared_bytes: SMALL_SHARED_BYTES, memory_bytes: 0 };
    for hidden in (32..=2048).step_by(32) {
        let tilings = tiling::Tilings::new(hidden, &limits);
        assert!(tilings.all().iter().all(|tiling| tiling.shared_bytes <= SMALL_SHARED_BYTES));
        if hidden <= 512 {
            let shape = shape(2, hidden as u64);
            let mut offsets = packing::packed_offsets(shape, &tilings);
            offsets.sort_unstable();
            assert!(offsets.into_iter().eq((0..shape.parameters() as u32).step_by(4)));
        }
    }
}
