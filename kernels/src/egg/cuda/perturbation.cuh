// How the two members of a thread's pair differ from the model.
#pragma once
#include "batch.cuh"
#include "noise.cuh"

// The thread's part of LENGTH groups of its pair's noise. A narrow model keeps it in registers. A wide one makes it
// again at each use: 27 instructions a group hide behind the products, where a spill would cost bandwidth.
template <int LENGTH, bool KEPT = NARROW>
class Factor {
    u64 stream;
    Common kept[KEPT ? LENGTH : 1];

    DEVICE Common make(int group) const {
        const u64 bits = split_mix(stream, 4 * group);
        return {{noise_values(u32(bits)), noise_values(u32(bits >> 32))}};
    }

public:
    DEVICE Factor(const Batch& batch, u32 place)
        : stream(noise_stream(batch.seed, batch.first_pair + own_pair(), place + channel(0))) {
        if constexpr (KEPT) {
#pragma unroll
            for (int group = 0; group < LENGTH; ++group) kept[group] = make(group);
        }
    }

    DEVICE Common operator[](int group) {
        if constexpr (KEPT) return kept[group];
        hide(stream);  // or the compiler would make it once, outside the loop over time, and spill it
        return make(group);
    }

    // sum + this thread's part of x·(this factor).
    DEVICE Both dot(const Fragment (&x)[LENGTH], Both sum = {}) {
#pragma unroll UNROLL
        for (int group = 0; group < LENGTH; ++group) add_dot(sum, x[group], (*this)[group]);
        return sum;
    }
};

// The thread's weights of one group of the vector or row at `at`, plus and minus offset(noise value), saturated.
template <class Offset>
DEVICE Fragment perturbed(const Batch& batch, u32 at, int group, Common noise, Offset offset) {
    const Common weights = *reinterpret_cast<const Common*>(batch.weights + at + channel(group));
    return each_word([&](int word) {
        const int side = side_of(word), sign = 1 - 2 * member_of(word);
        return narrow<0>(each_byte([&](int byte) {
            return signed_byte(weights.side[side], byte) + sign * offset(signed_byte(noise.side[side], byte));
        }));
    });
}

// The thread's part of both members' gains or biases.
DEVICE void make_vector(Fragment (&out)[GROUPS], const Batch& batch, Vector vector) {
    Factor<GROUPS, false> e(batch, vector.e);
    const auto offset = [&](int value) { return (value * int(vector.scale) + (1 << 19)) >> 20; };
#pragma unroll UNROLL
    for (int group = 0; group < GROUPS; ++group) out[group] = perturbed(batch, vector.at, group, e[group], offset);
}

// What each member adds to a product's output in units of `a`, from the thread's part of x·b.
DEVICE Both linear_gain(u32 scale, Both dot) {
    const auto gain = [&](int part) {
        return max(-32767, min(32767, int((i64(quad_sum(part)) * int(scale) + (1 << 22)) >> 23)));
    };
    return {{gain(dot.member[0]), -gain(dot.member[1])}};
}

// One group of the perturbation ±(x·b)·a, as a function of a word.
DEVICE auto perturbation(Both gain, Common a) {
    return [=](int word) {
        return each_byte(
            [&](int byte) { return add_scaled_byte(0, gain.member[member_of(word)], a.side[side_of(word)], byte); });
    };
}
