// The int8 GEMM of a warp's 16 rows, one N tile at a time, with a fused prologue and epilogue.
#pragma once
#include "weight_stream.cuh"

// Whether the tensor cores start on the next N tile during this one's epilogue. That takes a second set of
// accumulators, and weights that are all in shared memory already.
constexpr bool OVERLAPS_EPILOGUE = HAS_WGMMA && IS_RESIDENT && IS_NARROW;

// Multiplies K_STEPS groups of inputs by the matrix at `offset` in the weight stream, for N_GROUPS groups of outputs.
// A group's accumulators are passed as a function from a word to its Int32x4.
//   input(k_step) gives a Fragment.
//   prologue(group) gives the values that a group's accumulators start from.
//   epilogue(group, sums) takes them once the product has been added.
template <int N_GROUPS, int K_STEPS, class Weights, class Input, class Prologue, class Epilogue>
DEVICE void gemm(Weights& weights, int offset, Input input, Prologue prologue, Epilogue epilogue) {
    constexpr int TILES = N_GROUPS / TILE_GROUPS;
    constexpr int K_STEPS_AT_ONCE = OVERLAPS_EPILOGUE ? K_STEPS : STAGE_K_STEPS;
    // The inputs of 32 K steps take half of a thread's registers, so longer ones stay in local memory.
    constexpr int UNROLL_K = UNROLL == GROUPS && K_STEPS <= 32 ? K_STEPS : 1;
    constexpr int UNROLL_TILES = IS_NARROW ? TILES : 1;

    const auto run_main_loop = [&](Accumulators& sums, int tile) {
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; ++group) sums.set(group, prologue(TILE_GROUPS * tile + group));
#pragma unroll UNROLL_K
        for (int first = 0; first < K_STEPS; first += K_STEPS_AT_ONCE) {
            Fragment x[K_STEPS_AT_ONCE];
#pragma unroll
            for (int k_step = 0; k_step < K_STEPS_AT_ONCE; ++k_step) x[k_step] = input(first + k_step);
            start_mma(sums, x, weights.acquire(offset + (tile * K_STEPS + first) * K_STEP_BYTES));
            if constexpr (!OVERLAPS_EPILOGUE) wait_mma<0>(sums);
        }
    };
    const auto run_epilogue = [&](Accumulators& sums, int tile) {
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; ++group) {
            epilogue(TILE_GROUPS * tile + group, [&](int word) { return sums.get(group, word); });
        }
    };

    if constexpr (OVERLAPS_EPILOGUE) {
        Accumulators sums[2];
        run_main_loop(sums[0], 0);
#pragma unroll
        for (int tile = 1; tile < TILES; ++tile) {
            run_main_loop(sums[tile % 2], tile);
            wait_mma<1>(sums[1 - tile % 2]);
            run_epilogue(sums[1 - tile % 2], tile - 1);
        }
        wait_mma<0>(sums[1 - TILES % 2]);
        run_epilogue(sums[1 - TILES % 2], TILES - 1);
    } else {
#pragma unroll UNROLL_TILES
        for (int tile = 0; tile < TILES; ++tile) {
            Accumulators sums;
            run_main_loop(sums, tile);
            run_epilogue(sums, tile);
        }
    }
}
