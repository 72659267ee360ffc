// The antithetic pairs of one launch, and what a thread sees of its own pair's window and residual stream.
#pragma once
#include "activations.cuh"

constexpr int THREADS = 4 * BLOCK_PAIRS;

// The host pads the pairs to whole blocks.
struct Batch {
    Fragment* residual;  // The residual stream, [pairs / 8][seq_len][GROUPS][32 lanes].
    const i8* weights;   // In the order of `packing::packed_offsets`.
    const u8* text;      // [text_len]
    const u32* starts;   // [pairs]: where each window starts. A window may run past the text's end.
    u64 seed;
    u32 text_len;
    u32 first_pair;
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

// The thread's pair, counted from the launch's first.
DEVICE u32 own_pair() { return blockIdx.x * BLOCK_PAIRS + threadIdx.x / 4; }

DEVICE bool is_in_text(const Batch& batch, u32 position) {
    return batch.starts[own_pair()] + position < batch.text_len;
}

DEVICE int window_byte(const Batch& batch, u32 position) {
    return batch.text[min(batch.starts[own_pair()] + position, batch.text_len - 1)];
}

// The thread's part of the residual stream at one position of its window. Loads and stores bypass L1, since no value is
// used often enough to earn a place there.
class Residual {
    uint4* first;
    Fragment kept[IS_NARROW ? GROUPS : 1];

    DEVICE Fragment read(int group) const {
        const uint4 words = __ldcg(first + 32 * group);
        return {{words.x, words.y, words.z, words.w}};
    }

public:
    DEVICE Residual(const Batch& batch, u32 position) {
        const u64 tile = u64(own_pair() / 8) * batch.seq_len + position;
        first = reinterpret_cast<uint4*>(batch.residual) + tile * GROUPS * 32 + lane();
    }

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

    DEVICE void prefetch_to_l2() const {
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) prefetch(first + 32 * group);
    }
};

// Calls visit(position, residual) for each of this block's positions, in order. A kernel without a recurrent state is
// launched with the positions spread over blockIdx.y.
template <class Visit>
DEVICE void for_each_position(const Batch& batch, Visit visit) {
#pragma unroll 1
    for (u32 position = blockIdx.y; position < batch.seq_len; position += gridDim.y) {
        Residual(batch, min(position + gridDim.y, batch.seq_len - 1)).prefetch_to_l2();
        visit(position, Residual(batch, position));
    }
}
