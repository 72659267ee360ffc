// Multiplies a warp's 16 rows by weights in shared memory: with `wgmma` on Hopper, and with `mma` elsewhere.
//
// An N tile is TILE_GROUPS groups of outputs, and a K step is one group of inputs. The weights of one K step of a tile
// are a run of 128-byte core matrices, each of 8 outputs by 16 inputs: [TILE_GROUPS][4 eights of outputs][2 halves of
// the inputs]. Both `ldmatrix` and `wgmma` read that without bank conflicts.
#pragma once
#include "activations.cuh"

constexpr int K_STEP_BYTES = TILE_GROUPS * 32 * 32;

// A thread's accumulators for one N tile.
struct Accumulators {
#if HAS_WGMMA
    int value[16 * TILE_GROUPS];  // A tile's first `wgmma` overwrites them.
#else
    int value[16 * TILE_GROUPS] = {};
#endif

    // The accumulator that becomes this byte of a group's Fragment. An `mma` gives a thread two neighbouring outputs in
    // each of its two rows, so the four bytes of a word come from two consecutive `mma`s.
    static DEVICE constexpr int index(int group, int word, int byte) {
        return 16 * group + 8 * half_of(word) + 4 * (byte / 2) + 2 * member_of(word) + byte % 2;
    }

    DEVICE GroupSums group(int group) const {
        GroupSums sums;
#pragma unroll
        for (int word = 0; word < 4; ++word)
            sums.word[word] = each_byte([&](int byte) { return value[index(group, word, byte)]; });
        return sums;
    }
};

#if HAS_WGMMA

DEVICE void fence_accumulators(Accumulators& sums) {
#pragma unroll
    for (int& value : sums.value) fence_register(value);
}

// Starts sums += x·Wᵀ over consecutive K steps, whose weights start at the shared address `weights`. A
// tile's first call starts from zero.
template <int K_STEPS>
DEVICE void start_mma(Accumulators& sums, Fragment (&x)[K_STEPS], u32 weights, bool is_first) {
    if (!is_first) fence_accumulators(sums);
#pragma unroll
    for (Fragment& fragment : x) {
#pragma unroll
        for (u32& word : fragment.word) fence_register(word);
    }
    wgmma_fence();
#pragma unroll
    for (int k_step = 0; k_step < K_STEPS; ++k_step)
        wgmma_int8(sums.value, x[k_step].word, wgmma_descriptor(weights) + k_step * K_STEP_BYTES / 16,
                   !is_first || k_step > 0);
    wgmma_commit();
}

// Waits until `sums` are complete.
DEVICE void wait_mma(Accumulators& sums) {
    wgmma_wait<0>();
    fence_accumulators(sums);
}

#else

template <int K_STEPS>
DEVICE void start_mma(Accumulators& sums, Fragment (&x)[K_STEPS], u32 weights, bool) {
#pragma unroll
    for (int k_step = 0; k_step < K_STEPS; ++k_step) {
        // One `ldmatrix` loads the B operands of two `mma`s, which make sixteen outputs.
#pragma unroll
        for (int sixteen = 0; sixteen < 2 * TILE_GROUPS; ++sixteen) {
            u32 b[4];
            ldmatrix(b, weights + k_step * K_STEP_BYTES + 512 * sixteen + 16 * lane());
            mma_int8(sums.value + 8 * sixteen, x[k_step].word, b[0], b[1]);
            mma_int8(sums.value + 8 * sixteen + 4, x[k_step].word, b[2], b[3]);
        }
    }
}

// An `mma` is synchronous, so there is nothing to wait for.
DEVICE void wait_mma(Accumulators&) {}

#endif
