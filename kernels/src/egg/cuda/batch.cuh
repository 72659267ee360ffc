// The antithetic pairs of one launch, and what a thread sees of its own pair's windows and residual stream.
//
// A warpgroup runs 32 pairs. A block has PAIR_WARPGROUPS of them with different pairs, and repeats those
// POSITION_WARPGROUPS times, for positions that are as many apart.
#pragma once
#include "activations.cuh"

constexpr int WARPGROUP_THREADS = 128, WARPGROUP_PAIRS = 32;
constexpr int PAIR_THREADS = WARPGROUP_THREADS * PAIR_WARPGROUPS, THREADS = PAIR_THREADS * POSITION_WARPGROUPS;

struct Batch {
    Fragment* residual;  // The residual stream, [pairs / 8][seq_len][GROUPS][32 lanes].
    const i8* weights;   // In the order of `packing::packed_offsets`.
    const u8* text;      // [text_len]
    const u32* starts;   // [pairs][2 members]: where each window starts. A window may run past the text's end.
    u64 seed;
    u32 text_len;
    u32 first_pair;
    u32 pairs;  // The host pads them to whole warpgroups, and to whole blocks where weights are streamed.
    u32 seq_len;
};

// A matrix starts `at` this offset among the weights, and its rank-1 noise vectors at `a` and `b` in a pair's noise.
// Its noise scale is in Q16. At a scale of 0, both members have the model's own weights.
struct Matrix {
    u32 at, a, b, scale;
};

// The same for a gain or a bias, whose one noise vector starts at `e`.
struct Vector {
    u32 at, e, scale;
};

// The shuffle tells the compiler that the whole warp agrees.
DEVICE u32 warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP_THREADS, 0); }

// Pairs are dealt out to the blocks a warpgroup at a time, so that no multiprocessor gets much more than another. With
// 5 warpgroups' worth for 2 blocks of 3, block 0 has the first, third and fifth, and block 1 has one warpgroup idle.
DEVICE u32 first_pair_of(u32 warpgroup) {
    return (warpgroup % PAIR_WARPGROUPS * gridDim.x + blockIdx.x) * WARPGROUP_PAIRS;
}

// The thread's pair, counted from the launch's first.
DEVICE u32 own_pair() { return first_pair_of(threadIdx.x / WARPGROUP_THREADS) + threadIdx.x % WARPGROUP_THREADS / 4; }

DEVICE u32 text_offset(const Batch& batch, int member, u32 position) {
    return batch.starts[2 * own_pair() + member] + position;
}

DEVICE bool is_in_text(const Batch& batch, int member, u32 position) {
    return text_offset(batch, member, position) < batch.text_len;
}

DEVICE int window_byte(const Batch& batch, int member, u32 position) {
    return batch.text[min(text_offset(batch, member, position), batch.text_len - 1)];
}

// The thread's part of the residual stream at one position of its windows. Loads and stores bypass L1, since no value
// is used often enough to earn a place there.
class Residual {
    static constexpr int POSITION_FRAGMENTS = GROUPS * 32;

    uint4* first;
    Fragment kept[IS_NARROW ? GROUPS : 1];

    DEVICE Fragment read(int group) const {
        const uint4 words = __ldcg(first + 32 * group);
        return {{words.x, words.y, words.z, words.w}};
    }

public:
    DEVICE Residual(const Batch& batch, u32 position) {
        const u64 tile = u64(own_pair() / 8) * batch.seq_len + position;
        first = reinterpret_cast<uint4*>(batch.residual) + tile * POSITION_FRAGMENTS + lane();
    }

    DEVICE void advance(u32 positions) { first += positions * POSITION_FRAGMENTS; }

    DEVICE void load(Fragment (&x)[GROUPS]) {
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) {
            x[group] = read(group);
            if constexpr (IS_NARROW) kept[group] = x[group];
        }
    }

    // One group of what `load` gave. A wide model has no registers to keep it in, and reads it again.
    DEVICE Fragment reload(int group) const {
        if constexpr (IS_NARROW) return kept[group];
        else return read(group);
    }

    DEVICE void store(int group, const Fragment& x) const {
        __stcg(first + 32 * group, uint4{x.word[0], x.word[1], x.word[2], x.word[3]});
    }

    // Brings the warp's part of a later position into L2. Each lane asks for its own line of 8 fragments.
    DEVICE void prefetch_ahead(u32 positions) const {
        const uint4* later = first - lane() + positions * POSITION_FRAGMENTS;
#pragma unroll
        for (int at = 0; at < POSITION_FRAGMENTS; at += 8 * 32) {
            if (at + 8 * lane() < POSITION_FRAGMENTS) prefetch(later + at + 8 * lane());
        }
    }
};

// Calls visit(position, residual) for each of this warpgroup's positions, in order, once the whole block has written
// its shared memory. A kernel without a recurrent state may also be launched with the positions spread over blockIdx.y.
template <class Visit>
DEVICE void for_each_position(const Batch& batch, Visit visit) {
    __syncthreads();
    if (first_pair_of(warpgroup()) >= batch.pairs) return;
    const u32 stride = gridDim.y * POSITION_WARPGROUPS;
    u32 position = blockIdx.y * POSITION_WARPGROUPS + (POSITION_WARPGROUPS > 1 ? warpgroup() / PAIR_WARPGROUPS : 0);
    Residual residual(batch, position);
#pragma unroll 1
    for (; position < batch.seq_len; position += stride) {
        residual.prefetch_ahead(position + stride < batch.seq_len ? stride : 0);
        visit(position, residual);
        residual.advance(stride);
    }
}
