// The int8 GEMM of a warp's 16 rows, one N tile at a time, with a fused epilogue.
//
// A warp does nothing else while it waits for a tile, since other warps fill that time better than a second set of
// accumulators would. On Hopper a `wgmma` leaves a scheduler only one issue slot in four, so a kernel's time is close
// to that of its GEMMs plus that of its other instructions.
#pragma once
#include "weight_stream.cuh"

// Multiplies K_STEPS groups of inputs by the matrix at `offset` in the weight stream, for N_GROUPS groups of outputs.
//   input(k_step) gives a Fragment.
//   epilogue(group, products) takes a group's GroupSums.
template <int N_GROUPS, int K_STEPS, class Weights, class Input, class Epilogue>
DEVICE void gemm(Weights& weights, int offset, Input input, Epilogue epilogue) {
    constexpr int TILES = N_GROUPS / TILE_GROUPS;
    constexpr int K_STEPS_AT_ONCE = IS_STASHED ? K_STEPS : STAGE_K_STEPS;
    // The inputs of 32 K steps take half of a thread's registers, so longer ones stay in local memory.
    constexpr int UNROLL_K = UNROLL == GROUPS && K_STEPS <= 32 ? K_STEPS : 1;
    constexpr int UNROLL_TILES = IS_NARROW ? TILES : 1;
#pragma unroll UNROLL_TILES
    for (int tile = 0; tile < TILES; ++tile) {
        Accumulators sums;
#pragma unroll UNROLL_K
        for (int first = 0; first < K_STEPS; first += K_STEPS_AT_ONCE) {
            Fragment x[K_STEPS_AT_ONCE];
#pragma unroll
            for (int k_step = 0; k_step < K_STEPS_AT_ONCE; ++k_step) x[k_step] = input(first + k_step);
            start_mma(sums, x, weights.acquire(offset + (tile * K_STEPS + first) * K_STEP_BYTES), first == 0);
            wait_mma(sums);
        }
#pragma unroll
        for (int group = 0; group < TILE_GROUPS; ++group) epilogue(TILE_GROUPS * tile + group, sums.group(group));
    }
}
