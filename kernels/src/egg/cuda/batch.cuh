// The pairs of one launch, and what a thread sees of its own pair's window and residual stream.
#pragma once
#include "rows.cuh"

constexpr int THREADS = 4 * BLOCK_PAIRS;

// The host pads the pairs to whole blocks.
struct Batch {
    Fragment* stream;   // the residual stream, [pairs / 8][seq_len][GROUPS][32 lanes]
    const i8* weights;  // as `layout::places` arranges them
    const u8* text;     // [text_len]
    const u32* starts;  // [pairs], where each window starts; it may run past the text's end
    u64 seed;
    u32 text_len;
    u32 first_pair;
    u32 seq_len;
};

// Where a tensor lies among the weights and in a pair's noise, and its noise scale in Q16.
// At a scale of 0, both members have the model's own weights.
struct Matrix {
    u32 at, a, b, scale;
};

struct Vector {
    u32 at, e, scale;
};

// The thread's pair, counted from the launch's first.
DEVICE u32 own_pair() { return blockIdx.x * BLOCK_PAIRS + threadIdx.x / 4; }

DEVICE bool in_text(const Batch& batch, u32 time) { return batch.starts[own_pair()] + time < batch.text_len; }

DEVICE int window_byte(const Batch& batch, u32 time) {
    return batch.text[min(batch.starts[own_pair()] + time, batch.text_len - 1)];
}

// The thread's part of the residual stream at one time. It bypasses L1, which has better things to hold.
class Residual {
    uint4* first;
    Fragment kept[NARROW ? GROUPS : 1];

    DEVICE Fragment read(int group) const {
        const uint4 words = __ldcg(first + 32 * group);
        return {{words.x, words.y, words.z, words.w}};
    }

public:
    DEVICE Residual(const Batch& batch, u32 time) {
        const u64 tile = u64(own_pair() / 8) * batch.seq_len + time;
        first = reinterpret_cast<uint4*>(batch.stream) + tile * GROUPS * 32 + lane();
    }

    DEVICE void load(Fragment (&x)[GROUPS]) {
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) {
            x[group] = read(group);
            if constexpr (NARROW) kept[group] = x[group];
        }
    }

    // One group of what was loaded. A wide model has no registers to keep it in.
    DEVICE Fragment again(int group) const {
        if constexpr (NARROW) return kept[group];
        else return read(group);
    }

    DEVICE void store(int group, const Fragment& x) const {
        __stcg(first + 32 * group, uint4{x.word[0], x.word[1], x.word[2], x.word[3]});
    }

    DEVICE void request() const {
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) prefetch(first + 32 * group);
    }
};

// Calls visit(time, residual) for the times that are this block's. A kernel with no state spreads them over blockIdx.y.
template <class Visit>
DEVICE void for_each_time(const Batch& batch, Visit visit) {
#pragma unroll 1
    for (u32 time = blockIdx.y; time < batch.seq_len; time += gridDim.y) {
        Residual(batch, min(time + gridDim.y, batch.seq_len - 1)).request();
        visit(time, Residual(batch, time));
    }
}
