// The pairs of one launch, and what a thread sees of its own pair: window, noise and residual stream.
#pragma once
#include "noise.cuh"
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
    u32 noise_scale;  // Q16; at 0, both members are the model itself
};

// Where a tensor lies among the weights and in a pair's noise.
struct Matrix {
    u32 at, a, b;
};

struct Vector {
    u32 at, e;
};

// The thread's pair, counted from the launch's first.
DEVICE u32 own_pair() { return blockIdx.x * BLOCK_PAIRS + threadIdx.x / 4; }

DEVICE bool in_text(const Batch& batch, u32 time) { return batch.starts[own_pair()] + time < batch.text_len; }

DEVICE int window_byte(const Batch& batch, u32 time) {
    return batch.text[min(batch.starts[own_pair()] + time, batch.text_len - 1)];
}

// The thread's part of the residual stream at one time. Each byte is used once, so it bypasses the caches' reuse.
class Residual {
    uint4* first;

public:
    DEVICE Residual(const Batch& batch, u32 time)
        : first(reinterpret_cast<uint4*>(batch.stream) + (u64(own_pair() / 8) * batch.seq_len + time) * HIDDEN + lane()) {}

    DEVICE Fragment load(int group) const {
        const uint4 words = __ldcg(first + 32 * group);
        return {{words.x, words.y, words.z, words.w}};
    }

    DEVICE void load(Fragment (&x)[GROUPS]) const {
#pragma unroll UNROLL
        for (int group = 0; group < GROUPS; ++group) x[group] = load(group);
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

// Four values of the pair's noise, from a place that is a multiple of 4.
DEVICE u32 own_noise(const Batch& batch, u32 place) {
    return noise_values(u32(noise_bits(batch.seed, batch.first_pair + own_pair(), place) >> 8 * (place % 8)));
}

// The thread's part of a factor `a` or `b`.
template <int LENGTH>
DEVICE void make_factor(Common (&factor)[LENGTH], const Batch& batch, u32 place) {
#pragma unroll UNROLL
    for (int group = 0; group < LENGTH; ++group) {
        factor[group] = {{own_noise(batch, place + channel(group, 0)), own_noise(batch, place + channel(group, 1))}};
    }
}

// The thread's weights of one group of the vector or row at `at`, plus and minus offset(side, byte), saturated.
template <class Offset>
DEVICE Fragment perturbed(const Batch& batch, u32 at, int group, Offset offset) {
    return each_word([&](int word) {
        const int side = side_of(word), sign = 1 - 2 * member_of(word);
        const u32 weights = *reinterpret_cast<const u32*>(batch.weights + at + channel(group, side));
        return narrow<0>(each_byte([&](int byte) { return signed_byte(weights, byte) + sign * offset(side, byte); }));
    });
}

// The thread's part of both members' gains or biases.
DEVICE void make_vector(Fragment (&out)[GROUPS], const Batch& batch, Vector vector) {
    Common e[GROUPS];
    make_factor(e, batch, vector.e);
#pragma unroll UNROLL
    for (int group = 0; group < GROUPS; ++group) {
        out[group] = perturbed(batch, vector.at, group, [&](int side, int byte) {
            return (signed_byte(e[group].side[side], byte) * int(batch.noise_scale) + (1 << 19)) >> 20;
        });
    }
}

// What each member adds to a product's output in units of `a`, from the thread's part of x·b.
DEVICE Both product_gain(const Batch& batch, Both dot) {
    const auto gain = [&](int part) {
        return max(-32767, min(32767, int((i64(quad_sum(part)) * int(batch.noise_scale) + (1 << 22)) >> 23)));
    };
    return {{gain(dot.member[0]), -gain(dot.member[1])}};
}

// One output's share of the perturbation ±(x·b)·a.
DEVICE int perturbation(Both gain, const Common& a, int word, int byte) {
    return add_scaled_byte(0, gain.member[member_of(word)], a.side[side_of(word)], byte);
}
