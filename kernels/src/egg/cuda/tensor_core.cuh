// Multiplies a warp's 16 rows by weights in shared memory.
//
// The weights lie in slabs of one group of inputs by CHUNK groups of outputs. A slab is a run of 128-byte matrices of
// 8 outputs by 16 inputs: [CHUNK][4 eights of outputs][2 sides of inputs]. Both ldmatrix and wgmma read that without
// bank conflicts.
#pragma once
#include "rows.cuh"

constexpr int SLAB_BYTES = CHUNK * 32 * 32;

// A thread's accumulators for CHUNK groups of outputs.
struct Sums {
    int value[16 * CHUNK];

    static DEVICE constexpr int index(int group, int word, int byte) {
        return 16 * group + 8 * side_of(word) + 4 * (byte / 2) + 2 * member_of(word) + byte % 2;
    }

    DEVICE Four get(int group, int word) const {
        return each_byte([&](int byte) { return value[index(group, word, byte)]; });
    }

    template <class Words>
    DEVICE void set(int group, Words words) {
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            const Four four = words(word);
#pragma unroll
            for (int byte = 0; byte < 4; ++byte) value[index(group, word, byte)] = four.value[byte];
        }
    }
};

#if HAS_WGMMA

DEVICE void pin_all(Sums& sums) {
#pragma unroll
    for (int& value : sums.value) fence_register(value);
}

// Starts sums += x·Wᵀ over DEPTH consecutive slabs.
template <int DEPTH>
DEVICE void start_multiply(Sums& sums, Fragment (&x)[DEPTH], u32 slabs) {
    pin_all(sums);
#pragma unroll
    for (Fragment& fragment : x) {
#pragma unroll
        for (u32& word : fragment.word) fence_register(word);
    }
    wgmma_fence();
#pragma unroll
    for (int slab = 0; slab < DEPTH; ++slab)
        wgmma_int8(sums.value, x[slab].word, wgmma_descriptor(slabs) + slab * SLAB_BYTES / 16);
    wgmma_commit();
}

// Waits for `sums`, with PENDING later multiplies still running.
template <int PENDING>
DEVICE void finish_multiply(Sums& sums) {
    wgmma_wait<PENDING>();
    pin_all(sums);
}

#else

template <int DEPTH>
DEVICE void start_multiply(Sums& sums, Fragment (&x)[DEPTH], u32 slabs) {
#pragma unroll
    for (int slab = 0; slab < DEPTH; ++slab) {
#pragma unroll
        for (int sixteen = 0; sixteen < 2 * CHUNK; ++sixteen) {
            u32 b[4];
            ldmatrix(b, slabs + slab * SLAB_BYTES + 512 * sixteen + 16 * lane());
            mma_int8(sums.value + 8 * sixteen, x[slab].word, b[0], b[1]);
            mma_int8(sums.value + 8 * sixteen + 4, x[slab].word, b[2], b[3]);
        }
    }
}

template <int PENDING>
DEVICE void finish_multiply(Sums&) {}

#endif
